"""The head service's decisions. It passes each event to the part that owns its state, and collects what they decide.

Nothing here waits, reads a clock or touches a disk. Events change the state, and `advance` returns what is then to be
done. `onhost.head.head_service` does that on real hosts, and `tests/simulation` under faults.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Mapping, Sequence

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.cordon_table import CordonTable
from raybootstrap.core.cluster.job_requests import JobRequests
from raybootstrap.core.cluster.job_steps import JobSteps
from raybootstrap.core.cluster.job_table import JobTable
from raybootstrap.core.cluster.live_job import LiveJob
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.members import Members
from raybootstrap.core.cluster.messages import EndProcesses, Request, StoreCordons, StoreJob
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import Action, RunNotify, Send
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.jobs.records import JobRecord
from raybootstrap.core.jobs.states import State

# A job that has ended stays in memory this long, for callers that were waiting on it.
REMEMBERED_SECONDS = 60


class Head:
    def __init__(self, liveness: Liveness, epoch: int, gpus: Mapping[str, int], cordons: Iterable[Cordon]) -> None:
        """`gpus` has each member of the cluster, with its number of GPUs."""
        self.name, self.liveness, self.cordons = liveness.head, liveness, CordonTable(cordons)
        self.members = Members(liveness, gpus, self.cordons)
        # All parts add to this one list, so that actions keep the order in which they were decided.
        self._outbox: list[Action] = []
        self._table = JobTable(self.members, epoch, self._outbox)
        self._steps = JobSteps(self.members, self._table, self._outbox)
        self._requests = JobRequests(self.members, self._table, self._steps, self._outbox)

    @property
    def jobs(self) -> dict[str, LiveJob]:
        return self._table.jobs

    def set_members(self, gpus: Mapping[str, int], voters: Sequence[str]) -> None:
        self.members.gpus, self.liveness.voters = dict(gpus), list(voters)

    def restore(self, record: JobRecord, awaited: State | None, has_controller: bool, now: Now) -> None:
        self._table.restore(record, awaited, has_controller, now)

    def answer(self, request: Request[Any], now: Now) -> Any:
        """Returns the request's reply, or NOT_YET."""
        self.liveness.stay_awake(now.monotonic)
        if isinstance(request, messages.Heartbeat):
            self.liveness.hear(request, now.monotonic)
            self.cordons.hear(request, now.monotonic)
            return self.liveness.quorum_age(now.monotonic)
        if isinstance(request, messages.Watch):
            return self._requests.watch(request, now)
        if isinstance(request, messages.Commit):
            return self._requests.commit(request, now)
        if isinstance(request, messages.EndAttempt):
            return self._requests.end_attempt(request, now)
        if isinstance(request, messages.Accept):
            return self._requests.accept(request, now)
        if isinstance(request, messages.Describe):
            return self._requests.describe(request)
        if isinstance(request, messages.MergeCordons):
            # A test fails in a container that has lost its GPUs, and that says nothing of the host.
            spared = self.members.without_gpus
            self._merge_cordons(one for one in request.cordons if not (one["is_automatic"] and one["host"] in spared))
        elif isinstance(request, messages.Stop):
            if job := self.jobs.get(request.job):
                job.record = replace(job.record, stop=request.stop).merged(job.record)
        elif isinstance(request, messages.Notify):
            if job := self.jobs.get(request.job):
                self._table.notify(job, request.event, request.text)
        else:
            raise TypeError(f"the head does not answer {type(request).__name__}")
        return None

    def note_reply(self, sent: Send, reply: Any) -> None:
        host, request = sent
        if isinstance(request, StoreCordons):
            self.cordons.note_stored(host, request)
        elif isinstance(request, StoreJob) and (job := self.jobs.get(request.job)):
            job.replicas.note_stored(host, request)
            if host == self.name:
                job.on_own_disk = request.state
            self._table.take_from_replica(job, reply)
            if job.unconfirmed and self._table.is_safe(job, job.unconfirmed):
                job.unconfirmed = None
        elif isinstance(request, EndProcesses) and (cleanup := self._table.cleanup_of(request)):
            cleanup.note_answer(host, reply)

    def note_failure(self, sent: Send, now: Now) -> None:
        host, request = sent
        if isinstance(request, StoreCordons):
            self.cordons.note_failed(host, now.monotonic)
        elif isinstance(request, StoreJob) and (job := self.jobs.get(request.job)):
            job.replicas.note_failed(host, now.monotonic)
        elif isinstance(request, EndProcesses) and (cleanup := self._table.cleanup_of(request)):
            cleanup.note_failed(host, now.monotonic)

    def note_controller_ended(self, name: str, why: str, now: Now) -> None:
        if (job := self.jobs.get(name)) and job.has_controller:
            job.has_controller = False
            self._table.note_crash(job, why, now)

    def advance(self, now: Now) -> list[Action]:
        """Decides what follows from the state and the time. To be called after each event, and at least each second."""
        self.liveness.stay_awake(now.monotonic)
        gpu_hosts = [host for host, count in self.members.gpus.items() if count]
        if faulty := self.cordons.due_for_faults(gpu_hosts, now.monotonic, now.wall):
            self._merge_cordons(faulty)
        self.members.take_stock(now)
        self._steps.advance(now)
        self._replicate(now)
        actions = self._outbox.copy()
        self._outbox.clear()
        return actions

    def _merge_cordons(self, records: Iterable[Cordon]) -> None:
        for host in self.cordons.merge(records):
            text = f"{host} is cordoned: {self.cordons.reasons[host]}"
            told = [job.spec for job in self.jobs.values() if job.has_controller and job.spec.notify]
            self._outbox += [RunNotify(spec, "cordoned", text, [host]) for spec in (None, *told)]

    def _replicate(self, now: Now) -> None:
        hosts_by_kind: dict[bool, list[str]] = {}
        under_way: dict[str, int] = {}
        for host in (host for job in self.jobs.values() for host in job.replicas.under_way):
            under_way[host] = under_way.get(host, 0) + 1
        # Of the jobs that only wait, the newest goes first, since `submit` may be waiting for it.
        newest_first = list(self.jobs.values())[::-1]
        for job in sorted(newest_first, key=lambda job: job.only_waits):
            if job.spec.recover not in hosts_by_kind:
                hosts_by_kind[job.spec.recover] = self.members.replica_hosts(job, now)
            self._outbox += job.replicas.due(job.record, hosts_by_kind[job.spec.recover], now.monotonic, under_way)
            if job.cleanup:
                self._outbox += job.cleanup.due(self.liveness, now.monotonic)
            is_old = job.over_at is not None and now.monotonic - job.over_at > REMEMBERED_SECONDS
            # While the head's disk is full, this is the only place where `jobs` can see the ending.
            if is_old and job.replicas.is_current(self.name, job.record):
                del self.jobs[job.spec.id]
        if self.cordons.records:
            answering = (host for host in self.members.gpus if self.liveness.answers(host, now.monotonic))
            self._outbox += self.cordons.due(answering, now.monotonic)
