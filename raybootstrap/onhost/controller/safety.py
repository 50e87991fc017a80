"""Keeps a job's record, its log and `--notify` told of what it resumed from, and of whether its work is safe."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from raybootstrap.core.jobs import recovery
from raybootstrap.core.jobs.records import FailureRecord, JobState, LogRecord
from raybootstrap.onhost.controller.attempt import Attempt
from raybootstrap.onhost.controller.head_link import HeadLink
from raybootstrap.onhost.controller.ports import Ending, OnWait, Safety, Services


class JobSafety:
    """Passes a job's events to its snapshots, and records what they report. Without snapshots it does nothing."""

    def __init__(self, head: HeadLink, services: Services, changed: Callable[..., JobState]) -> None:
        """`changed` returns the job's state with some fields changed."""
        self._head, self._log, self._snapshots, self._changed = head, services.log, services.checkpoints, changed

    def begin(self, on_wait: OnWait) -> None:
        if not self._snapshots:
            return
        resumption = self._snapshots.begin(self._head.state, lambda: self._head.view, on_wait)
        state = self._head.state
        *earlier, last = state.attempts
        # A job that was warned has saved where no restart finds it.
        if resumption.relies_on_snapshots or state.warnings:
            earlier = recovery.with_lost_time(earlier, resumption.saved)
        attempts = [*earlier, replace(last, resumed_from=resumption.saved, is_unprotected=resumption.is_unprotected)]
        if attempts != state.attempts or state.state != "running":
            self._head.report(self._changed(attempts=attempts, state="running", message="", waits_for=None))
        if resumption.setback:
            self._head.notify("unsafe", resumption.setback)
        self._record(self._snapshots.safety() or Safety(None, list(resumption.warnings)))

    def digest(self) -> str:
        return self._snapshots.digest() if self._snapshots else ""

    def note_output(self, records: list[LogRecord]) -> None:
        if self._snapshots:
            self._snapshots.note_output(records)

    def watch(self, attempt: Attempt) -> None:
        if attempt.is_ending:
            self.pause()
        if self._snapshots and (safety := self._snapshots.safety()):
            self._record(safety)

    def lost_save(self, attempt: Attempt) -> FailureRecord | None:
        failure = self._snapshots.lost_save() if self._snapshots else None
        if failure and failure.host and failure.kind == "host-lost":
            attempt.lost_hosts.add(failure.host)
        return failure

    def pause(self) -> None:
        if self._snapshots:
            self._snapshots.pause()

    def end(self, attempt: Attempt, failure: FailureRecord | None) -> None:
        if not self._snapshots or not (failure or attempt.interrupted):
            self.pause()
            return
        has_exited = bool(failure and failure.kind == "exit" and not failure.signal and not attempt.interrupted)
        was_stopped = bool(attempt.interrupted) and attempt.has_ended_by_itself
        self._snapshots.end(Ending(sorted(attempt.lost_hosts), has_exited, was_stopped))
        self.watch(attempt)

    def _record(self, safety: Safety) -> None:
        state = self._head.state
        *earlier, last = state.attempts
        last = replace(last, has_missed_saves=safety.has_missed_saves, worker_hosts=list(safety.worker_hosts))
        changes = {
            "checkpoint": safety.checkpoint,
            "warnings": safety.warnings,
            "attempts": [*earlier, last],
            "joined": {**state.joined, **safety.joined},
        }
        if all(getattr(state, name) == value for name, value in changes.items()):
            return
        self._head.report(self._changed(**changes))
        for warning in (warning for warning in safety.warnings if warning not in state.warnings):
            self._log.note(f"warning: {warning}")
            self._head.notify("unsafe", f"is not safe: {warning}")
