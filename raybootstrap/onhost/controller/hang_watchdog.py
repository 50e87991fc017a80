"""Puts a diagnosis in the log of an attempt that may be stuck, and fails one that has long made no progress."""

from __future__ import annotations

from typing import Callable

from raybootstrap.core.diagnosis.report import Diagnosis, log_text
from raybootstrap.core.findings import Finding, RankFinding
from raybootstrap.core.jobs.records import FailureRecord, JobSpec
from raybootstrap.core.progress.tracker import Tracker
from raybootstrap.onhost.controller.ports import Log
from raybootstrap.onhost.system import timeouts

HUNG_STATUS = 124


class HangWatchdog:
    def __init__(
        self, spec: JobSpec, tracker: Tracker, log: Log, diagnose: Callable[[], Diagnosis], tell: Callable[[str], None]
    ) -> None:
        self._spec, self._tracker, self._log, self._diagnose, self._tell = spec, tracker, log, diagnose, tell
        self._inquiry: timeouts.Task[Diagnosis] | None = None
        # Each attempt gets one diagnosis for being quiet, and one for its first stall.
        self._has_reported_quiet = self._has_reported_stall = False
        # Of the latest diagnosis of a stall: when the job had last advanced, and what was found.
        self._stall: tuple[float, list[Finding]] | None = None
        self._asked_at = 0.0

    def failure(self) -> FailureRecord | None:
        """Returns the failure of an attempt that has hung. It is called often, and never blocks."""
        tracker = self._tracker
        findings = self._stall[1] if self._stall and self._stall[0] == tracker.advanced_at else None
        if self._inquiry:
            self._report_if_done(self._inquiry)
        elif self._is_hung and findings is not None:
            return self._hung(findings)
        elif self._reason():
            self._inquiry, self._asked_at = timeouts.Task(self._diagnose), tracker.advanced_at
        return None

    @property
    def _is_hung(self) -> bool:
        return 0 < self._spec.hang_seconds <= self._tracker.stalled_for

    def _reason(self) -> str:
        """Says why a diagnosis is due, if one is."""
        tracker, after = self._tracker, self._spec.diagnose_after or float("inf")
        if self._is_hung or (tracker.stalled_for >= after and not self._has_reported_stall):
            return f"has made no progress for {tracker.stalled_for:.0f} s"
        # In a stall, that diagnosis is about to be due too.
        if self._has_reported_quiet or (tracker.stalled_for and not self._has_reported_stall):
            return ""
        if tracker.no_collective_for >= after:
            return f"has run no collective for {tracker.no_collective_for:.0f} s"
        return f"has printed nothing for {tracker.silent_for:.0f} s" if tracker.silent_for >= after else ""

    def _report_if_done(self, inquiry: timeouts.Task[Diagnosis]) -> None:
        if not (diagnosis := inquiry.wait(0)):
            return
        self._inquiry = None
        # A job that has gone on meanwhile was not stuck.
        if not (reason := self._reason()):
            return
        is_stalled = bool(self._tracker.stalled_for) and self._asked_at == self._tracker.advanced_at
        self._log.note(f"The job {reason}. Where it is:\n{log_text(diagnosis)}")
        self._has_reported_quiet = True
        if is_stalled:
            self._stall, self._has_reported_stall = (self._asked_at, diagnosis.findings), True
            if stuck := [finding for finding in diagnosis.findings if finding.severity != "info"]:
                self._tell(f"{reason}. {stuck[0].message}")

    def _hung(self, findings: list[Finding]) -> FailureRecord | None:
        if self._spec.hang_timeout is None and any(finding.code == "waiting-for-resources" for finding in findings):
            # A driver may rightly wait for GPUs that another job holds.
            self._tracker.excuse()
            self._stall = None
            return None
        cause = max(findings, key=lambda finding: finding.severity == "error")
        summary = f"it made no progress for {self._spec.hang_seconds:g} s. {cause.message.rstrip('.')}"
        rank = cause.ranks[0] if isinstance(cause, RankFinding) and cause.ranks else None
        return FailureRecord(summary, "hang", cause.hosts[0] if len(cause.hosts) == 1 else None, rank, HUNG_STATUS)
