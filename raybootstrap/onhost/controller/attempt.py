"""One attempt at a job: starts its processes, follows them, and ends them together."""

from __future__ import annotations

import math
import time
from typing import Callable, NamedTuple

from raybootstrap.core.jobs import log_lines, root_cause
from raybootstrap.core.jobs.launchers import Orders, helper
from raybootstrap.core.jobs.protocol import Event, Exit, Stop, unhandled
from raybootstrap.core.jobs.records import GRACE_SECONDS, FailureRecord, LogRecord
from raybootstrap.core.jobs.states import State
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.controller.output import Output, ProcessKey, key_of

# A rank that died of a lost connection is a victim; the culprit may need this long to finish exiting.
CULPRIT_SECONDS = 3
# With the supervisors' last second, the rest are gone within 10 s of a failure.
FAILURE_GRACE_SECONDS = 4
CLOSE_SECONDS = 20
# A scheduler that signals every process does so on one host after another.
SIGNAL_SKEW_SECONDS = 3


class Interruption(NamedTuple):
    """The job must end, through no failure of its own."""

    state: State
    message: str
    grace: float


class Observer:
    """What an attempt asks of whoever watches it. This one knows nothing more than the attempt itself."""

    @property
    def trained_at(self) -> float:
        """An error that was printed before this monotonic time is one that the job got over."""
        return -math.inf

    def tick(self, attempt: Attempt) -> FailureRecord | None:
        """Is called several times a second, and may fail the attempt."""
        return None

    def host_at(self, address: str) -> str | None:
        return None

    def error_in_hand(self) -> root_cause.Raised | None:
        """Returns an error that a process has met and not printed."""
        return None

    def examine(self, failure: FailureRecord) -> FailureRecord:
        """Adds what the hosts show, before the rest of the job is ended."""
        return failure


