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


def read(cluster: str, host: str, job: str) -> JobCopy | None:
    """With the job's own record, where this host has that and it is newer."""
    with ignoring(Refusal, because="the other hosts have copies"):
        copies = (read_record(folder / _name(job, host), JobCopy) for folder in (_live(cluster), _ended(cluster)))
        if copy := max(filter(None, copies), key=lambda one: age_of(one["state"]), default=None):
            with ignoring(Refusal, because="the copy will do"):
                own = job_files.read_state(job_files.job_dir(cluster, job))
                copy["state"] = max(copy["state"], own or copy["state"], key=age_of)
            return copy
    return None


def live(cluster: str, host: str) -> dict[str, JobCopy]:
    """Those that may still hold variables: a job whose end is only in its own record is among them."""
    return {job: copy for job in live_ids(cluster, host) if (copy := read(cluster, host, job))}


def live_ids(cluster: str, host: str) -> list[str]:
    ending = _name("", host)
    return [name[: -len(ending)] for name in list_dir(_live(cluster)) if name.endswith(ending) and name[0] != "."]


def write(cluster: str, host: str, copy: JobCopy) -> None:
    name = _name(copy["spec"]["id"], host)
    if copy["state"]["exit_status"] is None:
        write_record(_live(cluster) / name, copy)
        return
    write_record(_ended(cluster) / name, {**copy, "env": {}})
    (_live(cluster) / name).unlink(missing_ok=True)
    for path in _ended(cluster).iterdir():
        with ignoring(FileNotFoundError, because="another host with this home has deleted it"):
            if time.time() - path.stat().st_mtime > ENDED_SECONDS:
                path.unlink()


def update(cluster: str, host: str, job: str, state: JobState) -> None:
    copy = read_record(_live(cluster) / _name(job, host), JobCopy)
    if copy and age_of(state) > age_of(copy["state"]):
        write(cluster, host, {**copy, "state": state})


def _live(cluster: str) -> Path:
    return cluster_dir(cluster) / "recover"


def _ended(cluster: str) -> Path:
    return _live(cluster) / "ended"


def _name(job: str, host: str) -> str:
    return f"{job}@{quote(host, safe='')}.json"
