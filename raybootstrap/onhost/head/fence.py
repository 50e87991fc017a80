"""Keeps Ray from placing drivers' work on cordoned hosts. A test may borrow such a host."""

from __future__ import annotations

import threading
from typing import Collection

from raybootstrap.core.findings import Failure
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.node.helper_hosts import HelperHosts, why_own_helper_failed
from raybootstrap.onhost.ray_adapter import fence as ray_fence
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.refusal import Refusal


class Fence:
    def __init__(self, node: NodeRecord, may_be_set: bool) -> None:
        """`may_be_set` says that an earlier service may have had Ray hold some hosts."""
        self._node, self._lock = node, threading.Lock()
        # The hosts that Ray holds. None where that is not known.
        self._held: set[str] | None = None if may_be_set else set()
        # By the pid of the borrower. A loan ends with that process.
        self._loans: dict[int, tuple[ProcessIdentity, list[str]]] = {}

    def lend(self, borrower: ProcessIdentity, hosts: list[str]) -> None:
        """An empty list gives them back."""
        self._loans[borrower["pid"]] = borrower, hosts

    def apply(self, cordoned: Collection[str], silent: Collection[str]) -> None:
        """Has Ray hold the cordoned hosts. It asks nothing of Ray unless they have changed."""
        with self._lock:
            wanted = set(cordoned) - self._borrowed()
            # Ray would place no other group while it waits for a silent host. That is fenced when it answers.
            wanted -= set(silent) - (self._held or set())
            if wanted == self._held or node_state.start_status(self._node) != 0:
                return
            self._held = None
            with HelperHosts.on_this_host(self._node, None) as head:
                try:
                    head.call(self._node["name"], ray_fence.hold, hosts=sorted(wanted))
                except Failure as failure:
                    said = why_own_helper_failed(self._node, failure)
                    remedy = "The head goes on trying. See `status`."
                    raise Refusal(f"Ray was not told of the cordons: {said}", remedy) from None
            self._held = wanted

    def _borrowed(self) -> set[str]:
        for pid, (borrower, hosts) in list(self._loans.items()):
            if not hosts or not processes.recognise(borrower):
                del self._loans[pid]
        return {host for _, hosts in list(self._loans.values()) for host in hosts}
