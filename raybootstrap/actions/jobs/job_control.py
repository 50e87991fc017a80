"""Finds, lists and stops jobs, and says why one failed."""

import getpass
import os
import time
from collections.abc import Collection, Mapping

from raybootstrap.actions import running
from raybootstrap.core.cluster import head_choice
from raybootstrap.core.cluster.quorum import is_quorum
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, Finding, UsageFailure, bad_usage, error
from raybootstrap.core.jobs import root_cause
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import ExistingNodeState
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import JobResult, JobsResult
from raybootstrap.onhost.jobs import job_store, resumption
from raybootstrap.transport.fleet import Fleet

# The time allowed after the grace period for killing the remaining processes and reporting the end.
KILL_SECONDS = 40
FORCED_GRACE_SECONDS = 10
# The interval for repeating a stop, while the head service is restarting or belongs to an earlier release.
ASK_AGAIN_SECONDS = 2
IF_IT_KILLED_RAY = "If a script ran `pkill ray` or `ray stop`, remove those lines, and run `raybootstrap up`."
STOP_REASON = "`raybootstrap stop` was run"


def current_user() -> str:
    with ignoring(KeyError, OSError, because="a container's user may have only a number"):
        return getpass.getuser()
    return str(os.getuid())


def list_jobs(fleet: Fleet, include_old: bool = True) -> JobsResult:
    views = fleet.ask_head(job_store.list_jobs if include_old else job_store.live_and_recent)
    return JobsResult(jobs=tuple(map(Job.model_validate, views)), is_partial=not include_old)


def active(fleet: Fleet) -> list[Job]:
    return list(map(Job.model_validate, fleet.ask_head(job_store.live_jobs)))


def find(fleet: Fleet, job: str | None, head: str | None = None, owner: str | None = None) -> Job:
    """Finds a job by id or name, or else the newest. Raises UsageFailure if there is none."""
    if found := fleet.call(head or fleet.inventory.head, job_store.find, job=job, owner=owner):
        return Job.model_validate(found)
    missing = f" {job}" if job else f" of yours, as {owner}" if owner else "s yet"
    message = f"Cluster {fleet.inventory.name} has no job{missing}."
    raise UsageFailure(error("job-not-found", [], message, "`raybootstrap jobs` lists them."))


def find_to_stop(fleet: Fleet, job: str | None) -> Job:
    """Finds the job that `stop` should stop.

    With no `job`, it takes the user's own newest, never a colleague's. It refuses a name that several live jobs have.
    """
    found = find(fleet, job, owner=current_user())
    same_name = [live_job for live_job in active(fleet) if live_job.name == job] if job and job == found.name else []
    if len(same_name) > 1:
        raise bad_usage(
            f"{len(same_name)} live jobs are named {job}.",
            f"Name one: {', '.join(live_job.id for live_job in same_name)}",
        )
    return same_name[0] if same_name else found


def stop(fleet: Fleet, job: Job, grace: float, emit: Emit) -> JobResult:
    """Stops a job and waits for it to end."""
    if job.exit_status is not None:
        return JobResult(job=job.id, details=job)
    emit(Note(f"Stopping {job.id}. Its processes have {grace:g} s after SIGTERM."))
    unrecorded = _record_the_stop(fleet, job, grace) if job.recover else None
    deadline, is_delivered = time.monotonic() + grace + KILL_SECONDS + job.lost_after, False
    while not is_delivered and job.exit_status is None and time.monotonic() < deadline:
        is_delivered = fleet.ask_head(
            job_store.request_stop, job=job.id, grace=grace, reason=STOP_REASON, is_tentative=bool(unrecorded)
        )
        if unrecorded:
            raise Failure(unrecorded)
        job = job if is_delivered else wait_up_to(fleet, job.id, ASK_AGAIN_SECONDS)
    if job.recover and not is_delivered:
        _end_without_a_head(fleet, job)
    return JobResult(job=job.id, details=await_end(fleet, job.id, deadline - time.monotonic()))


