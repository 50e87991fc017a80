"""The head's record of jobs. It is in the home, so it can be read after `down`.

A record that is damaged affects its own job alone.
"""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Iterable, TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import line
from raybootstrap.core.jobs.log_lines import Selection
from raybootstrap.core.jobs.records import JobSpec, JobState, JobView, LogRecord, StopRequest, new_state, unknown_spec
from raybootstrap.core.jobs.states import EXIT_STATUS, State
from raybootstrap.core.names import CHECK_PREFIX, JOB_PREFIX
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.jobs import job_files, job_index, live_bars, log_search, log_segments
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import cluster_dir, list_dir, read_record, read_text, write_record

# Longer than Ray may take to accept a job, after which its controller is started.
ACCEPT_SECONDS = dashboard_api.SECONDS + 10
OVERVIEW_SECONDS = 15
# For a user's own newest job.
MOST_SEARCHED = 1000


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
    # Progress bars as they are now.
    bars: list[LogRecord]
    job: JobView
    offset: int
    more: bool
    # The job has ended, and all is read.
    complete: bool


@operation(600)
def list_jobs(session: Session) -> list[JobView]:
    """Oldest first."""
    return _with_positions(describe(session, job) for job in _accepted(session))


@operation()
def live_jobs(session: Session) -> list[JobView]:
    node = node_state.find(session)
    views = [describe(session, job) for job in job_index.maybe_live(session.cluster, session.host, node)]
    if node and node["is_head"] and node_state.is_alive(node):
        job_index.note_ended(node, (one["id"] for one in views if one["exit_status"] is not None))
    return _with_positions(one for one in views if one["exit_status"] is None)


@operation()
def live_and_recent(session: Session) -> list[JobView]:
    live = {one["id"]: one for one in live_jobs(session)}
    ended = (job for job in job_index.recent(session.cluster) if job not in live and _is_accepted(session, job))
    return _with_positions([*live.values(), *(describe(session, job) for job in ended)])


def overview(session: Session) -> Overview | None:
    """On a head: the hosts that Ray has, and all its jobs, whoever submitted them."""
    node = node_state.find(session)
    if not node or not node["is_head"] or not node_state.is_alive(node):
        return None
    ours = live_jobs(session)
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
        if not one["id"].startswith(CHECK_PREFIX)
    ]
    with ignoring(Refusal, because="the overview says that Ray did not answer"):
        alive = [one["name"] for one in dashboard_api.alive_nodes(session, seconds=OVERVIEW_SECONDS)]
        others = [one for one in dashboard_api.running_jobs(node, OVERVIEW_SECONDS) if not _is_accepted(session, one)]
        return Overview(
            alive=alive,
            jobs=jobs
            + [ActiveJob(id=one, hosts=None, is_ours=False, recovers=False, is_running=True) for one in sorted(others)],
        )
    return Overview(alive=None, jobs=jobs)


@operation(120)
def find(session: Session, *, job: str | None, owner: str | None = None) -> JobView | None:
    """By id or name. With neither, the newest that a user submitted, and with `owner` none of another's."""
    cluster, views = session.cluster, []
    if job:
        job = job if _is_accepted(session, job) else job_index.by_name(cluster, job[:100]) or job
        views = [describe(session, job)] if _is_accepted(session, job) else []
    else:
        for names in (job_index.recent(cluster), job_index.newest_first(cluster)[:MOST_SEARCHED]):
            found = (
                describe(session, one) for one in names if one.startswith(JOB_PREFIX) and _is_accepted(session, one)
            )
            if views := [one for one in found if not owner or one["owner"] in (owner, None)]:
                break
    newest = max(views, key=lambda one: one["submitted"], default=None)
    if newest and newest["state"] == "waiting":
        return next((one for one in live_jobs(session) if one["id"] == newest["id"]), newest)
    return newest


@operation()
def read_log(session: Session, *, job: str, offset: int, seconds: float, with_bars: bool = False) -> LogNews:
    """Waits that long for news."""
    node = node_state.find(session) if with_bars else None
    folder, deadline = job_files.job_dir(session.cluster, job), time.monotonic() + seconds
    while True:
        before = _changed_at(folder)
        # Looked at first: a job that had ended by now has written its whole log.
        view = describe(session, job)
        records, after = log_segments.read(folder, offset)
        ended = view["exit_status"] is not None
        if records or ended or time.monotonic() > deadline:
            more = bool(records) and after < (log_segments.end(folder) if ended else before[1])
            bars = [] if ended or not node else live_bars.read(job_files.private_dir(node, job))
            return LogNews(records=records, bars=bars, job=view, offset=after, more=more, complete=ended and not more)
        # The head may be training too, so only this much is done between one full look and the next.
        for _ in range(max(1, min(10, int(seconds * 10)))):
            time.sleep(0.1)
            if _changed_at(folder) != before:
                break


@operation(120)
def find_in_log(session: Session, *, job: str, selection: Selection) -> int:
    """The offset to read from."""
    return log_search.start_of(job_files.job_dir(session.cluster, job), selection)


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
    return {**spec, **state, "position": None}


def _without_a_controller(spec: JobSpec, folder: Path, cause: str) -> tuple[State, int | None, str]:
    if not spec["recover"]:
        return "lost", 1, cause
    if (folder / "stop.json").exists():
        return "stopped", EXIT_STATUS["stopped"], "it was stopped while it had no controller"
    return "waiting", None, f"waiting to be resumed, by the head, `supervise` or `up`: {cause.splitlines()[0]}"


def _changed_at(folder: Path) -> tuple[int, int]:
    """The folder's own time moves whenever the state is replaced."""
    return folder.stat().st_mtime_ns, log_segments.end(folder)


def _is_accepted(session: Session, job: str) -> bool:
    return (
        bool(re.fullmatch(r"\w[\w.-]{0,99}", job)) and (job_files.job_dir(session.cluster, job) / "job.json").exists()
    )


def _with_positions(views: Iterable[JobView]) -> list[JobView]:
    """Oldest first. All live jobs must be among them."""
    ordered = sorted(views, key=lambda one: one["submitted"])
    waiting = (one for one in ordered if one["state"] == "waiting" and line.ticket(one, one, False).is_waiting)
    for position, one in enumerate(waiting, 1):
        one["position"] = position
    return ordered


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
    # Looked at first: a job leaves the line once it has a controller.
    is_in_line = job_files.place_in_line(node, spec["id"]).exists()
    try:
        controller = read_record(private / "runner.json", ProcessIdentity)
    except Refusal:
        lives = any(processes.title(one).endswith(f" {spec['id']}") for one in node_state.own_processes(node))
        return None if lives else "the job's controller on the head ended early"
    if processes.recognise(controller):
        return None
    if node["instance"] != spec["instance"] or not node_state.is_alive(node):
        return stopped
    if not controller and is_in_line:
        return None
    if not controller:
        return "its submission was cut short" if time.time() - spec["submitted"] > ACCEPT_SECONDS else None
    return f"the job's controller on the head ended early. {read_text(private / 'runner.log')[-1500:]}".strip()
