"""Accepts a job on the head, and starts its controller."""

from __future__ import annotations

import os
import shlex
import signal
import time
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.launchers import ray_job_config
from raybootstrap.core.jobs.records import JobSpec, JobView
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import job_files, job_store, log_segments
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import write_record


class Submitted(TypedDict):
    job: JobView
    # None where they are no longer kept.
    env: dict[str, str] | None
    has_files: bool
    has_packages: bool


@operation()
def submit(session: Session, *, spec: JobSpec) -> JobView:
    node, job = node_state.require(session), spec["id"]
    folder = job_files.job_dir(session.cluster, job)
    # First, so that no error can follow the start, and make a job that runs look refused.
    ended = (one["id"] for one in job_store.list_jobs(session) if one["exit_status"] is not None)
    log_segments.prune([job_files.job_dir(session.cluster, one) for one in ended])
    spec["submitted"], spec["instance"] = time.time(), node["instance"]
    write_record(folder / "job.json", spec)
    try:
        start(node, spec)
    except (Refusal, OSError) as problem:
        JobLog(folder, job_files.private_dir(node, job)).end("failed", str(problem))
        raise
    return job_store.describe(session, job)


@operation()
def as_submitted(session: Session, *, job: str) -> Submitted:
    node, env = node_state.require(session), None
    with ignoring(Refusal, because="its variables went with `down`, and the caller says so"):
        env = job_files.staged(node, job)["env"]
    view, has_files = job_store.describe(session, job), job_files.submitted_dir(session.cluster, job).exists()
    has_packages = bool(view["packages"] and job_files.packages_dir(view["packages"]).exists())
    return Submitted(job=view, env=env, has_files=has_files, has_packages=has_packages)


def start(node: NodeRecord, spec: JobSpec, is_mirrored: bool = False) -> None:
    """The controller starts at once, while Ray takes seconds to start the entry point that mirrors it."""
    job = spec["id"]
    code, private = Path(job_files.staged(node, job)["code"]), job_files.private_dir(node, job)
    entrypoint = shlex.join(code_cache.light_command("jobs_entrypoint", job, code=code))
    body = {"entrypoint": f"exec {entrypoint}", "submission_id": job, "metadata": {"launcher": spec["launcher"]}}
    if not is_mirrored:
        dashboard_api.request(node, "POST", "/api/jobs/", body)
    env = {**node_state.environment(node), **ray_job_config(job, {})}
    pid = processes.start_detached([node["python"], str(code), "controller", job], env, private / "runner.log")
    try:
        write_record(private / "runner.json", processes.identity(pid))
    except OSError:
        os.kill(pid, signal.SIGKILL)
        raise
