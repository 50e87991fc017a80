"""What a job's earlier attempts have done, and those of the jobs that it goes on from after `resubmit --in-place`."""

from __future__ import annotations

import itertools
import time
from typing import Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import known_errors
from raybootstrap.core.jobs.records import AttemptRecord, JobRecord, JobSpec, JobState
from raybootstrap.onhost.checkpoints.taking_over import Predecessor
from raybootstrap.onhost.checkpoints.witnesses import PastAttempt
from raybootstrap.onhost.store import job_index, record_store
from raybootstrap.onhost.system.refusal import Refusal


def former_jobs(cluster: str, spec: JobSpec) -> list[JobRecord]:
    """Lists the jobs that it goes on from, the oldest first. `continues` names only the first of them."""
    if not (first := spec.continues):
        return []
    former = []
    for job in {first, *job_index.later_than(cluster, first)} - {spec.id}:
        with ignoring(Refusal, because="a record that can't be read names no hosts to ask"):
            record = record_store.read(cluster, job)
            if record and first in (job, record.spec.continues) and record.spec.order < spec.order:
                former.append(record)
    return sorted(former, key=lambda record: record.spec.order)


def without_superseded(former: Sequence[JobRecord]) -> list[JobRecord]:
    """Keeps those whose snapshots still count."""
    start = max((place for place, record in enumerate(former, 1) if record.state.outdates_snapshots), default=0)
    return [record for record in former[start:] if record.spec.has_snapshots]


def predecessor(spec: JobSpec, former: Sequence[JobRecord]) -> Predecessor | None:
    """Finds the latest whose files no snapshot has: one that succeeded, or that took none."""
    ran = [record for record in former if record.state.attempts]
    found = list(itertools.takewhile(lambda record: not record.spec.is_restored, ran))
    found += (record for record in ran if record.state.outdates_snapshots)
    if not (record := max(found, key=lambda record: record.spec.order, default=None)):
        return None
    last = record.state.attempts[-1]
    ranks = sum(slot["processes"] for slot in record.spec.slots if slot["host"] in last.hosts)
    began = None if spec.borrows_its_folder else ran[0].spec.submitted
    has_succeeded = record.state.state == "succeeded"
    return Predecessor(order_of(record.spec, last), last.hosts, ranks, began, has_succeeded, list(record.spec.folders))


def order_of(spec: JobSpec, attempt: AttemptRecord) -> tuple[int, ...]:
    return spec.submitted_in_epoch, round(spec.submitted * 1000), attempt.number


def past_attempts(spec: JobSpec, attempts: Sequence[AttemptRecord]) -> list[PastAttempt]:
    now = time.time()
    return [
        PastAttempt(
            order_of(spec, attempt),
            attempt.hosts,
            now - (attempt.ended or now),
            attempt.saved,
            had_no_room=bool(attempt.failure and known_errors.says_no_room(attempt.failure.last_lines)),
        )
        for attempt in attempts
    ]


def hosts_of(state: JobState) -> list[str]:
    holders = state.checkpoint.hosts if state.checkpoint else []
    return [*holders, *(host for attempt in state.attempts for host in attempt.hosts)]
