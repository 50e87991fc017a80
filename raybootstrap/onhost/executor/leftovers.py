"""Follows the processes that a job's ranks leave behind as they succeed. One may still be writing an output.

One is at work if it gets on through a file, or computes with an output open. A server or a monitor does neither.
"""

from __future__ import annotations

import os
import re
import stat
import time
from typing import Callable, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.jobs.records import GRACE_SECONDS
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.processes import Process, open_files, stat_fields

READING_SECONDS, BUSY_BYTES, BUSY_CPU_SECONDS = 0.25, 1 << 14, 0.05
# How long it waits for a first sign of work, and for the next: an upload is quiet while it sends each part.
FIRST_SIGN_SECONDS, NEXT_SIGN_SECONDS = 1, 10
# Every program reads smaller files as it starts.
LEAST_INPUT_BYTES = 1 << 20


class _Usage(NamedTuple):
    # How far it is in each file of data that it has open.
    offsets: dict[str, int]
    cpu_seconds: float
    has_output: bool


class Leftovers:
    def __init__(self, say: Callable[[str], None]) -> None:
        """`say` adds a note to the job's log."""
        self._say = say
        self._began = self._next_reading = time.monotonic()
        self._patience_ends = self._began + FIRST_SIGN_SECONDS
        self._usage: dict[int, _Usage] = {}
        # The names of those that were last seen at work.
        self._at_work: list[str] = []

    def are_worth_waiting_for(self, left: Sequence[Process]) -> bool:
        """Decides whether to wait on. It says whom it begins to wait for, and whom it gives up."""
        now, has_said = time.monotonic(), bool(self._at_work)
        if now >= self._next_reading:
            before, self._usage = self._usage, {process.pid: _usage_of(process.pid) for process in left}
            self._next_reading = now + READING_SECONDS
            if busy := {process.name for process in left if _works(before.get(process.pid), self._usage[process.pid])}:
                self._at_work, self._patience_ends = sorted(busy), now + NEXT_SIGN_SECONDS
        if not left:
            return False
        if now >= min(self._patience_ends, self._began + GRACE_SECONDS):
            listed = ", ".join(sorted({process.name for process in left}))
            self._say(f"still running, and to be ended with the job: {listed}")
            return False
        if self._at_work and not has_said:
            self._say(f"waiting for what the job has left at work: {', '.join(self._at_work)}")
        return True


def _works(before: _Usage | None, now: _Usage) -> bool:
    earlier = before.offsets if before else {}
    if any(offset - earlier.get(path, 0) >= BUSY_BYTES for path, offset in now.offsets.items()):
        return True
    return before is not None and now.has_output and now.cpu_seconds - before.cpu_seconds >= BUSY_CPU_SECONDS


def _usage_of(pid: int) -> _Usage:
    offsets, has_output = {}, False
    for number, path, is_output in open_files(pid):
        try:
            status = os.stat(f"/proc/{pid}/fd/{number}")
        except OSError:
            # It was closed meanwhile.
            continue
        is_data = stat.S_ISREG(status.st_mode) and not names.is_log(path) and not path.startswith(("/dev/", "/memfd:"))
        if is_data and (is_output or status.st_size >= LEAST_INPUT_BYTES):
            found = re.match(r"pos:\s*(\d+)", read_text(f"/proc/{pid}/fdinfo/{number}"))
            offsets[path], has_output = int(found[1]) if found else 0, has_output or is_output
    ticks = stat_fields(pid)[11:13]
    return _Usage(offsets, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), has_output)
