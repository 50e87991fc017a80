"""Tells the head that this host is alive, and renews its leases with each answer. It touches no shared disk."""

from __future__ import annotations

import threading
import time
from typing import Callable

from raybootstrap.core.cluster.liveness import BUSY_INTERVAL, IDLE_INTERVAL
from raybootstrap.core.cluster.messages import Heartbeat
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health.watcher import Watcher
from raybootstrap.onhost.node.ray_watch import RayWatch
from raybootstrap.onhost.service.leases import Leases
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

# TCP backs off on a link that flaps, and would miss its short spells of life. So a late heartbeat is not waited for:
# the next goes out on a new connection, and whichever is answered counts.
RETRY_SECONDS = 0.5


class Heartbeats:
    def __init__(
        self,
        node: NodeRecord,
        send: Callable[[Heartbeat], float | None],
        watcher: Watcher,
        leases: Leases,
        ray: RayWatch,
    ) -> None:
        self._node, self._send, self._watcher, self._leases, self._ray = node, send, watcher, leases, ray
        self._hurry = threading.Event()
        # When the head last answered after a long silence.
        self.reconnected_at = float("-inf")
        self._answered_at, self._is_known_to_head = time.monotonic(), False

    def set_busy(self, is_busy: bool) -> None:
        """Heartbeats are frequent only while the host knows of a live job."""
        if is_busy != self._leases.is_busy:
            self._leases.is_busy = is_busy
            self._hurry.set()

    def send_for_ever(self) -> None:
        while True:
            self._hurry.clear()
            start, interval = time.monotonic(), BUSY_INTERVAL if self._leases.is_busy else IDLE_INTERVAL
            is_answered = Task(lambda: self._beat(interval)).wait(RETRY_SECONDS)  # noqa: B023
            # Until the head has heard of this host, it gives it no copy of a job.
            is_urgent = self._leases.is_busy or not self._is_known_to_head
            pause = RETRY_SECONDS if is_urgent and not is_answered else interval
            self._hurry.wait(start + pause - time.monotonic())

    def _beat(self, interval: float) -> bool:
        lasting, passing = self._watcher.faults()
        heartbeat = Heartbeat(
            self._node["name"],
            self._node["address"],
            interval,
            self._ray.is_dead(),
            lasting,
            passing,
            self._watcher.lacks_its_gpus,
        )
        sent = time.monotonic()
        try:
            quorum_age = self._send(heartbeat)
        except Refusal:
            return False
        self._leases.renew(sent, quorum_age)
        self._watcher.note_reported(passing)
        if time.monotonic() - self._answered_at > 2 * IDLE_INTERVAL:
            self.reconnected_at = time.monotonic()
        self._answered_at, self._is_known_to_head = time.monotonic(), True
        return True
