"""Reads what `step_hook` records in a job's processes on this host."""

from __future__ import annotations

import os
import struct
from io import FileIO
from typing import Iterable

from raybootstrap.core.checkpoints.samples import Step
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.step_hook import LOG_NAME, RECORD, RECORD_BYTES, RECORDS
from raybootstrap.onhost.system.processes import OpenFile


class StepLogs:
    def __init__(self) -> None:
        # By pid. An open log outlives its process, and so dates what a rank wrote just before it failed.
        self._logs: dict[int, FileIO] = {}

    def find(self, open_files: dict[int, list[OpenFile]]) -> None:
        """Opens the logs among the processes' files. It closes those of ended processes once others step."""
        paths = {
            pid: f"/proc/{pid}/fd/{file.descriptor}"
            for pid, files in open_files.items()
            for file in files
            if file.path.startswith(f"/memfd:{LOG_NAME}")
        }
        for pid in self._logs.keys() - paths.keys() if paths else ():
            self._logs.pop(pid).close()
        for pid in sorted(paths.keys() - self._logs.keys()):
            with ignoring(OSError, because="it has ended"):
                # A data loader has the log of the rank that forked it.
                if os.stat(paths[pid]).st_ino not in (os.fstat(log.fileno()).st_ino for log in self._logs.values()):
                    self._logs[pid] = FileIO(paths[pid])

    def count(self, pid: int) -> int:
        return max(self._read(self._logs[pid]), default=(0, 0))[1] if pid in self._logs else 0

    def latest(self) -> list[Step]:
        """Returns the latest steps of all processes, in order."""
        return sorted(step for log in self._logs.values() for step in self._read(log))

    def _read(self, log: FileIO) -> Iterable[Step]:
        records = struct.iter_unpack(RECORD, os.pread(log.fileno(), RECORDS * RECORD_BYTES, 0))
        return (record for record in records if record[1])
