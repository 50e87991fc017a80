"""Where a job's files live on a host, and the environment that its processes get."""

from __future__ import annotations

import os
from pathlib import Path

from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system.files import JOB_VARIABLE, cluster_dir, read_record


def job_dir(cluster: str, job: str) -> Path:
    """In the home, where it outlasts `down`."""
    return cluster_dir(cluster) / "jobs" / job


def private_dir(node: Json, job: str) -> Path:
    """On the local disk, and gone after `down`: this is where secrets go."""
    return Path(node["temp_dir"], "jobs", job)


def staged(node: Json, job: str) -> Json:
    return dict(read_record(private_dir(node, job) / "staged.json"))


def current() -> Json:
    """What was staged for the job that this process belongs to."""
    if JOB_VARIABLE not in os.environ:
        raise RuntimeError("This needs a job's folder on each host. Start the driver with `raybootstrap submit`.")
    return {**staged(node_state.current(), os.environ[JOB_VARIABLE]), "job": os.environ[JOB_VARIABLE]}


def job_environment(node: Json, job: str) -> dict[str, str]:
    """Built from the record, so that nothing a Ray worker did to its own environment is inherited."""
    stage = staged(node, job)
    env = {"PYTHONUNBUFFERED": "1", **node_state.environment(node), **stage["env"], JOB_VARIABLE: job}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*stage["python_path"], env.get("PYTHONPATH")]))
    env["RAYBOOTSTRAP_PYTHON"] = node["python"]
    return {**env, "RAY_ADDRESS": node["head_address"], "PWD": stage["folder"]}
