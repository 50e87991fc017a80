"""The two kinds of job: ranks that we place and start, and a Ray driver that places its own work."""

from __future__ import annotations

import abc
import time
from typing import Collection, Sequence

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs import causes, recovery, repeats
from raybootstrap.core.jobs.causes import Judgement
from raybootstrap.core.jobs.placement import NeverFits, following
from raybootstrap.core.jobs.records import AttemptRecord, JobSpec, SlotRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.progress.tracker import Tracker
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.controller.head_link import HeadLink
from raybootstrap.onhost.controller.ports import OnWait, Services
from raybootstrap.onhost.controller.retests import Retests

# A host's next sample of its health is on its disk by then.
SAMPLE_SECONDS = 8
# A host's executor may hang while the host's heartbeats arrive.
EXECUTOR_SILENCE_SECONDS = 600
# A driver that makes no progress for this long gets back the hosts that it was kept off.
SPARE_SECONDS = 30


class Workload(abc.ABC):
    def __init__(self, spec: JobSpec, head: HeadLink, services: Services) -> None:
        self._spec, self._head, self._services = spec, head, services

    @abc.abstractmethod
    def acquire(self, on_wait: OnWait) -> Executors:
        """Waits for the hosts of an attempt. Raises NeverFits."""

    @abc.abstractmethod
    def hosts_at_work(self, attempt: AttemptRecord) -> list[str]:
        """Lists the hosts where the attempt may have had processes."""

    @abc.abstractmethod
    def judge_health(self, executors: Executors, seconds: float, cordoned_before: Collection[str]) -> Judgement | None:
        """Looks for a fault of the hardware that began during an attempt of that length, which has just failed."""

    def can_use_again(self, executors: Executors) -> bool:
        return True

    def follow(self, progress: Tracker) -> None:  # noqa: B027
        """Is called again and again while an attempt runs."""

    def judge_by_test(self, executors: Executors, suspect: str | None, each_gpu: bool) -> Judgement | None:
        """Tests the hardware that a failed attempt used. None if no test could be run."""
        return None


class Driver(Workload):
    def __init__(self, spec: JobSpec, head: HeadLink, services: Services) -> None:
        super().__init__(spec, head, services)
        self._retests = Retests(list(spec.folders), head, services) if spec.recover else None
        self._hosts_used: Collection[str] = ()
        self._avoided: list[str] = []

    def acquire(self, on_wait: OnWait) -> Executors:
        self._avoid(self._replaceable_suspects())
        if self._avoided:
            self._services.log.note(f"keeping its actors off {fold(self._avoided)}, since other hosts are spare")
        return self._services.ray.on_the_head(self._spec.exclude)

    def can_use_again(self, executors: Executors) -> bool:
        return not self._avoided

    def follow(self, progress: Tracker) -> None:
        self._hosts_used = progress.hosts_used
        if self._avoided and progress.stalled_for > SPARE_SECONDS:
            self._services.log.note(f"it may be waiting for {fold(self._avoided)}, and can use that again")
            self._avoid([])

    def _replaceable_suspects(self) -> list[str]:
        attempts, view = self._head.state.attempts, self._head.view
        if not self._spec.recover or not self._hosts_used or not (suspects := recovery.left_out(attempts)):
            return []
        if self._avoided and not attempts[-1].suspect and repeats.is_short(attempts[-1], self._spec.hang_seconds):
            # Some drivers count the free GPUs as they start, and refuse to run with fewer.
            return []
        unusable = {*self._spec.exclude, *self._head.cordoned, *view.silent}
        gpus = {host: node.gpus for host, node in self._services.ray.alive_nodes().items() if host not in unusable}
        return recovery.replaceable(suspects, gpus, self._hosts_used)

    def _avoid(self, hosts: list[str]) -> None:
        if hosts != self._avoided:
            self._services.ray.hold(hosts)
            self._avoided = hosts

    def hosts_at_work(self, attempt: AttemptRecord) -> list[str]:
        return list(dict.fromkeys([*attempt.hosts, *self._spec.folders, *self._head.view.members]))

    def judge_health(self, executors: Executors, seconds: float, cordoned_before: Collection[str]) -> Judgement | None:
        for host, cordon in self._head.view.cordons.items():
            if cordon["is_automatic"] and host not in cordoned_before:
                return Judgement("hardware", f"{host}: {cordon['reason']}")
        return None

    def judge_by_test(self, executors: Executors, suspect: str | None, each_gpu: bool) -> Judgement | None:
        if not suspect or not self._retests:
            return None
        self._services.log.note(f"looking for the cause, with a test of {suspect}")
        verdict = self._retests.test_alone(suspect, each_gpu)
        return causes.of_test(verdict) if verdict else None


