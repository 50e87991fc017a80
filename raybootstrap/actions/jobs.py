"""`jobs` and `stop`."""

import getpass
import os
import time
from collections.abc import Collection, Mapping

from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, Finding, UsageFailure, bad_usage, error
from raybootstrap.core.jobs import root_cause
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Remains
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import JobResult, JobsResult
from raybootstrap.onhost.jobs import job_store, resumption
from raybootstrap.transport.fleet import Fleet

# After the grace, the time it may take to kill what is left and say so.
KILL_SECONDS = 40
FORCED_GRACE_SECONDS = 10


def own_user() -> str:
    with ignoring(KeyError, OSError, because="a container's user may have only a number"):
        return getpass.getuser()
    return str(os.getuid())


def list_jobs(fleet: Fleet, only: str | None = None, every_one: bool = True) -> JobsResult:
    if only:
        return JobsResult(jobs=(find(fleet, only),), in_detail=True)
    views = fleet.ask_head(job_store.list_jobs if every_one else job_store.live_and_recent)
    return JobsResult(jobs=tuple(map(Job.model_validate, views)), is_partial=not every_one)


def active(fleet: Fleet) -> list[Job]:
    return list(map(Job.model_validate, fleet.ask_head(job_store.live_jobs)))


def find(fleet: Fleet, job: str | None, head: str | None = None, owner: str | None = None) -> Job:
    if found := fleet.call(head or fleet.inventory.head, job_store.find, job=job, owner=owner):
        return Job.model_validate(found)
    missing = f" {job}" if job else f" of yours, as {owner}" if owner else "s yet"
    message = f"Cluster {fleet.inventory.name} has no job{missing}."
    raise UsageFailure(error("job-not-found", [], message, "`raybootstrap jobs` lists them."))


def find_to_stop(fleet: Fleet, job: str | None) -> Job:
    """Never a guess at a colleague's job, nor at one of several."""
    found = find(fleet, job, owner=own_user())
    namesakes = [one for one in active(fleet) if one.name == job] if job and job == found.name else []
    if len(namesakes) > 1:
        raise bad_usage(
            f"{len(namesakes)} live jobs are named {job}.", f"Name one: {', '.join(one.id for one in namesakes)}"
        )
    return namesakes[0] if namesakes else found


def stop(fleet: Fleet, job: Job, grace: float, emit: Emit) -> JobResult:
    if job.exit_status is None:
        emit(Note(f"Stopping {job.id}. Its processes have {grace:g} s after SIGTERM."))
        fleet.ask_head(job_store.request_stop, job=job.id, grace=grace, reason="`raybootstrap stop` was run")
        job = await_end(fleet, job.id, grace + KILL_SECONDS)
    if job.recover:
        # Or a head that is lost just now would bring it back. The watchers tell a host that this does not reach.
        for held in fleet.ask_head(resumption.held, jobs=[job.id]):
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