def _record_the_stop(fleet: Fleet, job: Job, grace: float) -> Finding | None:
    """Stores the stop on every host, so that no later head resumes the job. Returns an error if too few could."""
    stored = fleet.call_each(fleet.hosts, resumption.store_stop, job=job.id, grace=grace, reason=STOP_REASON)
    # Asked only now: a head that was started before they stored it must be told, and a later one finds it.
    last = head_choice.newest(running.known_heads(fleet, stored.values).values())
    if last and last.head in fleet.hosts:
        fleet.use(fleet.inventory.model_copy(update={"head": last.head}))
    if is_quorum(stored.values, (last and last.voters) or fleet.hosts, fleet.inventory.head):
        return None
    why = stored.findings[0].message if stored.findings else "The inventory lists too few of the cluster's hosts."
    message = f"Too few hosts could store the stop, so another head may resume {job.id}. {why}"
    remedy = "Run `stop` again when more answer. If they are off for good, run `up --min-hosts N` first."
    return error("job-not-stopped", stored.failures, message, remedy)


def _end_without_a_head(fleet: Fleet, job: Job) -> None:
    """Kills a job's processes directly, when no head service can.

    If one of the job's hosts can't be reached, it waits for the lease there to expire.
    """
    unreached = fleet.call_each(fleet.hosts, resumption.end_processes, job=job.id).failures
    if not unreached.keys().isdisjoint(job.hosts_at_work):
        time.sleep(job.lost_after)


def stop_jobs_or_refuse(
    fleet: Fleet, hosts: Mapping[str, ExistingNodeState | None], to_kill: Collection[str], command: str, force: bool
) -> None:
    """Raises Failure if stopping Ray would kill jobs. With `force`, stops ours first, with time to checkpoint."""
    if to_kill and not force:
        message = f"{command} would kill {', '.join(to_kill)}."
        raise Failure(error("jobs-running", [], message, "Run `raybootstrap stop JOB` first, or pass --force."))
    views = {name: state.ray for name, state in hosts.items() if state and state.ray}
    ours = [(head, job.id) for head, view in views.items() for job in view.jobs if job.is_ours and job.id in to_kill]
    deadline = time.monotonic() + FORCED_GRACE_SECONDS + 5
    with ignoring(Failure, because="the jobs end with Ray in any case"):
        for head, job in ours:
            fleet.call(
                head, job_store.request_stop, job=job, grace=FORCED_GRACE_SECONDS, reason=f"{command} was forced"
            )
        for head, job in ours:
            wait_up_to(fleet, job, deadline - time.monotonic(), head)


def verdict(job: Job, *, points_to_log: bool = True) -> list[Finding]:
    """Says why the job did not succeed, leading with its first failure."""
    if job.exit_status in (0, None):
        return []
    if job.failure and job.ended_by_failure:
        return [root_cause.as_finding(job.failure.as_record(), job.id if points_to_log else None)]
    message = f"{job.id} {'failed' if job.state == 'failed' else f'is {job.state}'}: {job.message.rstrip('.')}."
    code = "job-failed" if job.state in ("failed", "lost") else "job-stopped"
    remedies = [IF_IT_KILLED_RAY] * (job.state == "lost") + [f"Its log: raybootstrap logs {job.id}"] * points_to_log
    return [error(code, [], message, " ".join(remedies))]


def wait_up_to(fleet: Fleet, name: str, seconds: float, head: str | None = None) -> Job:
    """Waits for a job to end, for at most `seconds`. Returns the job, whether it has ended or not."""
    deadline = time.monotonic() + seconds
    while (job := find(fleet, name, head)).exit_status is None and time.monotonic() < deadline:
        time.sleep(0.2)
    return job


def await_end(fleet: Fleet, name: str, seconds: float) -> Job:
    """Waits for a job to end, and raises Failure if it has not after `seconds`."""
    job = wait_up_to(fleet, name, seconds)
    if job.exit_status is None:
        raise not_stopped(job)
    return job


def not_stopped(job: Job) -> Failure:
    remedy = "`raybootstrap down --force` ends everything."
    return Failure(error("job-not-stopped", job.hosts, f"{job.id} has not ended in time.", remedy))
