"""The operations by which commands list, find, follow and stop jobs on the head."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict, Iterable, TypedDict

from raybootstrap.core import codec
from raybootstrap.core.cluster.messages import Stop
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import queue
from raybootstrap.core.jobs.log_lines import Selection
from raybootstrap.core.jobs.records import JobRecord, LogRecord, StopRequest
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.names import CHECK_PREFIX, JOB_PREFIX
from raybootstrap.onhost.jobs import job_status
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import (
    job_files,
    job_index,
    live_bars,
    log_search,
    log_segments,
    node_state,
    record_store,
)
from raybootstrap.onhost.system.files import cluster_dir, list_dir, write_record
from raybootstrap.onhost.system.refusal import Refusal

OVERVIEW_SECONDS = 15
# How far back to look for a user's own newest job.
MAX_JOBS_SEARCHED = 1000
# A job's spec and state together, with `position` and `ended_by_failure`. `model.jobs.Job` reads it.
JobView = Dict[str, Any]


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


class LogUpdate(TypedDict):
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
    """Lists every job, oldest first."""
    return _live_views_with(session, list_dir(cluster_dir(session.cluster) / "jobs"))


@operation()
def live_jobs(session: Session) -> list[JobView]:
    return _live_views_with(session, [])


@operation()
def live_and_recent(session: Session) -> list[JobView]:
    return _live_views_with(session, job_index.recent(session.cluster))


def overview(session: Session) -> Overview | None:
    """On a head: lists the hosts that Ray has, and all its jobs, whoever submitted them."""
    if not (node := job_status.running_head(session)):
        return None
    jobs = [
        ActiveJob(
            id=record.spec.id,
            hosts=None if record.spec.is_driver else record.state.hosts or list(record.spec.folders),
            is_ours=True,
            recovers=record.spec.recover,
            is_running=record.state.state == "running",
        )
        for record in sorted(job_status.live(session), key=lambda record: record.spec.order)
        # A check is nobody's work, and may be what an interrupted `up` has left.
        if not record.spec.id.startswith(CHECK_PREFIX) and not record.state.has_ended
    ]
    with ignoring(Refusal, because="the overview says that Ray did not answer"):
        alive = [ray_node["name"] for ray_node in dashboard_api.alive_nodes(session, seconds=OVERVIEW_SECONDS)]
        for job in sorted(dashboard_api.running_jobs(node, OVERVIEW_SECONDS)):
            if not job_files.is_accepted(session.cluster, job):
                jobs.append(ActiveJob(id=job, hosts=None, is_ours=False, recovers=False, is_running=True))
        return Overview(alive=alive, jobs=jobs)
    return Overview(alive=None, jobs=jobs)


@operation(120)
def find(session: Session, *, job: str | None, owner: str | None = None) -> JobView | None:
    """Finds a job by id or name. With no `job`, finds the newest, and with `owner` skips other users' jobs."""
    cluster = session.cluster
    if job:
        job = job if job_files.is_accepted(cluster, job) else job_index.by_name(cluster, job[:100]) or job
        record = job_status.current(session, job) if job_files.is_accepted(cluster, job) else None
    else:
        record = _newest(session, job_index.recent(cluster), owner)
        record = record or _newest(session, job_index.newest_first(cluster)[:MAX_JOBS_SEARCHED], owner)
    if record and record.state.state == "waiting":
        return next((view for view in live_jobs(session) if view["id"] == record.spec.id), as_view(record))
    if record and record.state.checkpoint and record.state.has_ended:
        family = job_status.family(session, record.spec.id, record.spec.continues or record.spec.id)
        record = _without_replaced_save(record, family)
    return as_view(record) if record else None


@operation()
def read_log(session: Session, *, job: str, offset: int, seconds: float, with_bars: bool = False) -> LogUpdate:
    """Reads the log from `offset`, and waits up to `seconds` for new lines."""
    node = node_state.find(session) if with_bars else None
    folder, deadline = job_files.job_dir(session.cluster, job), time.monotonic() + seconds
    while True:
        before = _changed_at(folder)
        # Read before the log: a job that had ended by now has written its whole log.
        record = job_status.current(session, job)
        lines, after = log_segments.read(folder, offset)
        has_ended = record.state.is_final
        if lines or has_ended or time.monotonic() > deadline:
            more = after > offset and after < (log_segments.end(folder) if has_ended else before[1])
            bars = [] if has_ended or not node else live_bars.read(job_files.private_dir(node, job))
            complete = has_ended and not more
            return LogUpdate(records=lines, bars=bars, job=as_view(record), offset=after, more=more, complete=complete)
        # The head may be training too, so only a cheap check runs between full reads.
        for _ in range(max(1, min(10, int(seconds * 10)))):
            time.sleep(0.1)
            if _changed_at(folder) != before:
                break


