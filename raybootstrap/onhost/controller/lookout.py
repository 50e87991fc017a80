"""Keeps an eye on the cluster's other hosts for a job that recovers. Ray takes a minute to miss one."""

from __future__ import annotations

import time

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.quorum import is_majority
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import health_files
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.timeouts import Task

PAUSE_SECONDS = 1


class Lookout:
    def __init__(self, node: NodeRecord, lost_after: float) -> None:
        self._node, self._lost_after = node, lost_after
        self.addresses = {member["name"]: member["address"] for member in node_state.members_of_cluster(node)}
        # Those that did not answer the latest dial.
        self.silent: set[str] = set()
        self._had_quorum = time.monotonic()
        # Once set, only hosts that still have this cluster's token can end it. They may have another head by now.
        self._cut_off_since: float | None = None
        Task(self._watch)

    @property
    def is_cut_off(self) -> bool:
        return self._cut_off_since is not None

    def _watch(self) -> None:
        while True:
            with ignoring(Refusal, OSError, because="it looks again in a moment"):
                self._look()
            time.sleep(PAUSE_SECONDS)

    def _look(self) -> None:
        node, start = self._node, time.monotonic()
        self.addresses = {member["name"]: member["address"] for member in node_state.members_of_cluster(node)}
        others = {name: address for name, address in self.addresses.items() if name != node["name"]}
        answers = dial.answering(others, node["ports"]["node_manager"]) if others else {}
        self.silent = {name for name, answered in answers.items() if not answered}
        if not is_majority(len(self.silent), len(self.addresses)):
            self._had_quorum = start
        elif time.monotonic() - self._had_quorum > self._lost_after:
            self._cut_off_since = time.monotonic()
        if self._cut_off_since and not health_files.has_lost_most(node, self._cut_off_since):
            self._cut_off_since = None
