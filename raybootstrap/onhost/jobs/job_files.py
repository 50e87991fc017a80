"""Where a job's files live on a host, and the environment that its processes get."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from raybootstrap.core.jobs.records import FAILURE_DEFAULTS, SPEC_DEFAULTS, JobSpec, JobState, Staged, new_state
from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.core.nccl import ras
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.system.files import cluster_dir, read_record, require_record, state_root


def job_dir(cluster: str, job: str) -> Path:
    """In the home, where it outlasts `down`."""
    return cluster_dir(cluster) / "jobs" / job


def private_dir(node: NodeRecord, job: str) -> Path:
    """On the local disk, and gone after `down`: this is where secrets go."""
    return Path(node["temp_dir"], "jobs", job)


def place_in_line(node: NodeRecord, job: str) -> Path:
    """An empty file, while the job waits with no controller."""
    return Path(node["temp_dir"], "line", job)


def submitted_dir(cluster: str, job: str) -> Path:
    """The job's files as they were submitted."""
    return job_dir(cluster, job) / "files"


def packages_dir(key: str) -> Path:
    return state_root() / "packages" / key


def read_spec(folder: Path) -> JobSpec | None:
    return read_record(folder / "job.json", JobSpec, lambda old: {**SPEC_DEFAULTS, **old})


def read_state(folder: Path) -> JobState | None:
    def complete(old: dict[str, Any]) -> dict[str, Any]:
        failure = old.get("failure")
        whole = {**FAILURE_DEFAULTS, **failure} if isinstance(failure, dict) else failure
        return {**new_state(), **old, "state": old.get("state"), "failure": whole}

    return read_record(folder / "state.json", JobState, complete)


def staged(node: NodeRecord, job: str) -> Staged:
    return require_record(private_dir(node, job) / "staged.json", Staged, lambda old: {"packages": None, **old})


def current_job() -> str:
    """The job that this process belongs to."""
    if JOB_VARIABLE not in os.environ:
        raise RuntimeError("This needs a job's folder on each host. Start the driver with `raybootstrap submit`.")
    return os.environ[JOB_VARIABLE]


def job_defaults(job: str) -> dict[str, str]:
    """Variables that a host's own settings and the job's both beat."""
    return {"PYTHONUNBUFFERED": "1", ras.VARIABLE: ras.address_of(job)}


def job_environment(node: NodeRecord, job: str) -> dict[str, str]:
    """Built from the record, so that nothing a Ray worker did to its own environment is inherited."""
    stage = staged(node, job)
    env = {**job_defaults(job), **node_state.environment(node), **stage["env"], JOB_VARIABLE: job}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*stage["python_path"], env.get("PYTHONPATH")]))
    if stage["packages"]:
        env["PATH"] = os.pathsep.join([f"{packages_dir(stage['packages'])}/bin", env.get("PATH", os.defpath)])
    env["RAYBOOTSTRAP_PYTHON"] = node["python"]
    return {**env, "RAY_ADDRESS": node["head_address"], "PWD": stage["folder"]}
