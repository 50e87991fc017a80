"""Follows the processes that a job's ranks leave behind as they succeed. One may still be writing an output."""

from __future__ import annotations

import os
import re
import time
from typing import NamedTuple, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.jobs.records import GRACE_SECONDS
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.processes import Process

# In each such time, a process that is at work moves this much, or computes for this long with an output open.
WINDOW_SECONDS, BUSY_BYTES, BUSY_CPU_SECONDS = 1, 1 << 16, 0.05


class _Usage(NamedTuple):
    bytes_moved: int = 0
    cpu_seconds: float = 0
    waits_for_a_disk: bool = False


class Leftovers:
    def __init__(self, left: Sequence[Process]) -> None:
        self._began = self._read_at = time.monotonic()
        self._usage = {process: _usage_of(process) for process in left}
        # The names of those that were last seen at work.
        self.at_work: list[str] = []

    def are_worth_waiting_for(self, left: Sequence[Process]) -> bool:
        """A server or a monitor is not, since it would never end."""
        now = time.monotonic()
        if not left or now - self._read_at < WINDOW_SECONDS:
            return bool(left)
        before, self._usage, self._read_at = self._usage, {process: _usage_of(process) for process in left}, now
        earlier = {process.pid: usage for process, usage in before.items()}
        busy = [process for process, usage in self._usage.items() if _works(process, earlier.get(process.pid), usage)]
        self.at_work = sorted({process.name for process in busy})
        return bool(busy) and now - self._began < GRACE_SECONDS


def _works(process: Process, before: _Usage | None, now: _Usage) -> bool:
    before = before or _Usage()
    if now.waits_for_a_disk or now.bytes_moved - before.bytes_moved >= BUSY_BYTES:
        return True
    computes = now.cpu_seconds - before.cpu_seconds >= BUSY_CPU_SECONDS
    return computes and any(not names.is_log(path) and os.path.isfile(path) for path in processes.outputs(process.pid))


def _usage_of(process: Process) -> _Usage:
    moved = re.findall(r"^[rw]char: (\d+)", read_text(f"/proc/{process.pid}/io"), re.MULTILINE)
    fields = read_text(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
    return _Usage(sum(map(int, moved)), sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK"), fields[:1] == ["D"])
