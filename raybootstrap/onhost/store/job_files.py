"""Where a job's files live on a host, and the environment that its processes get."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Mapping

from raybootstrap.core.jobs import states
from raybootstrap.core.jobs.folders import FOLDER_VARIABLE
from raybootstrap.core.jobs.records import JobSpec, JobState, Staged
from raybootstrap.core.names import JOB_VARIABLE, RAY_JOB_CONFIG_VARIABLE
from raybootstrap.core.nccl import ras
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.files import DamagedRecord, cluster_dir, read_record, require_record, state_root


def job_dir(cluster: str, job: str) -> Path:
    """Returns the job's folder in the home, which outlasts `down`."""
    return cluster_dir(cluster) / "jobs" / job


def private_dir(node: NodeRecord, job: str) -> Path:
    """Returns the job's folder on the local disk, which `down` deletes. Secrets go here."""
    return Path(node["temp_dir"], "jobs", job)


def watched_notes(node: NodeRecord, job: str) -> Path:
    """Returns the file that tells a resumed job's Pythons which of their reads to report."""
    return private_dir(node, job) / "watched-notes.json"


def submitted_dir(cluster: str, job: str) -> Path:
    """Returns the folder that has the job's files as they were submitted."""
    return job_dir(cluster, job) / "files"


def packages_dir(key: str) -> Path:
    return state_root() / "packages" / key


def is_accepted(cluster: str, job: str) -> bool:
    """Whether `job` is a valid id, and this host has its record."""
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", job)) and (job_dir(cluster, job) / "job.json").exists()


def read_spec(folder: Path) -> JobSpec | None:
    spec = read_record(folder / "job.json", JobSpec)
    if spec and spec.id != folder.name:
        raise DamagedRecord(folder / "job.json")
    return spec


def read_state(folder: Path) -> JobState | None:
    state = read_record(folder / "state.json", JobState)
    if state and state.has_ended == states.is_live(state.state):
        raise DamagedRecord(folder / "state.json")
    return state


def worker_script(node: NodeRecord, job: str) -> Path:
    """Returns the shell script that gives a driver's Ray workers the job's folder and variables."""
    return private_dir(node, job) / "worker.sh"


def is_staged(node: NodeRecord, job: str) -> bool:
    return (private_dir(node, job) / "staged.json").exists()


def staged(node: NodeRecord, job: str) -> Staged:
    return require_record(private_dir(node, job) / "staged.json", Staged)


def current_job() -> str:
    """Returns the id of the job that this process belongs to."""
    if JOB_VARIABLE not in os.environ:
        raise RuntimeError("This needs a job's folder on each host. Start the driver with `raybootstrap submit`.")
    return os.environ[JOB_VARIABLE]


def job_defaults(job: str) -> dict[str, str]:
    """Returns a job's default variables. The host's settings and the job's own both override them."""
    return {"PYTHONUNBUFFERED": "1", ras.VARIABLE: ras.address_of(job)}


def own_variables(stage: Staged, of_host: Mapping[str, str]) -> dict[str, str]:
    """Returns the job's own variables, with this host's values filled in as Ray would for a runtime env."""
    known = {**of_host, FOLDER_VARIABLE: stage.folder}

    def fill(found: re.Match[str]) -> str:
        return known.get(found[1], "") if found[1] else known.get(found[2], found[0])

    variables = {
        name: re.sub(r"\$(?:\{(\w+)\}|(\w+))", fill, value) if name in stage.expanded else value
        for name, value in stage.env.items()
    }
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = os.pathsep.join([*ray_bundles(of_host), variables["PYTHONPATH"]])
    return variables


def ray_bundles(of_host: Mapping[str, str]) -> list[str]:
    """Returns the folder from which an image with no Ray has it, if the host has one."""
    folders = of_host.get("PYTHONPATH", "").split(os.pathsep)
    return [folder for folder in folders if folder and os.path.isdir(os.path.join(folder, "packages", "ray"))]


def job_environment(node: NodeRecord, job: str) -> dict[str, str]:
    """Returns the environment of a job's processes.

    It is built from the stored records, so that it inherits nothing that a Ray worker did to its own environment.
    """
    stage, of_host = staged(node, job), node_state.environment(node)
    # A rank that calls ray.init(), as for Ray Data, is then not taken for a job of its own.
    as_ours = {RAY_JOB_CONFIG_VARIABLE: json.dumps({"runtime_env": {}, "metadata": {"raybootstrap": job}})}
    env = {**job_defaults(job), **as_ours, **of_host, **own_variables(stage, of_host), JOB_VARIABLE: job}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*stage.python_path, env.get("PYTHONPATH")]))
    if stage.packages:
        env["PATH"] = os.pathsep.join([f"{packages_dir(stage.packages)}/bin", env.get("PATH", os.defpath)])
    env["RAYBOOTSTRAP_PYTHON"] = node["python"]
    return {**env, "RAY_ADDRESS": node["head_address"], "PWD": stage.folder}
