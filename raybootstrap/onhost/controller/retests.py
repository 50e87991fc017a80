"""Tests a host that comes back, before a job that recovers may use it. Passing lifts its cordon."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Iterator

from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.jobs.placement import NeverFits, RayNode
from raybootstrap.core.jobs.records import SlotRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.controller.head_link import HeadLink
from raybootstrap.onhost.controller.ports import Services

LOOK_SECONDS, TROUBLE_SECONDS = 2, 60
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 3600


class _Busy(Exception):
    """The test has to wait, for what this says."""


class Retests:
    def __init__(self, hosts: list[str], head: HeadLink, services: Services) -> None:
        """`hosts` are those that the job may use."""
        self._hosts, self._head, self._services, self._say = hosts, head, services, services.log.note
        # A host whose Ray node has another id by now has been away.
        self._tested = {name: node.id for name, node in services.ray.alive_nodes().items()}
        self._failures: dict[str, int] = {}
        self._next_try: dict[str, float] = {}
        self._awaited: dict[str, str] = {}
        # The hosts that the job holds, and whether it lacks some.
        self.in_use: list[str] = []
        self.is_waiting = False
        self._testing = threading.Lock()
        services.in_background(self._test_for_ever)

    def untested(self, alive: dict[str, RayNode]) -> list[str]:
        return [name for name, node in alive.items() if self._tested.get(name) != node.id]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets one test run at a time, since all of a job's tests on a host share a folder."""
        while not self._testing.acquire(blocking=False):
            time.sleep(0.5)
        try:
            yield
        finally:
            self._testing.release()

    def test_alone(self, host: str, each_gpu: bool) -> Verdict | None:
        """Tests a host that a driver's failure points at. None if that can't be done now."""
        if not (node := self._services.ray.alive_nodes().get(host)):
            return None
        try:
            with self.paused(), self._reserved({host: node}) as executors:
                return self._services.ray.test(executors, each_gpu=each_gpu)
        except (_Busy, NeverFits) as why:
            self._say(f"{host} can't be tested just now: {why}")
            return None

    @contextlib.contextmanager
    def _reserved(self, nodes: dict[str, RayNode]) -> Iterator[Executors]:
        slots = [
            SlotRecord(host=name, address=node.address, processes=1, gpus=node.gpus) for name, node in nodes.items()
        ]
        executors = self._services.ray.reserve(slots, len(slots), _give_up)
        try:
            yield executors
        finally:
            executors.release()

    def _test_for_ever(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            try:
                self._test_those_due()
            except Exception as problem:
                self._say(f"hosts that come back can't be tested just now: {problem}")
                time.sleep(TROUBLE_SECONDS)

    def _test_those_due(self) -> None:
        alive = self._services.ray.alive_nodes()
        away, members = self.untested(alive), set(self._head.view.members)
        for host in [host for host in self._hosts if host in alive and host in members and host not in self.in_use]:
            cordon = self._head.view.cordons.get(host) or cordons.none_yet(host)
            if self._is_due(cordon, host in away):
                with self.paused():
                    self._try(cordon, alive)

    def _is_due(self, cordon: Cordon, has_been_away: bool) -> bool:
        host, view = cordon["host"], self._head.view
        if host in view.silent or not view.has_quorum or time.monotonic() < self._next_try.get(host, 0):
            return False
        if cordon["reason"] is None:
            return has_been_away
        # A job that would otherwise stand still also gives a faulty host another chance.
        return cordon["is_automatic"] and (has_been_away or cordons.is_for_loss(cordon) or self.is_waiting)

    def _try(self, cordon: Cordon, alive: dict[str, RayNode]) -> None:
        host = cordon["host"]
        try:
            trouble = self._test(host, alive)
        except _Busy as busy:
            self._next_try[host] = time.monotonic() + FIRST_PAUSE_SECONDS
            if self.is_waiting and self._awaited.get(host) != str(busy):
                self._awaited[host] = str(busy)
                self._say(f"the test of {host} waits for {busy}")
            return
        except Exception as problem:
            trouble = f"the test could not run: {problem}"
        if trouble:
            self._failures[host] = min(self._failures.get(host, 0) + 1, 10)
            pause = min(FIRST_PAUSE_SECONDS * 2 ** (self._failures[host] - 1), LONGEST_PAUSE_SECONDS)
            self._next_try[host] = time.monotonic() + pause
            self._say(f"{host} did not pass its test, and is tried again in {pause} s: {trouble}")
            return
        self._tested[host], self._failures[host] = alive[host].id, 0
        self._head.change_cordon(host, lambda old: cordons.after_passing_all(old, cordon["version"], time.time()))
        self._say(f"{host} has passed its test, and can be used again")

    def _test(self, host: str, alive: dict[str, RayNode]) -> str | None:
        """Says what is wrong with the host. It is tested beside a sound one if the job has one to spare."""
        barred = {host, *self._head.cordoned, *self._head.view.silent, *self.untested(alive)}
        like = (other for other in self._hosts if other in alive and bool(alive[other].gpus) == bool(alive[host].gpus))
        partners = [other for other in like if other not in barred][:1] if self.is_waiting else []
        try:
            self._services.borrow([host])
            with self._reserved({name: alive[name] for name in [host, *partners]}) as executors:
                return self._judge(host, executors)
        finally:
            self._services.borrow([])

    def _judge(self, host: str, executors: Executors) -> str | None:
        view = executors.health().get(host)
        if not view:
            raise _Busy("its health to be read")
        for event in view["state"]["open"] if view["state"] else ():
            if event["severity"] == "error":
                return event["message"]
        # Without torch, that Ray could start a process there is all that can be tested.
        if not (verdict := self._services.ray.test(executors, each_gpu=True)) or verdict.passed:
            return None
        errors = (finding.message for finding in verdict.findings if finding.severity == "error")
        return next(errors, "the collective test failed")


def _give_up(wait: Wait | None) -> None:
    if wait:
        raise _Busy(wait.what)
