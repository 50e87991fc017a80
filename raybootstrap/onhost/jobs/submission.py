"""Hands a job to the head's service."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any, TypedDict

from raybootstrap.core import codec
from raybootstrap.core.cluster.messages import Accept, Stop
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobRecord, JobSpec, JobState, StopRequest
from raybootstrap.onhost.jobs import job_status, job_store
from raybootstrap.onhost.jobs.job_store import JobView
from raybootstrap.onhost.rpc.service_calls import PATIENCE_SECONDS, ServiceClient
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state, record_store
from raybootstrap.onhost.system.refusal import Refusal


class Submitted(TypedDict):
    job: JobView
    # The job's variables, or None if `down` has deleted them.
    env: dict[str, str] | None
    has_files: bool
    has_packages: bool


@operation(3 * PATIENCE_SECONDS)
def submit(session: Session, *, spec: dict[str, Any]) -> JobView:
    """Hands a staged job to the head service, and makes sure that its record is on disk."""
    node = node_state.require(session)
    stamp = {"submitted": time.time(), "submitted_in_epoch": node["epoch"], "instance": node["instance"]}
    stamped = codec.decode(JobSpec, {**spec, **stamp})
    record = JobRecord(stamped, JobState("pending", epoch=node["epoch"]))
    accepted = ServiceClient.call_head_patiently(node, Accept(record))
    try:
        # As a rule the service has done so already. If it could not, the submitter hears why.
        if not job_files.is_accepted(session.cluster, stamped.id):
            record_store.write(session.cluster, JobRecord(accepted.spec, replace(accepted.state, warnings=[])))
    except OSError as problem:
        ServiceClient.call_head(node, Stop(stamped.id, StopRequest(0, f"it could not be stored: {problem}")))
        raise
    view = job_store.find(session, job=stamped.id) or job_store.as_view(accepted)
    view["warnings"] = accepted.state.warnings
    return view


@operation()
def as_submitted(session: Session, *, job: str) -> Submitted:
    """Returns what `resubmit` needs of a job: its record, its variables, and which inputs this host still has."""
    node, env = node_state.require(session), None
    with ignoring(Refusal, because="its variables went with `down`, and the caller says so"):
        env = job_files.staged(node, job).env
    record, has_files = job_status.current(session, job), job_files.submitted_dir(session.cluster, job).exists()
    has_packages = bool(record.spec.packages and job_files.packages_dir(record.spec.packages).exists())
    return Submitted(job=job_store.as_view(record), env=env, has_files=has_files, has_packages=has_packages)
