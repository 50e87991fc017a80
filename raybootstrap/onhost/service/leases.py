"""Ends this host's share of a job when the head has been silent for so long that it may start the job elsewhere."""

from __future__ import annotations

import mmap
import threading
import time
from typing import Any

from raybootstrap.core.cluster.lease import SHORTEST_SECONDS, Lease, LeaseClock
from raybootstrap.core.cluster.messages import HostAfterAttempt
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.system import leased_processes
from raybootstrap.onhost.system.refusal import Refusal

CHECK_SECONDS = 0.25
# By then every lease of the usual length has run out, and looking costs more than it gains.
LONG_SILENCE_SECONDS, SLOW_CHECK_SECONDS = 120, 1


class Leases:
    def __init__(self, node_dir: str, descriptor: int) -> None:
        """`descriptor` is of memory that the daemon holds. No disk can stall it, and it outlives this process."""
        times: Any = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self.clock, self._node_dir = LeaseClock(times), node_dir
        self._lock = threading.Lock()
        # By job: when its lease last ran out here, and after how long a silence.
        self._expired: dict[str, tuple[float, float]] = {}
        # Without a live job, heartbeats are too far apart to be judged by the shortest lease.
        self.is_busy = True

    def enforce_for_ever(self) -> None:
        while True:
            silence = self.clock.silence(time.monotonic())
            if (left := silence.harmless_for(self.is_busy)) > 0:
                time.sleep(min(left, SHORTEST_SECONDS - 1))
                continue
            self._enforce()
            time.sleep(CHECK_SECONDS if max(silence) < LONG_SILENCE_SECONDS else SLOW_CHECK_SECONDS)

    def renew(self, sent: float, quorum_age: float | None) -> None:
        # This process may have been paused, and the head may have given the host up meanwhile.
        if self.clock.silence(time.monotonic()).harmless_for(self.is_busy) < 0:
            self._enforce()
        self.clock.renew(sent, quorum_age)

    def end_processes(self, job: str, is_ray_dead: bool) -> HostAfterAttempt:
        # One that is stuck in the kernel has its SIGKILL, and runs no more of the job.
        with ignoring(Refusal, because="the next attempt finds its GPUs busy, and says so"):
            leased_processes.end(self._node_dir, lambda lease: lease.job == job)
        if job not in self._expired:
            return HostAfterAttempt(is_ray_dead)
        expired_at, silent_for = self._expired[job]
        return HostAfterAttempt(is_ray_dead, time.monotonic() - expired_at, silent_for)

    def _enforce(self) -> None:
        # A second caller has nothing to add, and a heartbeat must not wait for a slow kill.
        if not self._lock.acquire(blocking=False):
            return
        silence = self.clock.silence(time.monotonic())

        def has_run_out(lease: Lease) -> bool:
            if silence.ends(lease):
                self._expired[lease.job] = time.monotonic(), max(silence) if lease.needs_quorum else silence.of_head
            return silence.ends(lease)

        try:
            with ignoring(Refusal, because="they are killed again at the next check"):
                leased_processes.end(self._node_dir, has_run_out)
        finally:
            self._lock.release()
