"""Finds the few jobs that matter now, without reading the records of all that there ever were."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import RECENT, JobSpec
from raybootstrap.core.names import JOB_PREFIX
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import job_copies, job_files
from raybootstrap.onhost.system.files import cluster_dir, list_dir, read_text, write_private


def add(cluster: str, spec: JobSpec) -> None:
    if spec["name"]:
        write_private(_name_path(cluster, spec["name"]), spec["id"])
    _append(cluster_dir(cluster) / "submitted.txt", [spec["id"]])


def by_name(cluster: str, name: str) -> str | None:
    """The newest job that has it."""
    return read_text(_name_path(cluster, name)) or None


def newest_first(cluster: str) -> list[str]:
    """Ids hold the submitter's own time of day, so they order only what release 1 submitted."""
    order = read_text(cluster_dir(cluster) / "submitted.txt").split()
    there = set(os.listdir(folder)) if (folder := cluster_dir(cluster) / "jobs").exists() else set()
    listed = [job for job in dict.fromkeys(reversed(order)) if job in there]
    rest = sorted(there.difference(listed), key=lambda job: job.partition("-")[2], reverse=True)
    return [*listed, *rest]


def recent(cluster: str) -> list[str]:
    """They include the latest by either order, since colleagues may still have release 1."""
    jobs = newest_first(cluster)
    latest = sorted((job for job in jobs if job.startswith(JOB_PREFIX)), reverse=True)[:1]
    return list(dict.fromkeys([*jobs[:RECENT], *latest]))


def maybe_live(cluster: str, host: str, node: NodeRecord | None) -> list[str]:
    """A live job recovers, or has been staged since Ray was started."""
    staged = set(list_dir(Path(node["temp_dir"], "jobs"))) - set(read_text(_ended(node)).split()) if node else set()
    jobs = {*staged, *job_copies.live_ids(cluster, host)}
    return sorted(job for job in jobs if (job_files.job_dir(cluster, job) / "job.json").exists())


def note_ended(node: NodeRecord, jobs: Iterable[str]) -> None:
    with ignoring(OSError, because="they are only read again"):
        _append(_ended(node), jobs)


def _ended(node: NodeRecord) -> Path:
    return Path(node["temp_dir"], "ended.txt")


def _name_path(cluster: str, name: str) -> Path:
    return cluster_dir(cluster) / "names" / quote(name, safe="")


def _append(path: Path, jobs: Iterable[str]) -> None:
    # The line starts before the id, so that one which was cut short spoils no other.
    if text := "".join(f"\n{job}" for job in jobs):
        with open(path, "a") as file:
            file.write(text)
