"""Tests a host that comes back, before a job that recovers may use it."""

from __future__ import annotations

import threading
import time
from typing import Callable

from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.jobs.records import SlotRecord
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.controller.inspection import inspect
from raybootstrap.onhost.controller.lookout import Lookout
from raybootstrap.onhost.controller.ray_executors import RayExecutors
from raybootstrap.onhost.health import cordon_store, fence
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import reservation
from raybootstrap.onhost.system.timeouts import Task

LOST = "host-lost"
LOOK_SECONDS, TROUBLE_SECONDS = 2, 60
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 3600


class _Busy(Exception):
    """It says what the test waits for."""


class Retests:
    def __init__(self, node: NodeRecord, job: str, lookout: Lookout, say: Callable[[str], None]) -> None:
        self._node, self._job, self._lookout, self._say = node, job, lookout, say
        # A host whose Ray node has another id by now has been away.
        self._tested = {name: one.id for name, one in reservation.alive_nodes().items()}
        self._failures: dict[str, int] = {}
        self._next_try: dict[str, float] = {}
        self._awaited: dict[str, str] = {}
        # The hosts that the job may use, and those that it holds.
        self.wanted: list[str] = []
        self.in_use: list[str] = []
        self.is_waiting = False
        # One test at a time, since all of a job's tests on a host share a folder.
        self.testing = threading.Lock()
        Task(self._watch)

    def untested(self, alive: dict[str, reservation.RayNode]) -> list[str]:
        return [name for name, one in alive.items() if self._tested.get(name) != one.id]

    def _watch(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            try:
                self._look()
            except Exception as problem:
                self._say(f"hosts that come back can't be tested just now: {problem}")
                time.sleep(TROUBLE_SECONDS)

    def _look(self) -> None:
        alive, records = reservation.alive_nodes(), cordon_store.read(self._node["cluster"])
        away, listed = self.untested(alive), {one["name"] for one in node_state.members_of_cluster(self._node)}
        for host in [one for one in self.wanted if one in alive and one in listed and one not in self.in_use]:
            cordon = records.get(host) or cordons.none_yet(host)
            if self._is_due(cordon, host in away):
                with self.testing:
                    self._try(cordon, alive)

    def _is_due(self, cordon: Cordon, has_been_away: bool) -> bool:
        host = cordon["host"]
        if host in self._lookout.silent or self._lookout.is_cut_off or time.monotonic() < self._next_try.get(host, 0):
            return False
        if cordon["reason"] is None:
            return has_been_away
        was_lost = bool(cordon["faults"]) and cordon["faults"][-1].startswith(LOST)
        # A job that would otherwise stand still also gives a faulty host another chance.
        return cordon["is_automatic"] and (has_been_away or was_lost or self.is_waiting)

    def _try(self, cordon: Cordon, alive: dict[str, reservation.RayNode]) -> None:
        host, cluster = cordon["host"], self._node["cluster"]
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
        cordon_store.change(cluster, [host], lambda old: cordons.after_passing_all(old, cordon["version"], time.time()))
        self._say(f"{host} has passed its test, and can be used again")

    def _test(self, host: str, alive: dict[str, reservation.RayNode]) -> str | None:
        """Beside a sound host if the job has one to spare, which tests the link too."""
        barred = {host, *cordon_store.reasons(self._node["cluster"]), *self._lookout.silent, *self.untested(alive)}
        like = (one for one in self.wanted if one in alive and bool(alive[one].gpus) == bool(alive[host].gpus))
        partners = [one for one in like if one not in barred][:1] if self.is_waiting else []
        slots = [
            SlotRecord(host=one, address=alive[one].address, processes=1, gpus=alive[one].gpus)
            for one in [host, *partners]
        ]
        fence.lend(self._node, [host])
        try:
            fence.apply(self._node)
            executors = RayExecutors(self._job, reservation.reserve(slots, len(slots), _give_up))
            try:
                return self._judge(host, executors)
            finally:
                executors.release()
        finally:
            fence.lend(self._node, [])

    def _judge(self, host: str, executors: RayExecutors) -> str | None:
        view = executors.health().get(host)
        if not view:
            raise _Busy("its health to be read")
        if faults := [one for one in (view["state"]["open"] if view["state"] else ()) if one["severity"] == "error"]:
            return faults[0]["message"]
        verdict = inspect(self._node, self._job, executors, lambda text: None, each_gpu=True)
        errors = [one.message for one in verdict.findings if one.severity == "error"]
        return None if verdict.passed else next(iter(errors), "the collective test failed")


def _give_up(what: str) -> None:
    if what:
        raise _Busy(what)
