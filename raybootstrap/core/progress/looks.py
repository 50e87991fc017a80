"""Reads one look at a Python process: which thread does its work, and whether that waits for other ranks."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from raybootstrap.core.diagnosis.job_processes import COLLECTIVE_CALL, WAITS_FOR_PEERS, Frame, is_in_our_barrier

# A driver waits for its actors in these, and an actor for its next call.
RAY_WAITS = re.compile(r"^ray/_private/worker\.py$")
# Under NCCL a collective returns at once. The rank waits where it next needs the GPU to have caught up.
GPU_WAITS = re.compile(r"\.(synchronize|cuda|to|numpy)\(")
# A tensor has `gather` and `scatter` too, so those count only with a capital, or on what is named as a communicator.
MPI_CALL = re.compile(
    r"(?i:\.(barrier|all_?(reduce|gather|to_?all)\w*|bcast|(send)?recv|wait(all|any|some)))\("
    r"|\.(Gatherv?|Scatterv?|Reduce\w*|Send|Ssend|Probe|Iprobe|Wait|Test(all|any|some)?|Finalize)\("
    r"|(?i:comm|world|req)\w*\.(gather|scatter|reduce|s?send|i?probe|wait|test)\("
)
# A thread in one of these has handed its work to other threads or processes.
HANDED_OVER = re.compile(
    r"^(subprocess\.py |concurrent/futures/|multiprocessing/(pool|process|popen_\w+)\.py "
    r"|threading\.py (join|_shutdown)$)"
)


class Thread(NamedTuple):
    # The kernel's id. None for a thread that Python's `threading` does not know.
    id: int | None
    # The innermost frame first.
    stack: Sequence[Frame]

    @property
    def runs_users_code(self) -> bool:
        return any(frame.is_users for frame in self.stack)

    @property
    def has_handed_over(self) -> bool:
        return any(HANDED_OVER.match(f"{frame.file} {frame.function}") for frame in self.stack[:4])


def working_thread(threads: Sequence[Thread]) -> Thread:
    """`threads` has the main one first. Ray Train and threaded actors run the user's function in another."""
    main, *others = threads
    joins_a_thread = main.has_handed_over and main.stack[0].file == "threading.py"
    if main.runs_users_code and not joins_a_thread:
        return main
    if not joins_a_thread and not (main.stack and main.stack[-1].file.startswith("ray/")):
        return main
    users = [thread for thread in others if thread.runs_users_code]
    started_by_ray = [thread for thread in users if any(frame.file.startswith("ray/") for frame in thread.stack)]
    return max(started_by_ray or users, key=lambda thread: len(thread.stack), default=main)


def is_out_of_sight(thread: Thread) -> bool:
    """Whether a working thread tells nothing, as in a threaded actor, or an async one between its awaits."""
    is_rays_loop = bool(thread.stack) and thread.stack[-1].file.startswith("ray/") and not thread.runs_users_code
    return thread.id is None or is_rays_loop


def is_waiting(stack: Sequence[Frame], is_running: bool, uses_gpu: bool) -> bool:
    """Whether the thread waits for other ranks, or for its GPU, which can't be told apart from outside."""
    if not stack:
        return False
    top = stack[0]
    if RAY_WAITS.match(top.file) or is_in_our_barrier(stack) or (top.is_users and MPI_CALL.search(top.text)):
        return True
    if "sched_yield(" in top.text:
        return True
    # On a processor, backward both computes and waits, and only the thread's state tells which.
    if is_running and not uses_gpu:
        return False
    return bool(
        WAITS_FOR_PEERS.search(top.file)
        or (COLLECTIVE_CALL.search(top.text) and (top.is_users or uses_gpu))
        or (uses_gpu and GPU_WAITS.search(top.text))
    )
