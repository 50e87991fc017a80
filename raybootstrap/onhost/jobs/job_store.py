"""The head's record of jobs. It is in the home, so it can be read after `down`.

A record that is damaged affects its own job alone.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobSpec, JobState, JobView, LogRecord, StopRequest, new_state, unknown_spec
from raybootstrap.core.jobs.states import EXIT_STATUS, State
from raybootstrap.core.names import CHECK_PREFIX
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.jobs import job_files, log_segments
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import cluster_dir, list_dir, read_record, read_text, write_record

# Longer than Ray may take to accept a job, after which its controller is started.
ACCEPT_SECONDS = dashboard_api.SECONDS + 10
OVERVIEW_SECONDS = 15


class ActiveJob(TypedDict):
    id: str
    # None for a driver, whose work may be anywhere.
    hosts: list[str] | None
    is_ours: bool
    recovers: bool
    is_running: bool


class Overview(TypedDict):
    # None if Ray's dashboard did not answer. Then only our own jobs are known.
    alive: list[str] | None
    jobs: list[ActiveJob]


class LogNews(TypedDict):
    records: list[LogRecord]
    job: JobView
    offset: int
    more: bool
    # The job has ended, and all is read.
    complete: bool


@operation()
def list_jobs(session: Session) -> list[JobView]:
    """Oldest first."""
    jobs = [describe(session, job) for job in _accepted(session)]
    return sorted(jobs, key=lambda job: job["submitted"])


def overview(session: Session) -> Overview | None:
    """On a head: the hosts that Ray has, and all its jobs, whoever submitted them."""
    node = node_state.find(session)
    if not node or not node["is_head"] or not node_state.is_alive(node):
        return None
    ours = list_jobs(session)
    jobs = [
        ActiveJob(
            id=one["id"],
            hosts=None if one["launcher"] == "ray" else one["hosts"] or list(one["folders"]),
            is_ours=True,
            recovers=one["recover"],
            is_running=one["state"] == "running",
        )
        for one in ours
        # A check is nobody's work, and may be what an interrupted `up` has left.
        if one["exit_status"] is None and not one["id"].startswith(CHECK_PREFIX)
    ]
    with ignoring(Refusal, because="the overview says that Ray did not answer"):
        alive = [one["name"] for one in dashboard_api.alive_nodes(session, seconds=OVERVIEW_SECONDS)]
        others = set(dashboard_api.running_jobs(node, OVERVIEW_SECONDS)) - {one["id"] for one in ours}
        return Overview(
            alive=alive,
            jobs=jobs
            + [ActiveJob(id=one, hosts=None, is_ours=False, recovers=False, is_running=True) for one in sorted(others)],
        )
    return Overview(alive=None, jobs=jobs)


@operation()
def find(session: Session, *, job: str | None) -> JobView | None:
    """The newest job that a user submitted, if none is named."""
    if job:
        return describe(session, job) if job in _accepted(session) else None
    return next((one for one in reversed(list_jobs(session)) if not one["id"].startswith(CHECK_PREFIX)), None)


@operation()
def read_log(session: Session, *, job: str, offset: int, seconds: float) -> LogNews:
    """Waits that long for news."""
    folder, deadline = job_files.job_dir(session.cluster, job), time.monotonic() + seconds
    while True:
        before = _changed_at(folder)
        # Looked at first: a job that had ended by now has written its whole log.
        view = describe(session, job)
        records, after = log_segments.read(folder, offset)
        ended = view["exit_status"] is not None
        if records or ended or time.monotonic() > deadline:
            more = bool(records) and after < (log_segments.end(folder) if ended else before[1])
            return LogNews(records=records, job=view, offset=after, more=more, complete=ended and not more)
        # The head may be training too, so only this much is done between one full look and the next.
        for _ in range(10):
            time.sleep(0.1)
            if _changed_at(folder) != before:
                break


@operation()
def request_stop(session: Session, *, job: str, grace: float, reason: str) -> None:
    request = StopRequest(grace=grace, reason=reason)
    try:
        write_record(job_files.job_dir(session.cluster, job) / "stop.json", request)
    except OSError:
        # The home is full.
        write_record(job_files.private_dir(node_state.require(session), job) / "stop.json", request)


def describe(session: Session, job: str) -> JobView:
    folder, damage = job_files.job_dir(session.cluster, job), ""
    try:
        spec = job_files.read_spec(folder)
    except (Refusal, OSError) as problem:
        spec, damage = unknown_spec(job, folder.stat().st_mtime), str(problem)
    if not spec:
        raise Refusal(f"job {job} was never accepted", "Submit it again.", "job-not-found")
    state, unreadable = _state(session, job)
    if state["exit_status"] is None:
        cause = _why_lost(node_state.find(session), spec)
        # Read again, in case it ended by itself just now.
        state, unreadable = _state(session, job)
        if cause and state["exit_status"] is None:
            state["state"], state["exit_status"], state["message"] = _without_a_controller(spec, folder, cause)
    if unreadable and state["exit_status"] is not None:
        state["message"] = f"how it ended is not known: {unreadable}"
    elif unreadable or damage:
        state["message"] = "; ".join(filter(None, [state["message"], unreadable, damage]))
    return {**spec, **state}


def _without_a_controller(spec: JobSpec, folder: Path, cause: str) -> tuple[State, int | None, str]:
    if not spec["recover"]:
        return "lost", 1, cause
    if (folder / "stop.json").exists():
        return "stopped", EXIT_STATUS["stopped"], "it was stopped while it had no controller"
    return "waiting", None, f"waiting to be resumed, by the head, `supervise` or `up`: {cause.splitlines()[0]}"


def _changed_at(folder: Path) -> tuple[int, int]:
    """The folder's own time moves whenever the state is replaced."""
    return folder.stat().st_mtime_ns, log_segments.end(folder)


def _accepted(session: Session) -> list[str]:
    folder = cluster_dir(session.cluster) / "jobs"
    return [name for name in list_dir(folder) if (folder / name / "job.json").exists()]


def _state(session: Session, job: str) -> tuple[JobState, str]:
    """With why it could not be read, if so. It is then running for as long as its controller is."""
    try:
        state = job_files.read_state(job_files.job_dir(session.cluster, job)) or new_state()
        node = node_state.find(session) if state["exit_status"] is None else None
        # Written only while the home is full.
        spare = job_files.read_state(job_files.private_dir(node, job)) if node else None
    except (Refusal, OSError) as problem:
        return {**new_state(), "state": "running"}, str(problem)
    return spare if spare and spare["at"] > state["at"] else state, ""


def _why_lost(node: NodeRecord | None, spec: JobSpec) -> str | None:
    stopped = "Ray stopped on the head before the job ended"
    if not node:
        return stopped
    private = job_files.private_dir(node, spec["id"])
    try:
        controller = read_record(private / "runner.json", ProcessIdentity)
    except Refusal:
        lives = any(processes.title(one).endswith(f" {spec['id']}") for one in node_state.own_processes(node))
        return None if lives else "the job's controller on the head ended early"
    if processes.recognise(controller):
        return None
    if node["instance"] != spec["instance"] or not node_state.is_alive(node):
        return stopped
    if not controller:
        return "its submission was cut short" if time.time() - spec["submitted"] > ACCEPT_SECONDS else None
    return f"the job's controller on the head ended early. {read_text(private / 'runner.log')[-1500:]}".strip()
