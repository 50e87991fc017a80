"""`jobs`, `logs` and `stop`."""

import time
from collections.abc import Callable, Collection, Mapping

from raybootstrap.actions import running
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, Finding, UsageFailure, error
from raybootstrap.core.jobs import root_cause
from raybootstrap.model.events import Emit, Note, Output
from raybootstrap.model.facts import Remains
from raybootstrap.model.jobs import Job, LogLine
from raybootstrap.model.results import JobResult, JobsResult
from raybootstrap.onhost.jobs import job_store, resumption
from raybootstrap.transport.fleet import Fleet

POLL_SECONDS = 5
RECONNECT_SECONDS, NEW_HEAD_SECONDS = 60, 300
# After the grace, the time it may take to kill what is left and say so.
KILL_SECONDS = 40
FORCED_GRACE_SECONDS = 10


def list_jobs(fleet: Fleet, only: str | None = None) -> JobsResult:
    if only:
        return JobsResult(jobs=(find(fleet, only),), in_detail=True)
    return JobsResult(jobs=tuple(map(Job.model_validate, fleet.ask_head(job_store.list_jobs))))


def active(fleet: Fleet) -> list[Job]:
    return [job for job in list_jobs(fleet).jobs if job.exit_status is None]


def find(fleet: Fleet, job: str | None, head: str | None = None) -> Job:
    if found := fleet.call(head or fleet.inventory.head, job_store.find, job=job):
        return Job.model_validate(found)
    message = f"Cluster {fleet.inventory.name} has no job{f' {job}' if job else 's yet'}."
    raise UsageFailure(error("job-not-found", [], message, "`raybootstrap jobs` lists them."))


def read_log(fleet: Fleet, job: Job, receive: Callable[[list[LogLine]], None], follow: bool) -> Job:
    """Reads by offset, so a dropped connection loses and repeats nothing. A job that recovers may change heads."""
    offset, log_term, last_heard = 0, None, time.monotonic()
    patience = NEW_HEAD_SECONDS if job.recover and follow else RECONNECT_SECONDS
    while True:
        try:
            news = fleet.ask_head(job_store.read_log, job=job.id, offset=offset, seconds=POLL_SECONDS * follow)
        except Failure as failure:
            is_passing = failure.has("host-unreachable") or (job.recover and failure.has("job-not-found"))
            if not is_passing or time.monotonic() - last_heard > patience:
                raise
            time.sleep(1)
            fleet.logins.forget_failures()
            if job.recover:
                running.find_head(fleet)
            continue
        view, last_heard = news["job"], time.monotonic()
        has_moved, log_term = log_term not in (None, view["log_term"]), view["log_term"]
        if has_moved:
            offset = 0
            continue
        offset = news["offset"]
        receive([LogLine.model_validate(record) for record in news["records"]])
        if news["complete"] or not (follow or news["more"]):
            return Job.model_validate(view)
        if job.recover and view["state"] == "waiting" and not news["records"]:
            fleet.logins.forget_failures()
            running.find_head(fleet)


def attach(fleet: Fleet, submitted: JobResult, emit: Emit) -> JobResult:
    try:
        job = read_log(fleet, submitted.details, lambda lines: emit(Output(lines)), follow=True)
    except Failure as failure:
        if not failure.has("host-unreachable"):
            raise
        message = (
            f"The connection to the head is lost. That does not stop {submitted.job}: it goes on if the head does."
        )
        detached = error("job-detached", [], message, f"Follow it: raybootstrap logs -f {submitted.job}")
        raise Failure(*failure.findings, detached) from None
    return JobResult(job=job.id, details=job, attached=True, findings=(*submitted.findings, *verdict(job)))


def stop(fleet: Fleet, job: Job, grace: float, emit: Emit) -> JobResult:
    if job.exit_status is None:
        emit(Note(f"Stopping {job.id}. Its processes have {grace:g} s after SIGTERM."))
        fleet.ask_head(job_store.request_stop, job=job.id, grace=grace, reason="`raybootstrap stop` was run")
        job = await_end(fleet, job.id, grace + KILL_SECONDS)
    if job.recover:
        # Or a head that is lost just now would bring it back. The watchers tell a host that this does not reach.
        for held in (one for one in fleet.ask_head(resumption.held) if one["copy"]["spec"]["id"] == job.id):
            fleet.call_each([name for name in job.folders if name in fleet.hosts], resumption.keep, copy=held["copy"])
    return JobResult(job=job.id, details=job)


def clear_the_way(
    fleet: Fleet, hosts: Mapping[str, Remains | None], doomed: Collection[str], what: str, force: bool
) -> None:
    """Before Ray is stopped: refuses if that would kill jobs, or with `force` gives ours time for a checkpoint."""
    if doomed and not force:
        message = f"{what} would kill {', '.join(doomed)}."
        raise Failure(error("jobs-running", [], message, "Run `raybootstrap stop JOB` first, or pass --force."))
    views = {name: remains.ray for name, remains in hosts.items() if remains and remains.ray}
    ours = [(head, job.id) for head, view in views.items() for job in view.jobs if job.is_ours and job.id in doomed]
    deadline = time.monotonic() + FORCED_GRACE_SECONDS + 5
    with ignoring(Failure, because="the jobs end with Ray in any case"):
        for head, job in ours:
            fleet.call(head, job_store.request_stop, job=job, grace=FORCED_GRACE_SECONDS, reason=f"{what} was forced")
        for head, job in ours:
            wait_a_while(fleet, job, deadline - time.monotonic(), head)


def verdict(job: Job) -> list[Finding]:
    """Leads with the first failure."""
    if job.exit_status in (0, None):
        return []
    if job.failure and job.state == "failed" and job.message == job.failure.summary:
        return [root_cause.as_finding(job.failure.as_record(), job.id)]
    message = f"{job.id} {'failed' if job.state == 'failed' else f'is {job.state}'}: {job.message.rstrip('.')}."
    code = "job-failed" if job.state in ("failed", "lost") else "job-stopped"
    return [error(code, [], message, f"Its log: raybootstrap logs {job.id}")]


def wait_a_while(fleet: Fleet, name: str, seconds: float, head: str | None = None) -> Job:
    """Returns the job once it has ended, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    while (job := find(fleet, name, head)).exit_status is None and time.monotonic() < deadline:
        time.sleep(0.2)
    return job


def await_end(fleet: Fleet, name: str, seconds: float) -> Job:
    job = wait_a_while(fleet, name, seconds)
    if job.exit_status is None:
        remedy = "`raybootstrap down --force` ends everything."
        raise Failure(error("job-not-stopped", job.hosts, f"{job.id} still runs after {seconds:g} s.", remedy))
    return job
