"""Watches the other jobs that run in a job's `--cwd`, so that its snapshots hold only its own files."""

from __future__ import annotations

import math
import os
from collections import deque
from typing import Collection, Iterable

from raybootstrap.core.checkpoints.authors import Activity
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.folder import ProtectedFolder
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses, write_counter


class Neighbours:
    def __init__(
        self, folder: ProtectedFolder, processes: JobProcesses, listing: Listing, given: Iterable[str]
    ) -> None:
        """`listing` has all that has been written there as the attempt begins. A restore has put `given` there."""
        self._folder, self._processes = folder, processes
        self.authors = folder.authors()
        processes.refresh()
        was_there, other_jobs = self.authors.record["is_there"], processes.other_jobs_in(folder.base)
        files = [name for name, stamp in listing.items() if not stamp.is_folder]
        self.authors.claim(given if other_jobs or was_there else files)
        # The rest is judged at the first sample.
        self._listing = {name: stamp for name, stamp in listing.items() if name in self.authors.record["known"]}
        self._counter = write_counter(folder.base)
        # A write may fall between a scan and the reading after it, so bytes are counted over two samples.
        self._readings: deque[tuple[dict[int, float], dict[int, float]]] = deque([({}, {})], maxlen=2)
        # What each side had open at the last change. The end of such a file may come after that.
        self._opened: tuple[set[str], set[str]] = set(), set()

    def own_share(self, listing: Listing) -> Listing:
        """Takes in a sample, for which the processes have been refreshed. Returns it without the others' files."""
        processes, old, authors = self._processes, self._listing, self.authors
        other_jobs = processes.other_jobs_in(self._folder.base)
        own, theirs = processes.bytes_written(self._counter), processes.bytes_written(self._counter, other_jobs)
        own_before, theirs_before = self._readings[0]
        has_company, was_there = bool(other_jobs or theirs_before or self._readings[-1][1]), authors.record["is_there"]
        self._readings.append((own, theirs))
        self._listing, has_changed = listing, listing != old
        authors.see(min(other_jobs, default=None))
        if has_changed and authors.record["other_job"]:
            opened = self._names(processes.open_for_writing()), self._names(processes.open_for_writing(other_jobs))
            ours = Activity(opened[0] | self._opened[0], _rise(own_before, own))
            others = Activity(opened[1] | self._opened[1], _rise(theirs_before, theirs))
            self._opened = opened
            authors.note(old, listing, ours, others if has_company else None)
        elif has_changed:
            authors.note(old, listing, Activity((), math.inf), None)
        if authors.record["other_job"] and (has_changed or was_there != bool(other_jobs)):
            with ignoring(OSError, because="a restore then goes by the older record, and stops if it is in doubt"):
                self._folder.store_authors(authors)
        return authors.without_others(listing)

    def _names(self, paths: Collection[str]) -> set[str]:
        top = os.path.realpath(self._folder.base)
        return {os.path.relpath(path, top) for path in paths if path.startswith(f"{top}/")}


def _rise(before: dict[int, float], now: dict[int, float]) -> float:
    """Returns the most that these processes may have written. One that has ended took its count with it."""
    if before.keys() - now.keys() or math.inf in now.values():
        return math.inf
    return sum(count - before.get(pid, 0) for pid, count in now.items())
