"""Reads jobs' states on the head: live jobs from the head service, and the rest from disk.

The disk can be read after `down` too. A damaged record affects only its own job.
"""

from __future__ import annotations

from dataclasses import replace

from raybootstrap.core.cluster.messages import Describe
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.folders import owner_of
from raybootstrap.core.jobs.records import JobRecord, JobSpec, JobState
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import job_files, job_index, node_state, record_store
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import list_dir
from raybootstrap.onhost.system.refusal import Refusal

RAY_STOPPED = "Ray stopped on the head before the job ended"
SERVICE_SECONDS = 5


def current(session: Session, job: str) -> JobRecord:
    """Returns a job's up-to-date record. If no service runs a job that is live on disk, the state says so."""
    record, damage = _from_disk(session, job)
    if not record.state.is_final:
        node = running_head(session)
        from_service = ask_service(node, job) if node else None
        if from_service:
            return from_service[0]
        # Read again, in case it ended just now.
        why_lost = _why_lost(node, record, is_unknown_to_service=from_service is not None)
        record, damage = _from_disk(session, job)
        if why_lost and not record.state.has_ended:
            record = replace(record, state=without_a_head(record, why_lost))
    if damage:
        is_unknown = record.state.state == "lost"
        message = f"how it ended is not known: {damage}" if is_unknown else f"{record.state.message}; {damage}"
        record = replace(record, state=replace(record.state, message=message.lstrip("; ")))
    return record


def live(session: Session) -> list[JobRecord]:
    """Returns the records of the jobs that have not ended."""
    node = running_head(session)
    from_service = {record.spec.id: record for record in (ask_service(node, None) if node else None) or ()}
    others = set(record_store.live_ids(session.cluster))
    if node and not node_state.service_settings(node):
        # The first release's services keep no list. Each of their jobs has been staged.
        others.update(list_dir(job_files.private_dir(node, "")))
    on_disk = (
        current(session, job) for job in others - from_service.keys() if job_files.is_accepted(session.cluster, job)
    )
    return [record for record in (*from_service.values(), *on_disk) if not record.state.is_final]


def family(session: Session, job: str, first: str) -> list[JobRecord]:
    """Lists the job, the `first` one, and all that ran in the first's folder or went on from it, the oldest first."""
    cluster, jobs = session.cluster, {job, first}
    for later in job_index.later_than(cluster, first):
        with ignoring(Refusal, because="a damaged record does not say where its job ran"):
            spec = job_files.read_spec(job_files.job_dir(cluster, later))
            if spec and first in (owner_of(cluster, spec.cwd), spec.continues):
                jobs.add(later)
    records = [current(session, each) for each in jobs if job_files.is_accepted(cluster, each)]
    return sorted(records, key=lambda record: record.spec.order)


def ended_by_failure(record: JobRecord) -> bool:
    """Whether the job failed because of `state.failure`.

    That may also be left from an earlier attempt, after which the job could not be placed again, or could not resume.
    """
    spec, state = record.spec, record.state
    # A spec with no command stands in for a damaged one, and the state's message says so.
    if state.state != "failed" or not state.failure or not spec.command:
        return False
    if state.ended_by_failure is not None:
        return state.ended_by_failure
    # Earlier releases did not store it. They kept the failure's summary as the message, if that was the reason.
    return state.message == state.failure.summary


def running_head(session: Session) -> NodeRecord | None:
    """Returns this host's node if it is a running head, and otherwise None."""
    node = node_state.find(session)
    return node if node and node["is_head"] and node_state.is_alive(node) else None


def ask_service(node: NodeRecord, job: str | None) -> list[JobRecord] | None:
    """Asks the head service for one job's record, or for all live jobs.

    Returns None if the service does not answer, or belongs to the first release.
    """
    with ignoring(Unanswered, OSError, because="the disk has what the service last stored"):
        if node_state.service_settings(node):
            return ServiceClient.call_head(node, Describe(job), SERVICE_SECONDS)
    return None


def _from_disk(session: Session, job: str) -> tuple[JobRecord, str]:
    """Reads a job's record from disk. Also returns why a part of it could not be read, or an empty string."""
    folder, damage = job_files.job_dir(session.cluster, job), ""
    try:
        spec = job_files.read_spec(folder)
    except (Refusal, OSError) as problem:
        spec, damage = JobSpec(id=job, submitted=folder.stat().st_mtime), str(problem)
    if not spec:
        raise Refusal(f"job {job} was never accepted", "Submit it again.", "job-not-found")
    try:
        state = job_files.read_state(folder) or JobState("pending")
    except (Refusal, OSError) as problem:
        return JobRecord(spec, JobState("running")), str(problem)
    record = JobRecord(spec, state)
    return (record.merged(record_store.read(session.cluster, job)) if not state.is_final else record), damage


def _why_lost(node: NodeRecord | None, record: JobRecord, *, is_unknown_to_service: bool) -> str | None:
    """Says why no service or controller runs a job whose record is live. Returns None if one does."""
    if not node or is_unknown_to_service:
        return RAY_STOPPED
    if node_state.service_settings(node):
        return None if record.state.epoch == node["epoch"] else RAY_STOPPED
    job = record.spec.id
    # Under the first release, a live job has a file in the queue's folder, or a controller.
    is_queued = job in list_dir(f"{node['temp_dir']}/line")
    if is_queued or any(
        processes.title(process).endswith(f" {job}") and " controller " in processes.title(process)
        for process in node_state.own_processes(node)
    ):
        return None
    return "the job's controller on the head ended early" if record.spec.instance == node["instance"] else RAY_STOPPED


def without_a_head(record: JobRecord, why: str) -> JobState:
    """Returns the state of a live job that no head runs: lost, stopped, or waiting to be resumed."""
    state = record.state
    if not record.spec.recover:
        return replace(state, state="lost", exit_status=1, message=why)
    if record.stop and not record.stop.is_tentative:
        return replace(state.ending(state.at, "stopped", record.stop.reason), ended=None)
    return state.waiting(state.at, Wait("resume", why))
