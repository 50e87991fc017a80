"""Tells a marker or a result that rank 0 has made for all ranks from one that is only its host's share of the work.

Ranks that meet must all skip the same stages, or their collectives would not match. A host that has not come as far
must not get the file, or it would skip its own share.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.result_names import is_data, is_of_an_evaluation
from raybootstrap.core.checkpoints.samples import Write
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile

MARKER_BYTES = 1024


class Lead:
    """Rank 0's host. It is ahead from when it writes such a file until the others are seen to have met it."""

    def __init__(self, hosts: list[str], is_ahead: bool) -> None:
        self._hosts, self.is_ahead = hosts, is_ahead
        self._written_at = 0.0
        self._counts_then: Counter[str] = Counter()

    def note_writes(self, writes: Iterable[Write]) -> None:
        for write in writes:
            is_new = write.place[0] == self._hosts[0] and write.at > self._written_at
            if is_new and _is_work(write.place[1], write.stamp.size):
                self.is_ahead, self._written_at, self._counts_then = True, write.at, Counter()

    def note_signs(self, signs: Signs) -> None:
        if not self.is_ahead or not signs.processes:
            return
        counts: Counter[str] = Counter()
        for process in signs.processes:
            counts[process.host] = max(counts[process.host], process.collectives)
        self._counts_then = self._counts_then or counts
        # One that waits for the others has begun a collective more than they have.
        are_level = all(counts[host] >= counts[self._hosts[0]] > 0 for host in self._hosts)
        have_gone_on = all(counts[host] > self._counts_then[host] > 0 for host in self._hosts)
        self.is_ahead = not (are_level or have_gone_on or signs.barriers)


def kept_to_its_host(manifest: Manifest) -> Manifest:
    """Makes each host's own work an older file, which no other host gets. Beside a checkpoint, all is of the save."""
    if any(names.is_checkpoint(file.name, file.size) for file in manifest.needed):
        return manifest

    def is_own(file: SavedFile) -> bool:
        is_for_all = file.writer == manifest.hosts[0] and not manifest.is_lead_ahead
        return file.role == "save" and _is_work(file.name, file.size) and not is_for_all

    return replace(manifest, files=[file._replace(role="older") if is_own(file) else file for file in manifest.files])


def _is_work(name: str, size: int) -> bool:
    is_a_marker = size < MARKER_BYTES and names.OF_FINISHED_WORK.search(names.base_name(name).lower())
    return bool(is_a_marker) or is_data(name) or is_of_an_evaluation(name)