class Ranks(Workload):
    """Ranks that take the hosts that are free, and fail if too few are up."""

    def acquire(self, on_wait: OnWait) -> Executors:
        def cordoned() -> Collection[str]:
            return () if self._spec.tests_cordoned else self._head.cordoned

        ray, count = self._services.ray, self._spec.nodes
        return ray.reserve(self._candidates(), count, on_wait, cordoned, self._promised, self._is_lost)

    def hosts_at_work(self, attempt: AttemptRecord) -> list[str]:
        return attempt.hosts

    def judge_health(self, executors: Executors, seconds: float, cordoned_before: Collection[str]) -> Judgement | None:
        if not any(slot["gpus"] for slot in executors.slots):
            return None
        time.sleep(SAMPLE_SECONDS)
        faults, since = {}, seconds + SAMPLE_SECONDS
        for host, view in executors.health().items():
            events = [*view["events"], *(view["state"]["open"] if view["state"] else ())]
            faults[host] = [
                event for event in events if event["severity"] == "error" and view["now"] - event["time"] <= since
            ]
        return causes.of_health(faults)

    def _candidates(self, shunned: Sequence[str] = ()) -> list[SlotRecord]:
        """Orders the job's slots. The last attempt's hosts come first, since its checkpoints are there."""
        spec, before = self._spec, self._head.state.hosts
        slots = spec.slots
        if spec.after and spec.cwd and not spec.request.get("hosts"):
            slots = following(self._head.hosts_of(spec.after), slots, spec.nodes, spec.recover and bool(before))
        distrust = {host: place + 1 for place, host in enumerate(shunned)}
        return sorted(slots, key=lambda slot: (distrust.get(slot["host"], 0), slot["host"] not in before))

    def _promised(self) -> Collection[str]:
        return self._head.view.promised

    def _is_lost(self, host: str, unanswered: float) -> str | None:
        """Says why a host counts as lost, if it does.

        A job that never restarts has no lease, so it gives a host up only when its executor is silent too.
        """
        limit = self._spec.silence_limit
        if host in self._head.view.lost and (self._spec.may_restart or unanswered > limit):
            return f"it has not answered for {limit:g} s"
        is_hung = unanswered > EXECUTOR_SILENCE_SECONDS
        return f"the job's helper there has not answered for {unanswered:.0f} s" if is_hung else None


class _Changed(Exception):
    """Which hosts can be used has changed while Ray was reserving some."""


class RecoveringRanks(Ranks):
    """Ranks that wait for hosts without limit, and use none that has been away until it has passed a test."""

    def __init__(self, spec: JobSpec, head: HeadLink, services: Services) -> None:
        super().__init__(spec, head, services)
        self._retests = Retests([slot["host"] for slot in spec.slots], head, services)

    def acquire(self, on_wait: OnWait) -> Executors:
        candidates, count = self._candidates(recovery.left_out(self._head.state.attempts)), self._spec.nodes
        self._retests.in_use = []
        while True:
            absent = self._unusable([slot["host"] for slot in candidates])
            short = count - len(candidates) + len(absent)
            self._retests.is_waiting = short > 0
            if short > 0 or not self._head.view.has_quorum:
                on_wait(_wait_for(absent, short) if self._head.view.has_quorum else Wait("quorum"))
                time.sleep(1)
            elif executors := self._reserve(candidates, absent, on_wait):
                by_host = {slot["host"]: slot for slot in executors.slots}
                self._retests.in_use = recovery.keeping_places(self._head.state.hosts, list(by_host))
                executors.slots = [by_host[host] for host in self._retests.in_use]
                return executors

    def can_use_again(self, executors: Executors) -> bool:
        return not self._unusable([slot["host"] for slot in executors.slots])

    def judge_by_test(self, executors: Executors, suspect: str | None, each_gpu: bool) -> Judgement | None:
        self._services.log.note("looking for the cause, with the collective test")
        with self._retests.paused():
            verdict = self._services.ray.test(executors, each_gpu=each_gpu)
        return causes.of_test(verdict) if verdict else None

    def _unusable(self, hosts: list[str]) -> dict[str, str]:
        """Maps each host that the job can't use to the reason."""
        alive = self._services.ray.alive_nodes()
        kinds: dict[str, Collection[str]] = {
            "too few GPUs": {
                slot["host"]
                for slot in self._spec.slots
                if slot["host"] in alive and alive[slot["host"]].gpus < slot["gpus"]
            },
            "waiting for `up` to replace its container": self._head.view.without_gpus,
            "to be tested": self._retests.untested(alive),
            "cordoned": self._head.cordoned,
            "down": {host for host in hosts if host not in alive or host in self._head.view.silent},
        }
        return {host: why for why, those in kinds.items() for host in hosts if host in those}

    def _reserve(self, candidates: list[SlotRecord], absent: dict[str, str], on_wait: OnWait) -> Executors | None:
        def on_wait_unless_changed(wait: Wait | None) -> None:
            if not self._head.view.has_quorum or self._unusable([slot["host"] for slot in candidates]) != absent:
                raise _Changed
            on_wait(wait)

        ray = self._services.ray
        alive = ray.alive_nodes()
        usable = (slot for slot in candidates if slot["host"] not in absent and slot["host"] in alive)
        slots: list[SlotRecord] = [{**slot, "address": alive[slot["host"]].address} for slot in usable]
        try:
            return ray.reserve(slots, self._spec.nodes, on_wait_unless_changed, tuple, self._promised, self._is_lost)
        except (_Changed, NeverFits):
            return None


def workload_of(spec: JobSpec, head: HeadLink, services: Services) -> Workload:
    kind: type[Workload] = Driver if spec.is_driver else RecoveringRanks if spec.recover else Ranks
    return kind(spec, head, services)


def _wait_for(absent: dict[str, str], short: int) -> Wait:
    groups: dict[str, list[str]] = {}
    for host, why in sorted(absent.items()):
        groups.setdefault(why, []).append(host)
    listed = ", ".join(f"{fold(hosts)} ({why})" for why, hosts in groups.items())
    return Wait("hosts", listed if short == len(absent) else f"{short} of {listed}")
