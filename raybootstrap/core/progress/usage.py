"""Tells from the kernel's counters whether a job's processes on one host did any work."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

# Shares of a core. Threads that only poll or log stay well under these.
BUSY_PROCESS, BUSY_THREAD = 0.2, 0.03
BUSY_BYTES_A_SECOND = 100_000
# A compiler takes new memory all the time. A thread that spins on a stuck GPU takes none.
BUSY_FAULTS_A_SECOND = 100


class Usage(NamedTuple):
    """Of a process with its ended children, or of one thread."""

    cpu_seconds: float = 0
    faults: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    def since(self, earlier: Usage | None) -> Usage:
        return Usage(*(now - then for now, then in zip(self, earlier))) if earlier else self  # type: ignore[arg-type]


class Activity(NamedTuple):
    """What one process did during a sample."""

    pid: int
    parent: int
    process: Usage
    # Of the thread that does its work. None for a process that can't be asked, such as one that is no Python.
    thread: Usage | None = None
    # Whether its stack was the same in every look, and whether it waited for others in every look.
    stands_still: bool = False
    only_waits: bool = False
    has_handed_over: bool = False
    uses_gpu: bool = False
    # Whether it has run a collective.
    has_trained: bool = False
    # Whether it printed while the thread that does its work could not be told.
    has_printed_unseen: bool = False


def is_busy(activities: Sequence[Activity], seconds: float) -> bool:
    return any(_computes(activity, seconds) or _moves_data(activity, seconds) for activity in activities)


def has_written(activities: Sequence[Activity]) -> bool:
    """Whether the job's work wrote anything. Side threads and processes log even when the job is stuck."""
    by_pid = {activity.pid: activity for activity in activities}
    has_rank = any(activity.has_trained for activity in activities)
    return any(
        activity.has_printed_unseen or _bytes_written_at_work(activity, by_pid, has_rank) for activity in activities
    )


def _computes(activity: Activity, seconds: float) -> bool:
    if activity.stands_still and (activity.only_waits or activity.uses_gpu):
        return activity.process.faults >= BUSY_FAULTS_A_SECOND * seconds and _uses_a_core(activity, seconds)
    return _uses_a_core(activity, seconds)


def _uses_a_core(activity: Activity, seconds: float) -> bool:
    thread = activity.thread if activity.thread and not activity.only_waits else Usage()
    return activity.process.cpu_seconds >= BUSY_PROCESS * seconds or thread.cpu_seconds >= BUSY_THREAD * seconds


def _moves_data(activity: Activity, seconds: float) -> bool:
    return activity.process.bytes_read + activity.process.bytes_written >= BUSY_BYTES_A_SECOND * seconds


def _bytes_written_at_work(activity: Activity, by_pid: Mapping[int, Activity], has_rank: bool) -> int:
    if activity.thread is None:
        above = by_pid.get(activity.parent)
        while above and above.thread is None:
            above = by_pid.get(above.parent)
        # What a shell runs beside a rank is a side process too, such as `tee` or `nvidia-smi -l`.
        is_the_work = above.has_handed_over if above else not has_rank
        return activity.process.bytes_written if is_the_work else 0
    if activity.has_handed_over:
        return activity.process.bytes_written
    return 0 if activity.only_waits and activity.stands_still else activity.thread.bytes_written
