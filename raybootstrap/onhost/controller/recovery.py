"""What `--recover` adds to a job's surroundings: it waits for hosts, finds each failure's cause, and cordons."""

from __future__ import annotations

import importlib.util
import time
from typing import Callable, Collection, Mapping

from raybootstrap.core.health import cordons
from raybootstrap.core.health.symptoms import Symptom
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs import causes, recovery
from raybootstrap.core.jobs.causes import Judgement
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, JobSpec, JobState, SlotRecord
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.controller.inspection import inspect
from raybootstrap.onhost.controller.lookout import Lookout
from raybootstrap.onhost.controller.ray_executors import RayExecutors
from raybootstrap.onhost.controller.retests import LOST, Retests
from raybootstrap.onhost.health import cordon_store
from raybootstrap.onhost.ray_adapter import reservation

# A watcher's next sample is on its disk by then.
SAMPLE_SECONDS = 8
CUT_OFF = "the head to reach most of the other hosts again"


class _Changed(Exception):
    pass


class Recovery:
    def __init__(self, node: NodeRecord, spec: JobSpec, say: Callable[[str], None]) -> None:
        reservation.connect(node["head_address"])
        self._node, self._spec, self._say = node, spec, say
        self.lookout = Lookout(node, spec["lost_after"])
        self._retests = Retests(node, spec["id"], self.lookout, say)
        self._retests.wanted = [slot["host"] for slot in spec["slots"]] or list(spec["folders"])
        # Of the attempt: Ray's nodes and the cordons as it began.
        self._nodes: dict[str, str] = {}
        self._cordoned: Collection[str] = ()

    def await_quorum(self, on_wait: Callable[[str], None]) -> None:
        while self.lookout.is_cut_off:
            on_wait(CUT_OFF)
            time.sleep(1)

    def acquire(
        self,
        candidates: list[SlotRecord],
        before: list[str],
        on_wait: Callable[[str], None],
        promised: Callable[[], Collection[str]],
    ) -> Executors:
        """Waits for as long as it takes."""
        count, self._retests.in_use = self._spec["nodes"], []
        while True:
            self.await_quorum(on_wait)
            absent = self.unusable([slot["host"] for slot in candidates])
            self._retests.is_waiting = len(candidates) - len(absent) < count
            if self._retests.is_waiting:
                on_wait(_in_words(absent, count - len(candidates) + len(absent)))
                time.sleep(1)
            elif executors := self._reserve(candidates, absent, on_wait, promised):
                order = recovery.keeping_places(before, [slot["host"] for slot in executors.slots])
                by_host = {slot["host"]: slot for slot in executors.slots}
                executors.slots = [by_host[host] for host in order]
                self._retests.in_use = order
                return executors

    def unusable(self, hosts: list[str]) -> dict[str, str]:
        """Each with why."""
        alive = reservation.alive_nodes()
        kinds: dict[str, Collection[str]] = {
            "to be tested": self._retests.untested(alive),
            "cordoned": cordon_store.reasons(self._node["cluster"]),
            "down": {host for host in hosts if host not in alive or host in self.lookout.silent},
        }
        return {host: why for why, those in kinds.items() for host in hosts if host in those}

    def keep_copies(self, executors: Executors | None, state: JobState) -> None:
        if isinstance(executors, RayExecutors):
            executors.keep_copies(state)

    def begin_attempt(self) -> None:
        self._nodes = {name: one.id for name, one in reservation.alive_nodes().items()}
        self._cordoned = cordon_store.reasons(self._node["cluster"])

    def find_cause(
        self, attempt: AttemptRecord, failure: FailureRecord, lost: Collection[str], executors: Executors
    ) -> Judgement:
        """Returns once none of the attempt's ranks can still be running."""
        if isinstance(executors, RayExecutors):
            time.sleep(executors.seconds_until_quiet())
        found = self._of_lost_hosts(failure, lost, executors) or self._of_health(attempt, executors)
        found = found or causes.of_error(failure) or self._of_test(lost, executors)
        now, faults = time.time(), {}
        for host, why in found.culprits.items():
            faults[host] = [
                Symptom("error", LOST if "was lost" in why else "job-failed", self._spec["id"], why, "").at(now)
            ]
        cordon_store.change(
            self._node["cluster"], faults, lambda old: cordons.for_faults(old, faults[old["host"]], now)
        )
        return found

    def _reserve(
        self,
        candidates: list[SlotRecord],
        absent: Mapping[str, str],
        on_wait: Callable[[str], None],
        promised: Callable[[], Collection[str]],
    ) -> RayExecutors | None:
        def on_wait_unless_changed(what: str) -> None:
            if self.lookout.is_cut_off or self.unusable([slot["host"] for slot in candidates]) != absent:
                raise _Changed
            on_wait(what)

        alive = reservation.alive_nodes()
        usable = (slot for slot in candidates if slot["host"] not in absent and slot["host"] in alive)
        slots: list[SlotRecord] = [{**slot, "address": alive[slot["host"]].address} for slot in usable]
        try:
            held = reservation.reserve(slots, self._spec["nodes"], on_wait_unless_changed, promised=promised)
        except (_Changed, reservation.NeverFits):
            return None
        return RayExecutors(self._spec["id"], held, self._spec["lost_after"])

    def _of_lost_hosts(self, failure: FailureRecord, lost: Collection[str], executors: Executors) -> Judgement | None:
        alive, silent, head = reservation.alive_nodes(), self.lookout.silent, self._node["name"]
        # A driver's work may be anywhere.
        used = [slot["host"] for slot in executors.slots] if isinstance(executors, RayExecutors) else list(self._nodes)
        gone = {host for host in used if host not in alive or alive[host].id != self._nodes.get(host)}
        gone |= silent.intersection(used) - set(self._cordoned)
        gone |= {host for host in lost if host == failure["host"] and "has not answered" in failure["summary"]}
        if self.lookout.is_cut_off or (len(silent) > 1 and len(silent) == len(self.lookout.addresses) - 1):
            return Judgement("hardware", f"The head, {head}, reaches too few hosts, so its own link may be at fault.")
        return causes.of_lost_hosts(gone - {head}, self._spec["lost_after"]) if gone - {head} else None

    def _of_health(self, attempt: AttemptRecord, executors: Executors) -> Judgement | None:
        if not isinstance(executors, RayExecutors):
            records = cordon_store.read(self._node["cluster"])
            fresh = (one for one in records.values() if one["is_automatic"] and one["host"] not in self._cordoned)
            return next((Judgement("hardware", f"{one['host']}: {one['reason']}") for one in fresh), None)
        if not any(slot["gpus"] for slot in executors.slots):
            return None
        time.sleep(max(0, min(SAMPLE_SECONDS, (attempt["ended"] or 0) + SAMPLE_SECONDS - time.time())))
        faults, age = {}, time.time() - attempt["started"]
        for host, view in executors.health().items():
            events = [*view["events"], *(view["state"]["open"] if view["state"] else ())]
            faults[host] = [one for one in events if one["severity"] == "error" and view["now"] - one["time"] <= age]
        return causes.of_health(faults)

    def _of_test(self, lost: Collection[str], executors: Executors) -> Judgement:
        if lost or not isinstance(executors, RayExecutors) or not importlib.util.find_spec("torch"):
            return Judgement("unknown", "Neither its output nor its hosts' health says why.")
        self._say("looking for the cause, with the collective test")
        with self._retests.testing:
            return causes.of_test(inspect(self._node, self._spec["id"], executors, lambda text: None))


def _in_words(absent: Mapping[str, str], short: int) -> str:
    groups: dict[str, list[str]] = {}
    for host, why in sorted(absent.items()):
        groups.setdefault(why, []).append(host)
    listed = ", ".join(f"{fold(hosts)} ({why})" for why, hosts in groups.items())
    return listed if short == len(absent) else f"{short} of {listed}"
