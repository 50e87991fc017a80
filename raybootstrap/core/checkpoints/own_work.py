"""Tells a marker or a result that rank 0 has made for all ranks from one that is only its host's share of the work.

Ranks that meet must all skip the same stages, or their collectives would not match. A host that has not come as far
must not get the file, or it would skip its own share.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Iterable, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.result_names import is_data, is_of_an_evaluation
from raybootstrap.core.checkpoints.samples import Write
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile

MARKER_BYTES = 1024
# Between saves, the ranks' collectives are counted this often.
COUNT_SECONDS = 10


class Meetings:
    """Follows whether the other hosts have met rank 0's since it wrote such a file."""

    def __init__(self, hosts: Sequence[str], unmet_since_ns: int) -> None:
        self._hosts = hosts
        # The time of the first such file since the last meeting, or 0 if there is none.
        self.unmet_since_ns = unmet_since_ns
        self._written_at = self._counted_at = -math.inf
        # By host: the collectives as they were last counted, and just before and after the latest such file.
        self._counts: Counter[str] = Counter()
        self._counts_before: Counter[str] = Counter()
        self._counts_after: Counter[str] = Counter()
        self._barriers = self._barriers_before = 0

    def needs_counts(self, now: float) -> bool:
        return len(self._hosts) > 1 and now - self._counted_at >= COUNT_SECONDS

    def note_writes(self, writes: Iterable[Write]) -> None:
        since = self._written_at
        for write in writes if len(self._hosts) > 1 else ():
            if write.place[0] == self._hosts[0] and write.at > since and _is_work(write.place[1], write.stamp.size):
                self._written_at = max(self._written_at, write.at)
                self.unmet_since_ns = min(self.unmet_since_ns or write.stamp.mtime_ns, write.stamp.mtime_ns)
                self._counts_before, self._barriers_before = self._counts, self._barriers
                self._counts_after = Counter()

    def note_signs(self, now: float, signs: Signs) -> None:
        if len(self._hosts) < 2:
            return
        counts: Counter[str] = Counter()
        for process in signs.processes:
            counts[process.host] = max(counts[process.host], process.collectives)
        self._counts, self._barriers, self._counted_at = counts, signs.barriers, now
        self._counts_after = self._counts_after or +counts
        lead = self._hosts[0]
        # One that waits for the others has begun a collective more than they have.
        have_met = all(counts[host] >= counts[lead] > self._counts_before[lead] for host in self._hosts)
        # The stages of a pipeline do not make equally many.
        have_gone_on = all(counts[host] > self._counts_after[host] > 0 for host in self._hosts)
        if have_met or have_gone_on or signs.barriers > self._barriers_before:
            self.unmet_since_ns = 0


def kept_to_its_host(manifest: Manifest) -> Manifest:
    """Makes each host's own work an older file, which no other host gets. Beside a checkpoint, all is of the save."""
    if any(names.is_checkpoint(file.name, file.size) for file in manifest.needed):
        return manifest

    def is_own(file: SavedFile) -> bool:
        is_for_all = file.writer == manifest.hosts[0] and file.mtime_ns < (manifest.unmet_since_ns or math.inf)
        return file.role == "save" and _is_work(file.name, file.size) and not is_for_all

    return replace(manifest, files=[file._replace(role="older") if is_own(file) else file for file in manifest.files])


def _is_work(name: str, size: int) -> bool:
    is_a_marker = size < MARKER_BYTES and names.OF_FINISHED_WORK.search(names.base_name(name).lower())
    return bool(is_a_marker) or is_data(name) or is_of_an_evaluation(name)
