"""What only the head's watcher does: it hears the others, cordons hosts, and keeps Ray's fence in step."""

from __future__ import annotations

import threading
import time

from raybootstrap.core.health import cordons
from raybootstrap.core.health.triage import Triage
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import cordon_store, fence
from raybootstrap.onhost.health.head_link import Answer, Report
from raybootstrap.onhost.node import node_state


class HeadWatcher:
    def __init__(self, node: NodeRecord) -> None:
        self._node, self._cluster = node, node["cluster"]
        self._triage, self._lock = Triage(), threading.Lock()
        self._cordons = cordon_store.read(self._cluster)
        self._has_heard_of_faults = False

    def hear(self, report: Report) -> Answer:
        with self._lock:
            self._triage.hear(report["host"], report["lasting"], report["passing"], time.monotonic())
            self._has_heard_of_faults |= bool(report["lasting"] or report["passing"])
            if cordons.newest([*report["cordons"], *self._cordons.values()]) != self._cordons:
                cordon_store.merge(self._cluster, report["cordons"])
                self._cordons = cordon_store.read(self._cluster)
            return Answer(cordons=list(self._cordons.values()))

    def decide(self) -> None:
        with self._lock:
            if self._has_heard_of_faults:
                self._cordon_the_faulty()
            self._cordons = cordon_store.read(self._cluster)

    def mend_the_fence(self) -> None:
        if self._cordons and node_state.start_status(self._node) == 0:
            fence.apply(self._node)

    def _cordon_the_faulty(self) -> None:
        barred, members = cordon_store.reasons(self._cluster), node_state.members_of_cluster(self._node)
        in_service = [member["name"] for member in members if member["gpus"] and member["name"] not in barred]
        due = self._triage.due(in_service, time.monotonic())
        cordon_store.change(self._cluster, due, lambda old: cordons.for_faults(old, due[old["host"]], time.time()))
