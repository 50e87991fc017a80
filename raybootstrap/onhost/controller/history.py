"""What a job's earlier attempts have done, and those of the jobs that it goes on from after `resubmit --in-place`."""

from __future__ import annotations

import time
from typing import Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import known_errors
from raybootstrap.core.jobs.records import AttemptRecord, JobRecord, JobSpec, JobState
from raybootstrap.onhost.checkpoints.witnesses import PastAttempt
from raybootstrap.onhost.store import job_index, record_store
from raybootstrap.onhost.system.refusal import Refusal


def former_jobs(cluster: str, spec: JobSpec) -> list[JobRecord]:
    """Lists the jobs that have had its snapshots, the oldest first. `continues` names only the first of them."""
    if not (first := spec.continues):
        return []
    former = []
    for job in {first, *job_index.later_than(cluster, first)} - {spec.id}:
        with ignoring(Refusal, because="a record that can't be read names no hosts to ask"):
            record = record_store.read(cluster, job)
            is_of_the_chain = record and first in (job, record.spec.continues) and record.spec.has_snapshots
            if record and is_of_the_chain and record.spec.order < spec.order:
                former.append(record)
    return sorted(former, key=lambda record: record.spec.order)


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
