"""Answers what commands and controllers ask the head about a job. Most answers wait for the state to change."""

from __future__ import annotations

import enum
from dataclasses import replace

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.job_steps import JobSteps
from raybootstrap.core.cluster.job_table import JobTable
from raybootstrap.core.cluster.live_job import Cleanup, LiveJob
from raybootstrap.core.cluster.members import Members
from raybootstrap.core.cluster.messages import AttemptEnd, ClusterView, EndProcesses
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import Action, WriteNote
from raybootstrap.core.jobs import queue
from raybootstrap.core.jobs.records import JobRecord

TOO_FEW_COPIES = "too few hosts could store its record so far. If the head is lost before they do, so is the job"
# A submission waits this long for other hosts to store the job, and longer while it would be lost with the head.
ACCEPT_SECONDS, ACCEPT_ALONE_SECONDS = 2, 8


class Pending(enum.Enum):
    """The answer to a request that is to be asked again once the state has changed."""

    NOT_YET = enum.auto()


NOT_YET = Pending.NOT_YET


class JobRequests:
    def __init__(self, members: Members, table: JobTable, steps: JobSteps, outbox: list[Action]) -> None:
        self._members, self._table, self._steps, self._outbox = members, table, steps, outbox

    def describe(self, request: messages.Describe) -> list[JobRecord]:
        wanted = [self._table.jobs.get(request.job)] if request.job else self._table.unfinished()
        return [_as_told(job) for job in wanted if job]

    def accept(self, request: messages.Accept, now: Now) -> JobRecord | Pending:
        job = self._table.jobs.get(request.record.spec.id) or self._table.adopt(request.record, request.awaited, now)
        hosts = [self._members.head, *self._members.replica_hosts(job, now)]
        is_stored = all(job.replicas.has_tried(host, request.record.state) for host in hosts)
        waited = now.monotonic - job.accepted_at
        if not is_stored and waited <= ACCEPT_SECONDS:
            return NOT_YET
        if not job.replicas.outlasts_the_head(self._members.liveness.voters):
            awaited = (host for host in self._members.gpus if host not in self._members.silent)
            has_tried_all = all(job.replicas.has_tried(host, request.record.state) for host in awaited)
            if waited <= ACCEPT_ALONE_SECONDS and not has_tried_all:
                return NOT_YET
            self._outbox.append(WriteNote(job.spec.id, TOO_FEW_COPIES))
            # For the submitter, since the log may be lost with the head too.
            told = _as_told(job)
            return replace(told, state=replace(told.state, warnings=[TOO_FEW_COPIES]))
        return _as_told(job)

    def watch(self, request: messages.Watch, now: Now) -> ClusterView | Pending:
        if not (job := self._table.take_report(request.job, request.state)):
            return ClusterView(is_current=False)
        limit = job.spec.silence_limit
        view = ClusterView(
            stop=job.record.stop,
            members=list(self._members.gpus),
            silent=self._members.silent,
            lost=[host for host in self._members.silent if self._members.liveness.is_lost(host, now.monotonic, limit)],
            without_gpus=self._members.without_gpus,
            has_quorum=self._members.has_quorum,
            cordons=self._members.cordons.records,
            promised=sorted(queue.promised(request.job, self._steps.tickets, self._members.usable)),
        )
        return NOT_YET if view == request.known else view

    def commit(self, request: messages.Commit, now: Now) -> bool | Pending:
        if not (job := self._table.take_report(request.job, request.state)):
            return False
        if request.state.has_ended:
            return job.over_at is not None or NOT_YET
        # Another head shows it as lost, and its owner may have submitted it again.
        if job.awaits_a_quorum and not self._members.has_quorum:
            return NOT_YET
        if (job.awaits_a_quorum or job.spec.recover) and not self._members.liveness.has_heard_a_quorum(now.monotonic):
            return NOT_YET
        return self._table.is_safe(job, request.state) or NOT_YET

    def end_attempt(self, request: messages.EndAttempt, now: Now) -> AttemptEnd | Pending:
        if not (job := self._table.take_report(request.job, request.state)):
            return NOT_YET
        order = EndProcesses(request.job, (request.state.term, request.state.saves))
        if not job.cleanup or job.cleanup.request != order:
            job.cleanup = Cleanup(order, request.hosts, job.spec.silence_limit)
        if not job.cleanup.is_over:
            return NOT_YET
        pause = self._members.liveness.recent_pause(now.monotonic)
        return AttemptEnd(job.cleanup.answers, job.cleanup.lost, self._members.has_quorum, pause)


def _as_told(job: LiveJob) -> JobRecord:
    """Returns the record for callers, in which an ending is tentative until it has been announced."""
    is_untold = job.state.has_ended and job.over_at is None
    return replace(job.record, state=replace(job.state, is_tentative=True)) if is_untold else job.record
