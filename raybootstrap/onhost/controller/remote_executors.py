"""An executor on each host of a reservation, in a helper.

Ray only holds the GPUs. An actor would take a second to start, and 1% of a core for as long as the job runs.
"""

from __future__ import annotations

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, Callable, Sequence, TypeVar

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.protocol import Bug, Event, Lost, Order
from raybootstrap.core.jobs.records import LOST_WITHOUT_RECOVERY_SECONDS, FailureRecord, SlotRecord
from raybootstrap.core.names import CHECK_PREFIX
from raybootstrap.onhost.controller.executors import IsLost, NotReady
from raybootstrap.onhost.executor import operations
from raybootstrap.onhost.node.helper_hosts import HelperHosts
from raybootstrap.onhost.ray_adapter.reservation import RayFailed, Reservation, alive_nodes
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.store.health_files import HealthView

T = TypeVar("T")
POLL_SECONDS, HEALTH_SECONDS, TASK_SECONDS, START_SECONDS = 5, 15, 100, 120
LOST_CODES = ("host-unreachable", "host-lost")


class RemoteExecutors:
    def __init__(
        self,
        job: str,
        reservation: Reservation,
        is_lost: IsLost | None = None,
        silence_limit: float = LOST_WITHOUT_RECOVERY_SECONDS,
        takes_gpus: bool = True,
    ) -> None:
        self.slots, self._reservation, self._is_lost = reservation.slots, reservation, is_lost
        addresses = {slot["host"]: slot["address"] for slot in self.slots}
        self._hosts = HelperHosts(node_state.current(), job, addresses, silence_limit)
        self._nodes = alive_nodes()
        self._started = {
            slot["host"]: in_background(partial(self._start, job, index, slot, takes_gpus))
            for index, slot in enumerate(self.slots)
        }
        # A helper answers calls side by side, so each order waits for the one before it.
        self._last_order: dict[str, Future[Any]] = dict(self._started)
        # Each call that waits for events, with its host and when it was made.
        self._polls: dict[Future[list[Event]], tuple[str, float]] = {}

    def open(self, lease: Lease | None = None) -> int:
        first, terms, start = self.slots[0]["host"], str(lease) if lease else None, time.monotonic()
        for host, started in self._started.items():
            self._await(host, started, start)
        call = self._hosts.call
        opened = {
            host: self._in_turn(host, partial(call, host, operations.open, lease=terms)) for host in self._started
        }
        port = self._in_turn(first, partial(call, first, operations.claim_port))
        for host, opening in opened.items():
            self._await(host, opening, start)
            self._poll(host)
        return self._await(first, port, start)

    def order(self, host: str, orders: Sequence[Order]) -> None:
        # If it does not arrive, the host's poll fails too.
        self._in_turn(host, partial(self._hosts.call, host, operations.order, orders=list(orders)))

    def close(self) -> None:
        for host in self._started:
            self._in_turn(host, partial(self._hosts.call, host, operations.close))

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        events: list[tuple[str, Event]] = []
        wait(self._polls, seconds, FIRST_COMPLETED)
        for poll, (host, since) in list(self._polls.items()):
            if poll.done():
                news = _news(poll)
            elif reason := self._why_lost(host, time.monotonic() - since):
                news = [Lost(kind="lost", reason=reason)]
            else:
                continue
            del self._polls[poll]
            events += [(host, event) for event in news]
            if not any(event["kind"] in ("closed", "lost") for event in news):
                self._poll(host)
        return events

    def gpu_ids(self, host: str) -> list[str]:
        return self._started[host].result()

    def health(self) -> dict[str, HealthView]:
        def ask(host: str) -> HealthView:
            wait([self._started[host]])
            return self._hosts.call(host, operations.health)

        calls = {in_background(partial(ask, host)): host for host in self._started}
        views = {}
        for call in wait(calls, HEALTH_SECONDS).done:
            with ignoring(Failure, because="the cause is then sought without it"):
                views[calls[call]] = call.result()
        return views

    def release(self) -> None:
        self._hosts.close()
        self._reservation.release()

    def _start(self, job: str, index: int, slot: SlotRecord, takes_gpus: bool) -> list[str]:
        host, count = slot["host"], slot["gpus"] * takes_gpus
        has_all = host in self._nodes and count == self._nodes[host].gpus
        given = self._reservation.gpu_ids(index, count, TASK_SECONDS) if count and not has_all else None
        if given is None and job.startswith(CHECK_PREFIX):
            # Our ranks need no worker of Ray's, but a check must show that a driver's tasks would run here too.
            self._reservation.gpu_ids(index, count, TASK_SECONDS)
        return self._hosts.call(host, operations.start, job=job, gpus=count, gpu_ids=given)

    def _in_turn(self, host: str, call: Callable[[], T]) -> Future[T]:
        earlier = [self._last_order[host]]

        def run() -> T:
            wait([earlier.pop()])
            return call()

        future = self._last_order[host] = in_background(run)
        return future

    def _await(self, host: str, call: Future[T], start: float) -> T:
        while not wait([call], 0.5).done:
            is_late = time.monotonic() - start > START_SECONDS
            late = f"the job did not start there within {START_SECONDS} s" if is_late else None
            if reason := (self._is_lost and self._is_lost(host, 0)) or self._given_up(host) or late:
                raise NotReady(root_cause.of_host(host, reason))
        try:
            return call.result()
        except RayFailed as problem:
            raise NotReady(root_cause.of_host(host, str(problem))) from None
        except Failure as failure:
            finding = failure.findings[0]
            if finding.code in LOST_CODES:
                raise NotReady(root_cause.of_host(host, _as_a_clause(finding.message))) from None
            if finding.code == "internal-error":
                raise NotReady(root_cause.of_bug(host, finding.message)) from None
            summary = f"it can't start on {host}: {_as_a_clause(finding.message)}. {finding.remedy}"
            raise NotReady(FailureRecord(summary, "helper-ended", host)) from None

    def _poll(self, host: str) -> None:
        poll = in_background(partial(self._hosts.call, host, operations.events, seconds=POLL_SECONDS))
        self._polls[poll] = host, time.monotonic()

    def _why_lost(self, host: str, unanswered: float) -> str | None:
        if self._is_lost and (reason := self._is_lost(host, unanswered)):
            return reason
        # A host that answers says so itself when its Ray ends.
        return self._given_up(host) if unanswered > 2 * POLL_SECONDS else None

    def _given_up(self, host: str) -> str | None:
        now = alive_nodes().get(host)
        return None if now and now == self._nodes.get(host) else "Ray has given it up"


def _news(poll: Future[list[Event]]) -> list[Event]:
    try:
        return poll.result()
    except Failure as failure:
        finding = failure.findings[0]
        if finding.code == "internal-error":
            return [Bug(kind="bug", traceback=finding.message), Lost(kind="lost", reason="its executor failed")]
        return [Lost(kind="lost", reason=_as_a_clause(finding.message))]


def _as_a_clause(sentence: str) -> str:
    first_word = sentence.split()[0]
    return (sentence if first_word == "Ray" else sentence[0].lower() + sentence[1:]).rstrip(".")
