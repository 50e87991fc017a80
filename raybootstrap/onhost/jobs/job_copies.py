"""Every host's copy of the jobs that recover, from which a new head goes on."""

from __future__ import annotations

import time
from pathlib import Path
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobCopy, JobState, age_of
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.files import cluster_dir, list_dir, read_record, write_record

# A job's end is kept for a host that was away, and still has it as running.
ENDED_SECONDS = 30 * 86400


def read(cluster: str, host: str) -> dict[str, JobCopy]:
    """With the job's own record, where this host has that and it is newer."""
    copies, folder, ending = {}, _folder(cluster), _name("", host)
    for path in (folder / name for name in list_dir(folder) if name.endswith(ending) and not name.startswith(".")):
        with ignoring(Refusal, because="the other hosts have copies"):
            if copy := read_record(path, JobCopy):
                copies[copy["spec"]["id"]] = copy
                own = job_files.read_state(job_files.job_dir(cluster, copy["spec"]["id"]))
                copy["state"] = max(copy["state"], own or copy["state"], key=age_of)
                if time.time() - (copy["state"]["ended"] or time.time()) > ENDED_SECONDS:
                    path.unlink(missing_ok=True)
    return copies


def live(cluster: str, host: str) -> dict[str, JobCopy]:
    """Those that may still hold variables: a job whose end is only in its own record is among them."""
    return {
        job: copy for job, copy in read(cluster, host).items() if copy["state"]["exit_status"] is None or copy["env"]
    }


def write(cluster: str, host: str, copy: JobCopy) -> None:
    env = copy["env"] if copy["state"]["exit_status"] is None else {}
    write_record(_folder(cluster) / _name(copy["spec"]["id"], host), {**copy, "env": env})


def update(cluster: str, host: str, job: str, state: JobState) -> None:
    copy = read_record(_folder(cluster) / _name(job, host), JobCopy)
    if copy and age_of(state) > age_of(copy["state"]):
        write(cluster, host, {**copy, "state": state})


def _folder(cluster: str) -> Path:
    return cluster_dir(cluster) / "recover"


def _name(job: str, host: str) -> str:
    return f"{job}@{quote(host, safe='')}.json"