class Attempt:
    def __init__(
        self,
        executors: Executors,
        write: Callable[[list[LogRecord]], None],
        interruption: Callable[[], Interruption | None] = lambda: None,
        observer: Observer | None = None,
        show_bars: Callable[[list[LogRecord]], None] = lambda bars: None,
        hurries: bool = False,
    ) -> None:
        """`interruption` is called several times a second, and may end the attempt.

        An attempt that `hurries` gives the ranks little time once a host is lost, since another attempt is to follow.
        """
        self._hurries = hurries
        self._executors, self._write, self._observer = executors, write, observer or Observer()
        self._asked = interruption
        # The hosts where a scheduler has sent SIGTERM to all of the job's processes.
        self._sigterm: set[str] = set()
        self.hosts = [slot["host"] for slot in executors.slots]
        # Hosts whose supervisor still runs, and those where the user's processes may too.
        self._open, self._busy = set(self.hosts), set(self.hosts)
        self._awaited: set[ProcessKey] = set()
        self._output = Output(show_bars)
        self._failures: list[FailureRecord] = []
        self.exited: list[int] = []
        self.lost_hosts: set[str] = set()
        self.interrupted: Interruption | None = None
        # Whether each of its processes exited, and none was killed.
        self.has_ended_by_itself = False

    def run(self, orders: Orders) -> FailureRecord | None:
        """Returns the first failure, if there was one."""
        for host, batch in orders.items():
            self._awaited |= {key_of(host, order["role"]) for order in batch if order["role"]["awaited"]}
            self._executors.order(host, batch)
        while self._awaited and not self._failures and not self.interrupted:
            self._follow()
            self.interrupted = self._interruption() if self._awaited or self._sigterm else None
            if self.interrupted and self.interrupted.state == "timed-out" and (raised := self._unheeded_error()):
                message = self.interrupted.message + root_cause.in_words(raised)
                self.interrupted = self.interrupted._replace(message=message)
            if failure := self._observer.tick(self):
                self._failures.append(failure)
        if self._failures:
            self._follow_until(lambda: not self._awaited or root_cause.culprit(self._failures), CULPRIT_SECONDS)
        if self._sigterm:
            self.interrupted = self._interruption()
        first = self._first_failure()
        if self._awaited or self.interrupted:
            grace = 0.5 if self._hurries and self.lost_hosts else FAILURE_GRACE_SECONDS
            self._stop(self.interrupted.grace if self.interrupted else grace)
        # Before the supervisors are closed, whose ends would count as failures.
        have_exited = all(failure.kind == "exit" and not failure.signal for failure in self._failures)
        self.has_ended_by_itself = have_exited and not self._awaited
        self._executors.close()
        self._follow_until(lambda: False, 2 if self.lost_hosts else CLOSE_SECONDS)
        self.lost_hosts |= self._open
        if last := self._output.finish():
            self._write(last)
        self._output.show(at_once=True)
        return first

    @property
    def is_ending(self) -> bool:
        return bool(self._failures or self.interrupted or self._sigterm)

    def _first_failure(self) -> FailureRecord | None:
        if not (first := root_cause.culprit(self._failures) or next(iter(self._failures), None)):
            return None
        if self.lost_hosts:
            return first
        if (first.kind == "hang" or root_cause.is_victims(first)) and (raised := self._unheeded_error()):
            first = root_cause.led_by(raised, first)
        return self._observer.examine(first)

    def _unheeded_error(self) -> root_cause.Raised | None:
        """Finds the first error of a process that has not exited. One may hang in its clean-up, as JAX's do."""
        since = self._observer.trained_at
        # A driver may have exited with one actor's complaint about another.
        keys = [key for key in self._output.errors if key in self._awaited or key[1] == "driver"]
        printed = [(error, key) for key in keys if (error := self._output.errors[key].first_own(since))]
        if not printed:
            return self._observer.error_in_hand()
        error, (host, source, rank) = min(printed, key=lambda pair: (pair[0].at, pair[1][2] or 0))
        name = root_cause.process_name(source, rank, error.rank, bool(error.origin))
        return root_cause.Raised(name, self._host_of(error.address, host), rank, error.lines)

    def _host_of(self, address: str | None, default: str) -> str:
        return (self._observer.host_at(address) if address else None) or default

    def _interruption(self) -> Interruption | None:
        return self._asked() or (Interruption("stopped", "SIGTERM came", GRACE_SECONDS) if self._sigterm else None)

    def _stop(self, grace: float) -> None:
        if self._sigterm:
            # Or ranks that the scheduler has not reached yet would get the signal twice.
            self._follow_until(lambda: self._open <= self._sigterm, SIGNAL_SKEW_SECONDS)
        for host in self._open:
            self._executors.order(host, [Stop(do="stop")])
        start = time.monotonic()

        def is_done() -> bool:
            # A second `stop` may shorten the grace of the first.
            latest = self._interruption()
            return not self._busy or bool(latest and time.monotonic() - start > latest.grace)

        self._follow_until(is_done, grace)
        if self._sigterm and self.interrupted:
            # How long a scheduler allows is learned only after its SIGTERM, so that grace may have grown.
            self._follow_until(is_done, math.inf)
        if self._busy:
            self._write([log_lines.record(f"killing what still runs on {', '.join(sorted(self._busy))}")])

    def _follow_until(self, is_done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._open and not is_done() and time.monotonic() < deadline:
            self._follow()

    def _follow(self) -> None:
        events = self._executors.events(0.2)
        records = [record for host, event in events for record in self._react(host, event)]
        # A redraw that is not logged is still a sign of life.
        if records or any(event["kind"] == "redraw" for _, event in events):
            self._write(records)
        self._output.show()

    def _react(self, host: str, event: Event) -> list[LogRecord]:
        if event["kind"] == "line" or event["kind"] == "redraw":
            return self._output.take(host, event)
        if event["kind"] == "note":
            return [log_lines.record(event["text"], host=host)]
        if event["kind"] == "exit":
            self._on_exit(host, event)
            return self._output.finish(key_of(host, event["role"]))
        if event["kind"] == "launch":
            self._executors.order(self.hosts[event["index"]], [helper("prted", ["sh", "-c", event["command"]])])
        elif event["kind"] == "quiet":
            self._busy.discard(host)
        elif event["kind"] == "terminated":
            self._sigterm.add(host)
        elif event["kind"] == "bug":
            self._failures.append(root_cause.of_bug(host, event["traceback"]))
        elif event["kind"] == "closed":
            self._on_end(host, FailureRecord(f"the job's supervisor on {host} was killed", "helper-ended", host))
        elif event["kind"] == "lost":
            self.lost_hosts.add(host)
            self._on_end(host, root_cause.of_host(host, event["reason"]))
        else:
            unhandled(event)
        return []

    def _on_exit(self, host: str, event: Exit) -> None:
        role, key = event["role"], key_of(host, event["role"])
        self._awaited.discard(key)
        if role["rank"] is not None:
            self.exited.append(role["rank"])
        if status := event["status"]:
            ending = self._output.errors[key].ending(status, self._observer.trained_at)
            host = self._host_of(ending.address, host)
            failure = root_cause.of_ending(host, role["source"], role["rank"], status, ending, event["out_of_memory"])
            self._failures.append(failure)

    def _on_end(self, host: str, failure: FailureRecord) -> None:
        """Notes that a host's supervisor is gone. The failure counts only if the attempt's outcome is still open."""
        self._open.discard(host)
        self._busy.discard(host)
        self._failures.append(failure)
