"""When a host must end a job's processes by itself, so that they are gone before the head starts others.

A host counts from when it sent a heartbeat that the head answered. The head counts from when that arrived, and waits
longer. So however late a message is, the processes are gone first.
"""

from __future__ import annotations

from typing import MutableSequence, NamedTuple

from raybootstrap.core.cluster.liveness import IDLE_INTERVAL, OVERDUE_SECONDS
from raybootstrap.core.jobs.records import JobOptions

# A lease ends this long before the head gives the host up, which leaves time for the kill.
MARGIN_SECONDS = 1.5
# The head learns of its quorum from other hosts' heartbeats, which may be a second old already.
QUORUM_MARGIN_SECONDS = 0.5
SHORTEST_SECONDS = 5 - MARGIN_SECONDS


class Lease(NamedTuple):
    """The terms on which a job's processes run. Each process has them in a variable."""

    job: str
    silence_limit: float
    # Whether another head may resume the job. An answer then counts only if the head has a quorum.
    needs_quorum: bool

    @classmethod
    def of(cls, job: str, options: JobOptions) -> Lease | None:
        """None for a job that never restarts, and so can't overlap with itself."""
        return cls(job, options.silence_limit, options.recover) if options.may_restart else None

    @classmethod
    def parse(cls, text: str) -> Lease:
        job, seconds, needs_quorum = text.split()
        return cls(job, float(seconds), needs_quorum == "quorum")

    def __str__(self) -> str:
        return f"{self.job} {self.silence_limit!r} {'quorum' if self.needs_quorum else 'head'}"


class Silence(NamedTuple):
    """For how long a host has had no answer from the head, and none from a head that had a quorum."""

    of_head: float
    of_quorum: float

    def harmless_for(self, is_busy: bool) -> float:
        """Returns how much longer it can last before the host must look for leases that have run out.

        A host that knows of no job sends fewer heartbeats. It may still have ranks, if only Ray's messages reached it.
        """
        if is_busy:
            return SHORTEST_SECONDS - max(self)
        return min(IDLE_INTERVAL + OVERDUE_SECONDS - MARGIN_SECONDS - self.of_head, 3 * IDLE_INTERVAL - self.of_quorum)

    def ends(self, lease: Lease) -> bool:
        lacks_quorum = lease.needs_quorum and self.of_quorum > lease.silence_limit - QUORUM_MARGIN_SECONDS
        return lacks_quorum or self.of_head > lease.silence_limit - MARGIN_SECONDS


class LeaseClock:
    def __init__(self, renewed: MutableSequence[float]) -> None:
        """`renewed` has the two times that `Silence` counts from. It outlives a restart of the host's service."""
        self._renewed = renewed

    def silence(self, now: float) -> Silence:
        return Silence(now - self._renewed[0], now - self._renewed[1])

    def renew(self, sent: float, quorum_age: float | None) -> None:
        """Takes the answer to a heartbeat. The caller first enforces the silence that this ends."""
        self._renewed[0] = max(self._renewed[0], sent)
        if quorum_age is not None:
            self._renewed[1] = max(self._renewed[1], sent - quorum_age)
