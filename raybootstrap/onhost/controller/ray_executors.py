"""An executor on each host, as Ray actors that hold the job's GPUs."""

from __future__ import annotations

import time
from typing import Any, Sequence

import ray

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.protocol import Bug, Event, Lost, Order
from raybootstrap.core.jobs.records import JobState
from raybootstrap.onhost.controller.executors import NotReady
from raybootstrap.onhost.executor.host_executor import HostExecutor
from raybootstrap.onhost.health.health_files import HealthView
from raybootstrap.onhost.ray_adapter import actors
from raybootstrap.onhost.ray_adapter.reservation import Reservation

POLL_SECONDS, LEASED_POLL_SECONDS = 5, 1
HEALTH_SECONDS, COPY_SECONDS = 15, 2
# Ray notices most dead hosts sooner than this.
SILENCE_SECONDS = 60
START_SECONDS = 120


class GpuExecutor(HostExecutor):
    def __init__(self, job: str) -> None:
        super().__init__(job, [str(gpu) for gpu in ray.get_gpu_ids()])


class RayExecutors:
    def __init__(
        self, job: str, reservation: Reservation, lost_after: float | None = None, takes_gpus: bool = True
    ) -> None:
        """With `lost_after`, a host's ranks end by themselves before it has been silent for that long."""
        self._lost_after = lost_after
        # When each host last answered, until it has said that nothing of the attempt is left.
        self._heard: dict[str, float] = {}
        self.slots, self._reservation = reservation.slots, reservation
        self._actors = {
            slot["host"]: actors.start(
                GpuExecutor, job, (job,), **reservation.actor_options(index, slot["gpus"] * takes_gpus)
            )
            for index, slot in enumerate(self.slots)
        }
        # Each call that waits for events, with its host and when it was made.
        self._polls: dict[Any, tuple[str, float]] = {}
        self._gpu_ids: dict[str, list[str]] = {}

    def open(self) -> int:
        first = self.slots[0]["host"]
        calls = [(host, actor.call.remote("open", self._lost_after)) for host, actor in self._actors.items()]
        calls.append((first, self._actors[first].call.remote("claim_port")))
        deadline = time.monotonic() + self._start_seconds
        answers = [self._await(host, call, deadline) for host, call in calls]
        self._gpu_ids = dict(zip(self._actors, answers))
        self._heard = dict.fromkeys(self._actors, time.monotonic())
        for host in self._actors:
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
            news = _news(poll)
            events += [(host, event) for event in news]
            kinds = {event["kind"] for event in news}
            if "closed" in kinds:
                self._heard.pop(host, None)
            elif "lost" not in kinds:
                self._heard[host] = time.monotonic()
                self._poll(host)
        patience = self._lost_after or SILENCE_SECONDS
        for poll in waiting:
            if time.monotonic() - self._polls[poll][1] > patience:
                lost = Lost(kind="lost", reason=f"it has not answered for {patience:g} s")
                events.append((self._polls.pop(poll)[0], lost))
        return events

    def gpu_ids(self, host: str) -> list[str]:
        return self._gpu_ids[host]

    def seconds_until_quiet(self) -> float:
        """Until the ranks on hosts that did not report their end are sure to be gone."""
        return max([0, *(heard + (self._lost_after or 0) - time.monotonic() for heard in self._heard.values())])

    def keep_copies(self, state: JobState) -> None:
        """The watchers would bring it some seconds later, and the head may be lost by then."""
        calls = [actor.call.remote("keep_copy", state) for actor in self._actors.values()]
        ray.wait(calls, num_returns=len(calls), timeout=COPY_SECONDS)

    def health(self) -> dict[str, HealthView]:
        """Of the hosts that answer."""
        calls, views = {host: actor.call.remote("health") for host, actor in self._actors.items()}, {}
        deadline = time.monotonic() + HEALTH_SECONDS
        for host, call in calls.items():
            with ignoring(actors.Unreachable, actors.Failed, because="the cause is then sought without it"):
                views[host] = actors.result(call, max(0.1, deadline - time.monotonic()))
        return views

    @property
    def _start_seconds(self) -> float:
        return min(START_SECONDS, 3 * self._lost_after) if self._lost_after else START_SECONDS

    def release(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self._reservation.release()

    def _await(self, host: str, call: Any, deadline: float) -> Any:
        try:
            return actors.result(call, max(0.1, deadline - time.monotonic()))
        except actors.Unreachable as lost:
            is_late = time.monotonic() > deadline
            reason = f"Ray did not start the job there within {self._start_seconds:g} s" if is_late else str(lost)
            raise NotReady(root_cause.of_host(host, reason), is_lost=True) from None
        except actors.Failed as failed:
            if failed.problem["code"] == "internal-error":
                raise NotReady(root_cause.of_bug(host, str(failed)), is_lost=False) from None
            summary = f"it can't start on {host}: {failed}. {failed.problem['remedy']}"
            raise NotReady(root_cause.plain(summary, host), is_lost=False) from None

    def _poll(self, host: str) -> None:
        seconds = LEASED_POLL_SECONDS if self._lost_after else POLL_SECONDS
        self._polls[self._actors[host].call_aside.remote("events", seconds)] = (host, time.monotonic())


def _news(poll: Any) -> list[Event]:
    try:
        return list(actors.result(poll, None))
    except actors.Unreachable as lost:
        return [Lost(kind="lost", reason=str(lost))]
    except actors.Failed as failed:
        return [Bug(kind="bug", traceback=str(failed)), Lost(kind="lost", reason="its executor failed")]
