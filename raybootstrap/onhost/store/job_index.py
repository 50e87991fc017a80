"""Indexes jobs by name and by order of submission, so that a lookup need not read every job's record."""

from __future__ import annotations

import hashlib
import itertools
import os
from pathlib import Path
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import RECENT, JobSpec
from raybootstrap.core.names import JOB_PREFIX
from raybootstrap.onhost.store import job_files
from raybootstrap.onhost.system.files import DamagedRecord, cluster_dir, read_text, write_private

# The longest file name on the usual file systems.
MAX_NAME_BYTES = 255


def add(cluster: str, spec: JobSpec) -> None:
    """Indexes a job as the newest, unless it is a late copy from another host and a newer job is indexed."""
    if spec.name and not _is_later(cluster, by_name(cluster, spec.name), spec):
        write_private(_name_path(cluster, spec.name), spec.id)
    listing = cluster_dir(cluster) / "submitted.txt"
    if not _is_later(cluster, read_text(listing).rpartition("\n")[2], spec):
        # The newline goes before the id, so that a partial write can't corrupt the next entry.
        with open(listing, "a") as file:
            file.write(f"\n{spec.id}")


def by_name(cluster: str, name: str) -> str | None:
    """Finds the newest job that has this name."""
    return read_text(_name_path(cluster, name)) or None


def newest_first(cluster: str) -> list[str]:
    """Lists all jobs, newest first.

    Jobs that the index lacks come last, sorted by id. An id has the submitter's local time, so that order is only a
    fallback.
    """
    order = read_text(cluster_dir(cluster) / "submitted.txt").split()
    on_disk = set(os.listdir(folder)) if (folder := cluster_dir(cluster) / "jobs").exists() else set()
    listed = [job for job in dict.fromkeys(reversed(order)) if job in on_disk]
    rest = sorted(on_disk.difference(listed), key=lambda job: job.partition("-")[2], reverse=True)
    return [*listed, *rest]


def later_than(cluster: str, job: str) -> list[str]:
    return list(itertools.takewhile(lambda other: other != job, newest_first(cluster)))


def recent(cluster: str) -> list[str]:
    """Lists the latest jobs in the index, and also the job with the latest id."""
    jobs = newest_first(cluster)
    latest = sorted((job for job in jobs if job.startswith(JOB_PREFIX)), reverse=True)[:1]
    return list(dict.fromkeys([*jobs[:RECENT], *latest]))


def _is_later(cluster: str, job: str | None, than: JobSpec) -> bool:
    with ignoring(DamagedRecord, because="the new job then counts as the later"):
        spec = job_files.read_spec(job_files.job_dir(cluster, job)) if job else None
        return spec is not None and spec.order > than.order
    return False


def _name_path(cluster: str, name: str) -> Path:
    quoted = quote(name, safe="")
    file = quoted if len(quoted) <= MAX_NAME_BYTES else hashlib.sha256(quoted.encode()).hexdigest()
    return cluster_dir(cluster) / "names" / file
