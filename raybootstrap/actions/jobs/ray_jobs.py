"""Makes the jobs that Ray's own tools started look like ours, and adds what Ray knows of our drivers."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from raybootstrap.actions.jobs import job_control
from raybootstrap.actions.jobs.logs import LogFilter
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, Finding, UsageFailure, bad_usage, error, warning
from raybootstrap.core.jobs import log_lines
from raybootstrap.core.jobs.records import RECENT
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import Job, LogLine
from raybootstrap.model.results import JobResult, JobsResult
from raybootstrap.onhost.jobs import ray_jobs
from raybootstrap.onhost.ray_adapter.holdings import Holding
from raybootstrap.sources.mistakes import suggestion
from raybootstrap.transport.fleet import Fleet

POLL_SECONDS = 0.5


def list_jobs(fleet: Fleet, include_old: bool, since: float | None) -> JobsResult:
    is_whole = include_old or since is not None
    ours = job_control.list_jobs(fleet, include_old=is_whole)
    jobs, findings = with_rays(fleet, ours.jobs, None if is_whole else RECENT)
    if since is None:
        return ours.model_copy(update={"jobs": tuple(jobs), "findings": tuple(findings)})
    # When a job was lost is not always known, and it is then shown.
    recent = tuple(job for job in jobs if job.ended is None or job.ended >= since)
    return JobsResult(jobs=recent, findings=tuple(findings), if_none="No job has run since then.")


def one_job(fleet: Fleet, name: str) -> JobsResult:
    job, findings = find(fleet, name), list[Finding]()
    if job.launcher == "ray" and job.exit_status is None:
        live, findings = with_rays(fleet, [job] * (job.started_by == "raybootstrap"), most_ended=0)
        job = next((other for other in live if other.id == job.id), job)
    return JobsResult(jobs=(job,), in_detail=True, findings=tuple(findings))


def with_rays(fleet: Fleet, ours: Sequence[Job], most_ended: int | None) -> tuple[list[Job], list[Finding]]:
    """Returns our jobs and Ray's, oldest first, and a warning if Ray could not be asked."""
    drivers = [job.id for job in ours if job.launcher == "ray" and job.state == "running"]
    try:
        survey = fleet.ask_head(ray_jobs.survey, drivers=drivers)
    except Failure as failure:
        cause = failure.findings[0]
        message = f"Jobs that Ray's own tools started are not shown. {cause.message}"
        return list(ours), [warning("not-observed", [], message, cause.remedy)]
    others = sorted(map(Job.model_validate, survey["others"]), key=lambda job: -job.submitted)
    # Ray does not know how a shell's driver has ended, so there is nothing to tell of it.
    ended = [job for job in others if job.exit_status is not None and job.started_by == "ray"][:most_ended]
    jobs = list(ours)
    for other in [*ended, *(job for job in others if job.exit_status is None)]:
        # Ours keep their order, which does not go by one clock.
        jobs.insert(next((n for n, job in enumerate(jobs) if job.submitted > other.submitted), len(jobs)), other)
    return [_with_holding(job, survey["holdings"].get(job.id)) for job in jobs], []


def _with_holding(job: Job, holding: Holding | None) -> Job:
    if not holding:
        return job
    gpus = {host: count for host, count in holding["gpus"].items() if host not in job.exclude}
    changes = {
        "hosts": tuple(dict.fromkeys([*job.hosts, *sorted(gpus)])),
        "gpus": math.ceil(round(sum(gpus.values()), 3)),
        "unplaced": tuple(dict.fromkeys(holding["waits"])),
    }
    return job.model_copy(update=changes)


def find(fleet: Fleet, name: str | None, find_ours: Callable[[Fleet, str | None], Job] = job_control.find) -> Job:
    """Finds a job by id or name, whoever started it, or else the newest."""
    try:
        ours = find_ours(fleet, name)
    except UsageFailure as failure:
        if not failure.has("job-not-found"):
            raise
        others = _others(fleet) if name else _submitted_to_ray(fleet)
        if found := [job for job in others if name in (None, job.id)]:
            return max(found, key=lambda job: job.submitted)
        raise _with_suggestion(fleet, failure, name, others) from None
    namesakes = [] if name == ours.id else [job for job in _submitted_to_ray(fleet) if name in (None, job.id)]
    return max([ours, *namesakes], key=lambda job: job.submitted)


def find_to_stop(fleet: Fleet, name: str | None) -> Job:
    """Finds the job to stop. Ray does not say whose a job is, so one of its own is stopped only by name."""
    if not name:
        return job_control.find_to_stop(fleet, None)
    newest = find(fleet, name, job_control.find_to_stop)
    if newest.started_by == "raybootstrap" and newest.id == name:
        return newest
    live = [job for job in job_control.active(fleet) if job.name == name]
    live += [job for job in _submitted_to_ray(fleet) if job.id == name and job.exit_status is None]
    if live[1:]:
        remedy = f"Stop {live[0].id} by that id, or the other with `ray job stop {name}`."
        raise bad_usage(f"A job of ours and one from `ray job submit` are both named {name}, and live.", remedy)
    return live[0] if live else newest


