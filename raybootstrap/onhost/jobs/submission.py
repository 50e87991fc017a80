"""Accepts a job on the head, and starts it or puts it in line."""

from __future__ import annotations

import time
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobSpec, JobView
from raybootstrap.onhost.jobs import admission, job_files, job_index, job_store
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.jobs.line import Line
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system.files import write_record


class Submitted(TypedDict):
    job: JobView
    # None where they are no longer kept.
    env: dict[str, str] | None
    has_files: bool
    has_packages: bool


@operation(120)
def submit(session: Session, *, spec: JobSpec) -> JobView:
    node, job = node_state.require(session), spec["id"]
    folder = job_files.job_dir(session.cluster, job)
    log = JobLog(folder, job_files.private_dir(node, job))
    with admission.one_at_a_time(node):
        spec["submitted"], spec["instance"] = time.time(), node["instance"]
        write_record(folder / "job.json", spec)
        try:
            job_index.add(session.cluster, spec)
            if waits_for := Line(node).why_not_now(spec):
                log.enter("waiting", f"waiting for {waits_for}")
                log.note(f"waiting for {waits_for}")
                admission.join_the_line(node, job)
        except (Refusal, OSError) as problem:
            log.end("failed", str(problem))
            raise
    if not waits_for:
        admission.start_or_fail(node, spec)
    return job_store.find(session, job=job) or job_store.describe(session, job)


@operation()
def as_submitted(session: Session, *, job: str) -> Submitted:
    node, env = node_state.require(session), None
    with ignoring(Refusal, because="its variables went with `down`, and the caller says so"):
        env = job_files.staged(node, job)["env"]
    view, has_files = job_store.describe(session, job), job_files.submitted_dir(session.cluster, job).exists()
    has_packages = bool(view["packages"] and job_files.packages_dir(view["packages"]).exists())
    return Submitted(job=view, env=env, has_files=has_files, has_packages=has_packages)
