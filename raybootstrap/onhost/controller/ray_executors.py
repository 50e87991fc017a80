"""A station on each host, as Ray actors that hold the job's GPUs."""

from __future__ import annotations

import time
from typing import Any

import ray

from raybootstrap.onhost.controller.executors import HostLost
from raybootstrap.onhost.ray_adapter.reservation import Reservation
from raybootstrap.onhost.rpc.session import Json

POLL_SECONDS = 5
# Ray notices most dead hosts sooner than this.
SILENCE_SECONDS = 60
START_SECONDS = 120


def _actor_class() -> Any:
    # Defined here so that it travels by value: workers without a runtime_env start sooner.
    class JobExecutor:
        def __init__(self, job: str) -> None:
            import json
            import os
            import sys

            with open(os.path.join(os.environ["RAYBOOTSTRAP_NODE_DIR"], "jobs", job, "staged.json")) as file:
                sys.path.insert(0, json.load(file)["code"])
            from raybootstrap.onhost.executor.host_executor import HostExecutor

            self.station = HostExecutor(job, [str(gpu) for gpu in ray.get_gpu_ids()])

        def call(self, method: str, *arguments: Any) -> Any:
            return getattr(self.station, method)(*arguments)

        # In a thread of its own, so that orders are taken meanwhile, and in order.
        @ray.method(concurrency_group="events")  # type: ignore[untyped-decorator]
        def events(self, seconds: float) -> Any:
            return self.station.events(seconds)

    return ray.remote(concurrency_groups={"events": 1})(JobExecutor)


class RayExecutors:
    def __init__(self, job: str, reservation: Reservation) -> None:
        self.reservation = reservation
        self.hosts = [slot.host for slot in reservation.slots]
        actor = _actor_class()
        self._actors = {
            slot.host: actor.options(**reservation.actor_options(index, slot.gpus)).remote(job)
            for index, slot in enumerate(reservation.slots)
        }
        self._polls: dict[Any, tuple[str, float]] = {}

    def open(self) -> int:
        port = self._actors[self.hosts[0]].call.remote("claim_port")
        calls = [(host, actor.call.remote("open")) for host, actor in self._actors.items()]
        deadline = time.monotonic() + START_SECONDS
        for host, call in [*calls, (self.hosts[0], port)]:
            try:
                answer = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
            except ray.exceptions.RayError as error:
                raise HostLost(host, _reason(error)) from None
        for host in self.hosts:
            self._poll(host)
        return int(answer)

    def order(self, host: str, orders: list[Json]) -> None:
        self._actors[host].call.remote("order", orders)

    def close(self) -> None:
        for actor in self._actors.values():
            actor.call.remote("close")

    def events(self, seconds: float) -> list[Json]:
        events: list[Json] = []
        ray.wait(list(self._polls), timeout=seconds)
        ready, waiting = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=0)
        for poll in ready:
            host, _ = self._polls.pop(poll)
            try:
                news = ray.get(poll)
            except ray.exceptions.RayError as error:
                news = [{"kind": "lost", "reason": _reason(error)}]
            events += [{**event, "host": host} for event in news]
            if not any(event["kind"] in ("closed", "lost") for event in news):
                self._poll(host)
        for poll in waiting:
            if time.monotonic() - self._polls[poll][1] > SILENCE_SECONDS:
                reason = f"it has not answered for {SILENCE_SECONDS} s"
                events.append({"kind": "lost", "host": self._polls.pop(poll)[0], "reason": reason})
        return events

    def disband(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self.reservation.release()

    def _poll(self, host: str) -> None:
        self._polls[self._actors[host].events.remote(POLL_SECONDS)] = (host, time.monotonic())


def _reason(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in text:
        return "Ray's memory monitor killed the job there, because the host was nearly out of memory"
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return f"Ray did not start the job there within {START_SECONDS} s"
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    return f"Ray says: {' '.join(lines[-2:])[:500]}"
