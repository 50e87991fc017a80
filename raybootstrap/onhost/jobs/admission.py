"""On the head: gives a job its controller, or a place in line, where it costs no process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import signal
from pathlib import Path
from typing import Iterator

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.launchers import ray_job_config
from raybootstrap.core.jobs.records import JobSpec
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import list_dir, read_record, write_private, write_record


@contextlib.contextmanager
def one_at_a_time(node: NodeRecord, name: str = "line") -> Iterator[None]:
    with open(Path(node["temp_dir"], f"{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def in_line(node: NodeRecord) -> list[str]:
    return [job for job in list_dir(job_files.place_in_line(node, "")) if not job.startswith(".")]


def dispatcher_record(node: NodeRecord) -> Path:
    return Path(node["temp_dir"], "dispatcher.json")


def join_the_line(node: NodeRecord, job: str) -> None:
    write_private(job_files.place_in_line(node, job), "", sync=False)
    keep_the_line_moving(node)


def keep_the_line_moving(node: NodeRecord) -> None:
    """The dispatcher runs only while some job is in line."""
    if not (jobs := in_line(node)):
        return
    with one_at_a_time(node, "dispatcher"):
        if not processes.recognise(read_record(dispatcher_record(node), ProcessIdentity)):
            command = code_cache.light_command("dispatcher", code=Path(job_files.staged(node, jobs[-1])["code"]))
            pid = processes.start_detached(command, node_state.environment(node), Path(node["temp_dir"], "line.log"))
            write_record(dispatcher_record(node), processes.identity(pid), sync=False)


def log_of(node: NodeRecord, job: str) -> JobLog:
    """For a job that has no controller."""
    folder = job_files.job_dir(node["cluster"], job)
    return JobLog(folder, job_files.private_dir(node, job), job_files.read_state(folder))


def start_or_fail(node: NodeRecord, spec: JobSpec) -> None:
    try:
        start(node, spec)
    except (Refusal, OSError) as problem:
        log_of(node, spec["id"]).end("failed", str(problem))
        raise


def start(node: NodeRecord, spec: JobSpec, is_resumed: bool = False) -> None:
    """The controller starts at once, while Ray takes seconds to start the entry point that mirrors it."""
    job = spec["id"]
    code, private = Path(job_files.staged(node, job)["code"]), job_files.private_dir(node, job)
    entrypoint = shlex.join(code_cache.light_command("jobs_entrypoint", job, code=code))
    body = {"entrypoint": f"exec {entrypoint}", "submission_id": job, "metadata": {"launcher": spec["launcher"]}}
    # A request that timed out may still have made the entry, and Ray would then refuse every later one.
    with ignoring(*[Refusal] * is_resumed, because="a job goes on without its entry in Ray's Jobs API"):
        if not (private / "runner.json").exists():
            dashboard_api.request(node, "POST", "/api/jobs/", body)
    env = {**node_state.environment(node), **ray_job_config(job, {})}
    pid = processes.start_detached([node["python"], str(code), "controller", job], env, private / "runner.log")
    try:
        write_record(private / "runner.json", processes.identity(pid))
    except OSError:
        os.kill(pid, signal.SIGKILL)
        raise
