"""All that the controller learns of a running attempt beyond its exits: progress, hangs, and its hosts' troubles."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from raybootstrap.core.findings import RankFinding
from raybootstrap.core.jobs import host_troubles, root_cause
from raybootstrap.core.jobs.records import FailureRecord, JobSpec, JobState, LogRecord
from raybootstrap.onhost.controller.attempt import Attempt, Observer
from raybootstrap.onhost.controller.hang_watchdog import HangWatchdog
from raybootstrap.onhost.controller.head_link import HeadLink
from raybootstrap.onhost.controller.ports import Services
from raybootstrap.onhost.controller.progress_watch import ProgressWatch


class AttemptWatch(Observer):
    def __init__(
        self,
        spec: JobSpec,
        head: HeadLink,
        services: Services,
        changed: Callable[..., JobState],
        on_tick: Callable[[Attempt], FailureRecord | None],
    ) -> None:
        """`changed` returns the job's state with some fields changed."""
        self._spec, self._head, self._log, self._monitor = spec, head, services.log, services.monitor
        self._changed, self._on_tick = changed, on_tick
        self._progress = ProgressWatch(spec, head.state.attempt, self._monitor, self._hosts, self._note_slow_rank)
        self.tracker = self._progress.tracker
        self._watchdog = HangWatchdog(
            spec, self.tracker, self._log, services.diagnose, lambda text: head.notify("hung", text)
        )

    @property
    def trained_at(self) -> float:
        return self.tracker.trained_at

    def note_output(self, records: list[LogRecord]) -> None:
        self.tracker.note_output([record["text"] for record in records])

    def tick(self, attempt: Attempt) -> FailureRecord | None:
        if failure := self._on_tick(attempt):
            return failure
        if self._progress.poll():
            self._head.report(self._changed(progress=self._progress.progress))
        return self._watchdog.failure()

    def host_at(self, address: str) -> str | None:
        return self._monitor.host_at(address) if self._monitor else None

    def error_in_hand(self) -> root_cause.Raised | None:
        if not (found := self.tracker.error_in_hand()):
            return None
        host, process = found
        name = "a process" if process.rank is None else f"rank {process.rank}"
        return root_cause.Raised(name, host, process.rank if self._spec.launcher != "node" else None, process.error)

    def examine(self, failure: FailureRecord) -> FailureRecord:
        if not self._monitor or failure.kind not in ("exit", "out-of-memory", "hang", "helper-ended"):
            return failure
        # A rank may be the first to notice that another host has gone, and that host is not waited for.
        hosts = [failure.host] if failure.host and root_cause.is_victims(failure) else self._hosts()
        return host_troubles.added_to(failure, self._monitor.troubles(hosts, self._head.state.attempt))

    def _hosts(self) -> list[str]:
        view = self._head.view
        if not self._spec.is_driver:
            return self._head.state.hosts
        # Its actors may be on any host, and it goes on without one that it has lost.
        return [host for host in view.members if host not in view.lost]

    def _note_slow_rank(self, finding: RankFinding) -> None:
        state = self._head.state
        if new := [rank for rank in finding.ranks if rank not in state.slow_ranks]:
            self._head.report(self._changed(slow_ranks=[*state.slow_ranks, *new]))
            remedy = f"For more, run: raybootstrap profile {self._spec.id}"
            self._log.note(str(replace(finding, remedy=remedy)))
            self._head.notify("slow", f"has a slow rank. {finding.message}")