def find_ours(fleet: Fleet, name: str | None) -> Job:
    """Finds a job that raybootstrap started. It refuses one of Ray's own, which has no folder or record."""
    try:
        return job_control.find(fleet, name)
    except UsageFailure:
        if not name:
            raise
    job = find(fleet, name)
    remedy = "Start it with `raybootstrap submit`, which takes `ray job submit`'s options."
    raise bad_usage(f"{job.id} was started with Ray's own tools, so its files and options were not kept.", remedy)


def _as_it_is_now(fleet: Fleet, job: Job) -> Job:
    """Reads a job's state again. Ray's own jobs come first, since one of ours may have its id for a name."""
    return next((other for other in _others(fleet) if other.id == job.id), None) or find(fleet, job.id)


def _others(fleet: Fleet) -> list[Job]:
    return list(map(Job.model_validate, fleet.ask_head(ray_jobs.survey)["others"]))


def _submitted_to_ray(fleet: Fleet) -> list[Job]:
    with ignoring(Failure, because="our own newest job can be read while Ray's dashboard is stuck"):
        return [job for job in _others(fleet) if job.started_by == "ray"]
    return []


def _with_suggestion(fleet: Fleet, failure: UsageFailure, name: str | None, others: list[Job]) -> UsageFailure:
    known = [*job_control.list_jobs(fleet, include_old=False).jobs, *others[-RECENT:]] if name else []
    close = suggestion(name or "", filter(None, (word for job in known for word in (job.name, job.id))))
    cause = failure.findings[0]
    return UsageFailure(error(cause.code, [], cause.message, f"{close} {cause.remedy}")) if close else failure


def stop(fleet: Fleet, job: Job, grace: float, emit: Emit) -> JobResult:
    if job.started_by == "raybootstrap":
        return job_control.stop(fleet, job, grace, emit)
    if job.exit_status is None and job.started_by == "ray":
        emit(Note(f"Stopping {job.id}, as `ray job stop` does."))
        fleet.ask_head(ray_jobs.request_stop, job=job.id)
    elif job.exit_status is None:
        emit(Note(f"Stopping {job.id}, process {job.pid} on {job.hosts[0]}. It has {grace:g} s after SIGTERM."))
        if not job.pid or not fleet.call(job.hosts[0], ray_jobs.signal_driver, pid=job.pid, kills=False):
            message = f"The process of {job.id} can't be seen from this login."
            raise Failure(error("job-not-stopped", job.hosts, message, "End it where it was started."))
        if _wait_up_to(fleet, job, grace).exit_status is None:
            fleet.call(job.hosts[0], ray_jobs.signal_driver, pid=job.pid, kills=True)
    job = _wait_up_to(fleet, job, job_control.KILL_SECONDS)
    if job.exit_status is None:
        raise job_control.not_stopped(job)
    return JobResult(job=job.id, details=job)


def stop_all(fleet: Fleet, names: Sequence[str], grace: float, emit: Emit) -> JobsResult:
    jobs, findings = {job.id: job for job in [find_to_stop(fleet, name) for name in names]}, list[Finding]()
    # Those that wait go first, or they would start on the GPUs of the others.
    for job in sorted(jobs.values(), key=lambda job: (job.state == "running", -job.submitted)):
        try:
            jobs[job.id] = stop(fleet, job, grace, emit).details
        except Failure as failure:
            findings += failure.findings
    return JobsResult(jobs=tuple(jobs.values()), findings=tuple(findings))


def _wait_up_to(fleet: Fleet, job: Job, seconds: float) -> Job:
    deadline = time.monotonic() + seconds
    while job.exit_status is None and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        job = _as_it_is_now(fleet, job)
    return job


def read_log(
    fleet: Fleet, job: Job, receive: Callable[[list[LogLine]], None], follow: bool, log_filter: LogFilter
) -> Job:
    """Passes on the lines that Ray has kept of a job of its own, and returns the job's latest state."""
    if job.started_by == "shell":
        raise bad_usage(f"{job.id} was started from a shell, and prints there.", "Ray keeps no log of it.")
    if log_filter.since or log_filter.attempt:
        raise bad_usage(f"Ray keeps no times or attempts in the log of {job.id}.", "Use --tail.")
    offset, held_back, host = 0, deque[LogLine](maxlen=log_filter.tail), fleet.inventory.head
    is_catching_up = log_filter.tail is not None
    while True:
        has_ended = job.exit_status is not None
        # Until it is placed, only the head has a log of it.
        if job.hosts and job.hosts[0] != host:
            offset, host = 0, job.hosts[0]
        part = fleet.call(host, ray_jobs.read_log, job=job.id, offset=offset, has_ended=has_ended)
        texts = (text for text in part["lines"] if log_filter.rank in (None, log_lines.rank_of_actor(text)))
        lines = [LogLine(time=job.submitted, source="driver", host=host, text=text) for text in texts]
        (held_back.extend if is_catching_up else receive)(lines)
        is_at_end, offset = part["offset"] == offset, part["offset"]
        if is_at_end and is_catching_up:
            receive(list(held_back))
            is_catching_up = False
        if is_at_end and (has_ended or not follow):
            return job
        if is_at_end:
            time.sleep(POLL_SECONDS)
            job = _as_it_is_now(fleet, job)
