"""Writes a job's log and state, on the head."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import log_lines, states
from raybootstrap.core.jobs.records import JobState, LogRecord, new_state
from raybootstrap.core.jobs.states import State
from raybootstrap.onhost.jobs import live_bars, log_segments
from raybootstrap.onhost.system.files import write_record


class JobLog:
    def __init__(self, folder: Path, spare_folder: Path, state: JobState | None = None) -> None:
        """`spare_folder` takes the state while the home is full. As a rule it is on another disk."""
        self._folder, self._spare_folder = folder, spare_folder
        self._writer = log_segments.Writer(folder)
        self._writing = threading.Lock()
        self.state = state or new_state()

    def write(self, records: list[LogRecord]) -> None:
        with self._writing:
            if records:
                self._writer.append(records)

    def show_bars(self, bars: list[LogRecord]) -> None:
        live_bars.write(self._spare_folder, bars)

    def note(self, text: str) -> None:
        self.write([log_lines.record(line) for line in text.splitlines()])

    def enter(self, state: State, message: str = "") -> None:
        """Saves `self.state` too, with whatever else was changed in it."""
        states.check_transition(self.state["state"], state)
        self.state["state"], self.state["message"] = state, message
        self.save()

    def end(self, state: State, message: str, exit_status: int | None = None) -> None:
        if message:
            self.note(f"{state}: {message}")
        self._writer.sync()
        self.state["ended"] = time.time()
        self.state["exit_status"] = states.EXIT_STATUS[state] if exit_status is None else exit_status
        self.enter(state, message)

    def save(self) -> None:
        self.state["at"] = time.time()
        self.state["saves"] += 1
        for folder in (self._folder, self._spare_folder):
            with ignoring(OSError, because="a full disk must not end the job"):
                write_record(folder / "state.json", self.state)
                return
