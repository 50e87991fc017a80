"""An executor on each host, as Ray actors that hold the job's GPUs."""

from __future__ import annotations

import itertools
import time
from typing import Any, Sequence

import ray

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.protocol import Bug, Event, Lost, Order
from raybootstrap.core.jobs.records import FailureRecord
from raybootstrap.onhost.controller.executors import IsLost, NotReady
from raybootstrap.onhost.executor.host_executor import HostExecutor
from raybootstrap.onhost.ray_adapter import actors
from raybootstrap.onhost.ray_adapter.reservation import Reservation
from raybootstrap.onhost.store.health_files import HealthView

POLL_SECONDS, HEALTH_SECONDS = 5, 15
# Ray notices most dead hosts sooner than this.
SILENCE_SECONDS = 60
START_SECONDS = 120


class GpuExecutor(HostExecutor):
    def __init__(self, job: str) -> None:
        super().__init__(job, [str(gpu) for gpu in ray.get_gpu_ids()])
        self._numbers = itertools.count()

    def numbered_events(self, seconds: float) -> tuple[int, list[Event]]:
        return next(self._numbers), self.events(seconds)


class InOrder:
    """Puts one host's batches of events back in order. Two polls are under way, and Ray may deliver the later first."""

    def __init__(self) -> None:
        self._next = 0
        self._early: dict[int, list[Event]] = {}

    def take(self, number: int | None, events: list[Event]) -> list[Event]:
        """Returns those that are due. A batch with no number says that the host is lost, so no other will come."""
        if number is None:
            return [*(event for early in sorted(self._early) for event in self._early.pop(early)), *events]
        self._early[number] = events
        due: list[Event] = []
        while self._next in self._early:
            due += self._early.pop(self._next)
            self._next += 1
        return due


class RayExecutors:
    def __init__(
        self, job: str, reservation: Reservation, is_lost: IsLost | None = None, takes_gpus: bool = True
    ) -> None:
        self._is_lost = is_lost or _is_silent_in_ray
        self.slots, self._reservation = reservation.slots, reservation
        self._actors = {
            slot["host"]: actors.start(
                GpuExecutor, job, (job,), **reservation.actor_options(index, slot["gpus"] * takes_gpus)
            )
            for index, slot in enumerate(self.slots)
        }
        # Each call that waits for events, with its host and when it was made.
        self._polls: dict[Any, tuple[str, float]] = {}
        self._in_order = {host: InOrder() for host in self._actors}
        self._gpu_ids: dict[str, list[str]] = {}

    def open(self, lease: Lease | None = None) -> int:
        first, terms = self.slots[0]["host"], str(lease) if lease else None
        calls = [(host, actor.call.remote("open", terms)) for host, actor in self._actors.items()]
        calls.append((first, self._actors[first].call.remote("claim_port")))
        start = time.monotonic()
        answers = [self._await(host, call, start) for host, call in calls]
        self._gpu_ids = dict(zip(self._actors, answers))
        for host in self._actors:
            self._poll(host)
            self._poll(host)
        return int(answers[-1])

    def order(self, host: str, orders: Sequence[Order]) -> None:
        self._actors[host].call.remote("order", orders)

    def close(self) -> None:
        for actor in self._actors.values():
            actor.call.remote("close")

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        events: list[tuple[str, Event]] = []
        ray.wait(list(self._polls), timeout=seconds)
        ready, waiting = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=0)
        for poll in ready:
            host, _ = self._polls.pop(poll)
            number, news = _news(poll)
            events += [(host, event) for event in self._in_order[host].take(number, news)]
            if not any(event["kind"] in ("closed", "lost") for event in news):
                self._poll(host)
        for poll in waiting:
            host, since = self._polls[poll]
            if reason := self._is_lost(host, time.monotonic() - since):
                del self._polls[poll]
                lost = Lost(kind="lost", reason=reason, out_of_memory=False)
                events += [(host, event) for event in self._in_order[host].take(None, [lost])]
        return events

    def gpu_ids(self, host: str) -> list[str]:
        return self._gpu_ids[host]

    def health(self) -> dict[str, HealthView]:
        calls, views = {host: actor.call.remote("health") for host, actor in self._actors.items()}, {}
        deadline = time.monotonic() + HEALTH_SECONDS
        for host, call in calls.items():
            with ignoring(actors.Unreachable, actors.Failed, because="the cause is then sought without it"):
                views[host] = actors.result(call, max(0.1, deadline - time.monotonic()))
        return views

    def release(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self._reservation.release()

    def _await(self, host: str, call: Any, start: float) -> Any:
        while not ray.wait([call], timeout=0.5)[0]:
            is_late = time.monotonic() - start > START_SECONDS
            late = f"Ray did not start the job there within {START_SECONDS} s" if is_late else None
            if reason := self._is_lost(host, 0) or late:
                raise NotReady(root_cause.of_host(host, reason))
        try:
            return actors.result(call, None)
        except actors.Unreachable as lost:
            raise NotReady(root_cause.of_host(host, str(lost), lost.out_of_memory)) from None
        except actors.Failed as failed:
            if failed.problem["code"] == "internal-error":
                raise NotReady(root_cause.of_bug(host, str(failed))) from None
            summary = f"it can't start on {host}: {failed}. {failed.problem['remedy']}"
            raise NotReady(FailureRecord(summary, "helper-ended", host)) from None

    def _poll(self, host: str) -> None:
        self._polls[self._actors[host].call_aside.remote("numbered_events", POLL_SECONDS)] = (host, time.monotonic())


def _is_silent_in_ray(host: str, unanswered: float) -> str | None:
    return f"it has not answered for {SILENCE_SECONDS} s" if unanswered > SILENCE_SECONDS else None


def _news(poll: Any) -> tuple[int | None, list[Event]]:
    try:
        number, events = actors.result(poll, None)
        return number, events
    except actors.Unreachable as lost:
        return None, [Lost(kind="lost", reason=str(lost), out_of_memory=lost.out_of_memory)]
    except actors.Failed as failed:
        ended = Lost(kind="lost", reason="its executor failed", out_of_memory=False)
        return None, [Bug(kind="bug", traceback=str(failed)), ended]
