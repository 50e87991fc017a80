"""Caps the total size of a cluster's logs. That means reading every job, so it runs only now and then."""

from __future__ import annotations

import threading

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.store import job_files, job_index, log_segments
from raybootstrap.onhost.system.refusal import Refusal

EVERY_BYTES = 64 << 20

_shrinking = threading.Lock()


class LogCap:
    def __init__(self, cluster: str) -> None:
        # A service does not know what was written before it started, so its first job's end caps the logs.
        self._cluster, self._written = cluster, EVERY_BYTES

    def count(self, ended: str) -> None:
        """Counts the log of a job that has ended, and starts `shrink` after every EVERY_BYTES or on a full disk."""
        folder = job_files.job_dir(self._cluster, ended)
        self._written += sum(log_segments.sizes(folder).values())
        if self._written >= EVERY_BYTES or log_segments.is_disk_full(folder):
            self._written = 0
            # Compressing takes seconds, and the head is waiting for an answer.
            threading.Thread(target=shrink, args=[self._cluster], daemon=True).start()


def shrink(cluster: str) -> None:
    with _shrinking, ignoring(OSError, because="it is tried again when more jobs have ended"):
        folders = []
        for folder in (job_files.job_dir(cluster, job) for job in reversed(job_index.newest_first(cluster))):
            with ignoring(Refusal, because="a job that may be live keeps its log as it is"):
                state = job_files.read_state(folder)
                folders += [folder] if state and state.has_ended else []
        log_segments.shrink(folders)
