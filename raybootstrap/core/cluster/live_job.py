"""What the head service knows of one job that has not ended, or has only just."""

from __future__ import annotations

from typing import Iterator, Sequence

from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.messages import EndProcesses, HostAfterAttempt
from raybootstrap.core.cluster.outbox import Send
from raybootstrap.core.cluster.replication import Replicas
from raybootstrap.core.jobs.records import JobRecord, JobState
from raybootstrap.core.jobs.states import State

RETRY_SECONDS = 0.5


class LiveJob:
    def __init__(self, record: JobRecord, head: str, awaited: State | None, now: float) -> None:
        self.record, self.spec, self.accepted_at = record, record.spec, now
        self.replicas = Replicas(head)
        # The state of the job that it runs after.
        self.awaited = awaited
        self.has_controller = False
        # For a job without `--recover`: whether its attempts start only while this head can't have been replaced.
        # One that was submitted to a head without a quorum is meant for the hosts that are left.
        self.awaits_a_quorum = False
        # What a service that restarts would find on the head's disk, if anything.
        self.on_own_disk: JobState | None = None
        # What a restarted service read from its disk, which may have been full, until a quorum has said what it holds.
        self.unconfirmed: JobState | None = None
        # The state that must be stored before its next controller starts.
        self.starting: JobState | None = None
        # How many of its controllers have ended early in a row, and when the next may start.
        self.crashes, self.not_before = 0, now
        self.cleanup: Cleanup | None = None
        # When its ending became final, and could be told.
        self.over_at: float | None = None

    @property
    def state(self) -> JobState:
        return self.record.state

    @property
    def only_waits(self) -> bool:
        """Whether nothing is held up until its record is stored."""
        return not (self.has_controller or self.starting or self.state.has_ended or self.record.stop)


class Cleanup:
    """One round of ending a job's processes. It is over when each host has answered, or has outlasted its lease."""

    def __init__(self, request: EndProcesses, hosts: Sequence[str], silence_limit: float) -> None:
        self.request, self._silence_limit = request, silence_limit
        self.answers: dict[str, HostAfterAttempt] = {}
        self.lost: list[str] = []
        # Maps each host that has yet to answer to when it may be asked.
        self._waiting = dict.fromkeys(hosts, float("-inf"))

    @property
    def is_over(self) -> bool:
        return not self._waiting

    def due(self, liveness: Liveness, now: float) -> Iterator[Send]:
        for host, not_before in list(self._waiting.items()):
            if liveness.is_lost(host, now, self._silence_limit):
                self.lost.append(host)
                del self._waiting[host]
            elif now >= not_before and liveness.answers(host, now):
                self._waiting[host] = float("inf")
                yield Send(host, self.request)

    def note_answer(self, host: str, answer: HostAfterAttempt) -> None:
        if self._waiting.pop(host, None) is not None:
            self.answers[host] = answer

    def note_failed(self, host: str, now: float) -> None:
        if host in self._waiting:
            self._waiting[host] = now + RETRY_SECONDS
