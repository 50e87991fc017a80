"""One attempt at a job: starts its processes, follows them, and ends them together."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from typing import Callable, NamedTuple

from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.launchers import helper
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.rpc.session import Json

LAST_LINES = 20
# A rank that died of a lost connection is a victim; the culprit may need this long to finish exiting.
CULPRIT_SECONDS = 3
# With the wardens' last second, the rest are gone within 10 s of a failure.
FAILURE_GRACE_SECONDS = 4
CLOSE_SECONDS = 20


class Interruption(NamedTuple):
    state: str
    message: str
    grace: float


class Attempt:
    def __init__(
        self,
        executors: Executors,
        write: Callable[[list[Json]], None],
        interruption: Callable[[], Interruption | None],
        hang: Callable[[], Json | None] = lambda: None,
    ) -> None:
        self._executors, self._write, self._interruption, self._hang = executors, write, interruption, hang
        self.exited: list[int] = []
        self._open = set(executors.hosts)
        self._busy = set(executors.hosts)
        self._awaited: set[str] = set()
        self._tails: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=LAST_LINES))
        self._failures: list[Json] = []
        self.lost_hosts: set[str] = set()
        self.interrupted: Interruption | None = None

    def run(self, orders: dict[str, list[Json]]) -> Json | None:
        """Returns the first failure, if there was one."""
        for host, batch in orders.items():
            self._awaited |= {_key(host, order["who"]) for order in batch if order["who"]["awaited"]}
            self._executors.order(host, batch)
        while self._awaited and not self._failures and not self.interrupted:
            self._follow()
            self.interrupted = self._interruption() if self._awaited else None
            self._failures += filter(None, [self._hang()])
        if self._failures:
            self._follow_until(lambda: not self._awaited or root_cause.culprit(self._failures), CULPRIT_SECONDS)
        first = root_cause.culprit(self._failures) or next(iter(self._failures), None)
        if self._awaited or self.interrupted:
            self._stop(self.interrupted.grace if self.interrupted else FAILURE_GRACE_SECONDS)
        self._executors.close()
        self._follow_until(lambda: False, 2 if self.lost_hosts else CLOSE_SECONDS)
        self.lost_hosts |= self._open
        return first

    def _stop(self, grace: float) -> None:
        for host in self._open:
            self._executors.order(host, [{"do": "stop"}])
        start = time.monotonic()

        def done() -> bool:
            # A second `stop` may shorten the grace of the first.
            latest = self._interruption()
            return not self._busy or bool(latest and time.monotonic() - start > latest.grace)

        self._follow_until(done, grace)
        if self._busy:
            hosts = ", ".join(sorted(self._busy))
            self._write([{"source": "raybootstrap", "text": f"killing what still runs on {hosts}"}])

    def _follow_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._open and not done() and time.monotonic() < deadline:
            self._follow()

    def _follow(self) -> None:
        records = []
        for event in self._executors.events(0.2):
            host, who = event["host"], event.get("who", {})
            if event["kind"] == "line":
                self._tails[_key(host, who)].append(event["text"])
                records.append({"source": who["source"], "rank": who["rank"], "host": host, "text": event["text"]})
            elif event["kind"] == "note":
                records.append({"source": "raybootstrap", "host": host, "text": event["text"]})
            else:
                self._react(host, who, event)
        if records:
            self._write(records)

    def _react(self, host: str, who: Json, event: Json) -> None:
        kind = event["kind"]
        if kind == "exit":
            self._awaited.discard(_key(host, who))
            self.exited += [who["rank"]] if who["source"] == "rank" else []
            if event["status"]:
                self._failures.append(root_cause.of_process(event, list(self._tails[_key(host, who)])))
        elif kind == "launch":
            daemon = helper("prted", ["sh", "-c", event["command"]])
            self._executors.order(self._executors.hosts[event["index"]], [daemon])
        elif kind == "quiet":
            self._busy.discard(host)
        else:
            self._open.discard(host)
            self._busy.discard(host)
            self._failures.append(root_cause.of_host(host, event.get("reason", "the job's warden was killed")))
            if kind == "lost":
                self.lost_hosts.add(host)


def _key(host: str, who: Json) -> str:
    return f"{host} {who['source']} {who['rank']}"