@operation(120)
def find_in_log(session: Session, *, job: str, selection: Selection) -> int:
    """Returns the offset at which the selected lines begin."""
    return log_search.start_of(job_files.job_dir(session.cluster, job), selection)


@operation()
def request_stop(session: Session, *, job: str, grace: float, reason: str, is_tentative: bool = True) -> bool:
    """Asks the head service to stop a job, and returns whether it got the request.

    Otherwise the request is written to disk. Pass `is_tentative=False` once a quorum has stored the stop.
    """
    stop, node = StopRequest(grace, reason, is_tentative), job_status.running_head(session)
    with ignoring(Unanswered, because="the caller asks again"):
        if node and job_status.ask_service(node, job):
            ServiceClient.call_head(node, Stop(job, stop))
            return True
    # A service that starts reads it from there, as the first release's controller does.
    try:
        record_store.write_stop(session.cluster, job, stop)
    except OSError:
        if not node or node_state.service_settings(node):
            raise
        # The home is full. That controller looks here too.
        write_record(job_files.private_dir(node, job) / "stop.json", stop)
    return False


def as_view(record: JobRecord, position: int | None = None) -> JobView:
    """Flattens a record for the control machine. An ending is hidden until a quorum has stored it."""
    view: JobView = {**codec.encode(record.spec), **codec.encode(record.state), "position": position}
    view["folders"] = {**record.spec.folders, **view.pop("joined")}
    view["ended_by_failure"] = job_status.ended_by_failure(record)
    attempts = record.state.attempts
    if record.state.state != "running" or not attempts or attempts[-1].ended:
        view["progress"] = None
    if record.state.is_tentative:
        message = f"it has ended as {record.state.state}, and is {Wait('quorum')}"
        view.update(state="running" if record.state.attempts else "pending", exit_status=None, ended=None)
        view.update(message=message if record.spec.recover else "")
    return view


def _live_views_with(session: Session, others: Iterable[str]) -> list[JobView]:
    """Returns views of the live jobs and of `others`, oldest first, with their positions in the queue."""
    records = {record.spec.id: record for record in job_status.live(session)}
    for job in others:
        if job not in records and job_files.is_accepted(session.cluster, job):
            records[job] = job_status.current(session, job)
    views, position = [], 0
    families: dict[str | None, list[JobRecord]] = {}
    for record in records.values():
        families.setdefault(record.spec.continues, []).append(record)
    for record in sorted(records.values(), key=lambda record: record.spec.order):
        is_queued = record.state.state == "waiting" and queue.ticket(record.spec, record.state, False).is_waiting
        position += is_queued
        family = families.get(record.spec.continues or record.spec.id, ())
        views.append(as_view(_without_replaced_save(record, family), position if is_queued else None))
    return views


def _without_replaced_save(record: JobRecord, family: Iterable[JobRecord]) -> JobRecord:
    """After `resubmit --in-place`, the later job drops this one's snapshot as it saves or succeeds."""
    if not (safe := record.state.checkpoint):
        return record
    successors = (other for other in family if other.spec.continues and other.spec.order > record.spec.order)
    later = (other.state for other in successors if other.spec.is_restored)
    if any(state.outdates_snapshots or (state.checkpoint or safe).saved != safe.saved for state in later):
        return replace(record, state=replace(record.state, checkpoint=None))
    return record


def _newest(session: Session, jobs: list[str], owner: str | None) -> JobRecord | None:
    submitted = (job for job in jobs if job.startswith(JOB_PREFIX) and job_files.is_accepted(session.cluster, job))
    records = (job_status.current(session, job) for job in submitted)
    own = (record for record in records if not owner or record.spec.owner in (owner, None))
    return max(own, key=lambda record: record.spec.order, default=None)


def _changed_at(folder: Path) -> tuple[int, int]:
    """Returns a value that changes with a job's state or log: the folder's mtime, and the log's end offset."""
    with ignoring(FileNotFoundError, because="the caller is told that there is no such job"):
        return folder.stat().st_mtime_ns, log_segments.end(folder)
    return 0, 0
