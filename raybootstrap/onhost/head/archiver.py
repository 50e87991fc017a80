"""Brings another host's copies of ended jobs and of logs in step with the head's, both ways.

So a new head gets what earlier ones wrote, and a host that was away learns what has ended.
"""

from __future__ import annotations

from typing import Any, Callable, Container, Mapping, Sequence

from raybootstrap.core.cluster.messages import AppendLog, ArchivedJob, ListArchive, ReadJob, ReadLog, Request, StoreJob
from raybootstrap.onhost.store.log_segments import parts_to_keep

Ask = Callable[[Request[Any]], Any]
# A job that floods its log gets this many chunks copied at a time, so that it starves no other.
MOST_CHUNKS = 8


def sync(
    own: Ask, other: Ask, jobs: Sequence[str] | None, *, keeps_logs: bool, deleted: Container[str] = ()
) -> list[str]:
    """Syncs these jobs, or with None all, and any that either host has as live. Returns those that are not done yet.

    A host that keeps no logs is only told of the endings that it has missed. `deleted` may grow meanwhile.
    """
    theirs = other(ListArchive(everything=jobs is None and keeps_logs, jobs=list(jobs or ())))
    if theirs is None:
        return []
    ours = own(ListArchive(everything=jobs is None and keeps_logs, jobs=[*theirs, *(jobs or ())]))
    ours, theirs = ({job: side[job] for job in side if job not in deleted} for side in (ours, theirs))
    _copy_endings(other, own, theirs, ours)
    _copy_endings(own, other, {job: ours[job] for job in ours if keeps_logs or job in theirs}, theirs)
    if not keeps_logs:
        return []
    return [job for job in {**ours, **theirs} if not _copy_log(job, own, other, ours.get(job), theirs.get(job))]


def _copy_endings(source: Ask, target: Ask, has: Mapping[str, ArchivedJob], knows: Mapping[str, ArchivedJob]) -> None:
    """Copies the records of ended jobs. Live ones are left to the head's own replication, and to `up`."""
    for job in sorted(has, key=lambda job: has[job].order):
        is_newer = job not in knows or has[job].version > knows[job].version
        if has[job].is_final and is_newer and (record := source(ReadJob(job))):
            target(StoreJob(job, record.state, record.stop, record.spec))


def _copy_log(job: str, own: Ask, other: Ask, ours: ArchivedJob | None, theirs: ArchivedJob | None) -> bool:
    """Extends the shorter copy of each part of a log, which has had one writer. Returns whether all is copied."""
    here, there = (
        {int(start): size for start, size in side.log_parts.items()} if side else {} for side in (ours, theirs)
    )
    longest = {start: max(here.get(start, 0), there.get(start, 0)) for start in {*here, *there}}
    chunks = 0
    for part in parts_to_keep(longest):
        source, target = (own, other) if here.get(part, 0) > there.get(part, 0) else (other, own)
        offset: int | None = min(here.get(part, 0), there.get(part, 0))
        while offset is not None and offset < longest[part]:
            if (chunks := chunks + 1) > MOST_CHUNKS:
                return False
            chunk = source(ReadLog(job, part, offset))
            offset = target(AppendLog(chunk)) if chunk.data else None
    return True
