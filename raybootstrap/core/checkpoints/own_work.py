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
# Rank 0 may write what it has gathered for so long after the collective.
GATHER_SECONDS = 600
# Ranks that work apart still meet as they start.
START_SECONDS = 180
# So many markers are each of one item, and not of a stage.
LEAST_ITEMS = 3


class Meetings:
    """Follows whether the other hosts have met rank 0's since it wrote such a file."""

    def __init__(self, hosts: Sequence[str], unmet_since_ns: int) -> None:
        self._hosts = hosts
        # The time of the first such file since the last meeting, or 0 if there is none.
        self.unmet_since_ns = unmet_since_ns
        self._written_at = self._counted_at = -math.inf
        self._started = math.inf
        # How many collectives rank 0 had begun, and barriers all had passed, and when each of these last rose.
        self._collectives = self._barriers = 0
        self._collective_at = self._barrier_at = -math.inf
        # By host: the collectives just after the latest such file.
        self._counts_after: Counter[str] = Counter()

    @property
    def has_collectives(self) -> bool:
        return bool(self._collectives)

    def needs_counts(self, now: float) -> bool:
        return len(self._hosts) > 1 and now - self._counted_at >= COUNT_SECONDS

    def note_writes(self, writes: Iterable[Write]) -> None:
        since = self._written_at
        for write in writes if len(self._hosts) > 1 else ():
            if write.place[0] == self._hosts[0] and write.at > since and _is_work(write.place[1], write.stamp.size):
                self._written_at = max(self._written_at, write.at)
                self.unmet_since_ns = min(self.unmet_since_ns or write.stamp.mtime_ns, write.stamp.mtime_ns)
                self._counts_after = Counter()

    def note_signs(self, now: float, signs: Signs) -> None:
        if len(self._hosts) < 2:
            return
        counts: Counter[str] = Counter()
        for process in signs.processes:
            counts[process.host] = max(counts[process.host], process.collectives)
        lead = counts[self._hosts[0]]
        self._collective_at = now if lead > self._collectives else self._collective_at
        self._barrier_at = now if signs.barriers > self._barriers else self._barrier_at
        self._collectives, self._barriers, self._counted_at = max(lead, self._collectives), signs.barriers, now
        self._started, self._counts_after = min(now, self._started), Counter({**+counts, **self._counts_after})
        since = max(self._written_at - GATHER_SECONDS, self._started + START_SECONDS)
        # One that waits for the others has begun a collective more than they have.
        have_met = self._collective_at > since and all(counts[host] >= self._collectives for host in self._hosts)
        # The stages of a pipeline do not make equally many.
        have_gone_on = all(counts[host] > self._counts_after[host] > 0 for host in self._hosts)
        is_of_an_earlier_attempt = self._written_at == -math.inf
        have_gone_on &= self._collective_at > since or not is_of_an_earlier_attempt
        may_have_met = any(process.may_meet_unseen for process in signs.processes)
        if have_met or have_gone_on or may_have_met or self._barrier_at > since:
            self.unmet_since_ns = 0


def kept_to_its_host(manifest: Manifest) -> Manifest:
    """Makes each host's own work an older file, which no other host gets. Beside a checkpoint, all is of the save."""
    if any(names.is_checkpoint(file.name, file.size) for file in manifest.needed):
        return manifest

    def is_own(file: SavedFile) -> bool:
        is_for_all = file.writer == manifest.hosts[0] and file.mtime_ns < (manifest.unmet_since_ns or math.inf)
        return file.role == "save" and _is_work(file.name, file.size) and not is_for_all

    markers = [file for file in manifest.files if is_own(file) and _is_a_marker(file.name, file.size)]
    # Ranks that make collectives must agree on a stage. Without its marker they all do it again.
    is_of_a_stage = len(markers) < LEAST_ITEMS and {file.writer for file in markers} == set(manifest.hosts[:1])
    in_doubt = markers if manifest.has_collectives and is_of_a_stage else ()
    files = [file._replace(role="older") if is_own(file) else file for file in manifest.files if file not in in_doubt]
    return replace(manifest, files=files)


def after_a_meeting(manifest: Manifest, unmet_since_ns: int) -> Manifest:
    """Makes the work of rank 0's that a restore had kept to its host a part of the save again."""

    def was_kept(file: SavedFile) -> bool:
        is_leads = file.role == "older" and file.writer == manifest.hosts[0]
        return is_leads and file.mtime_ns >= manifest.unmet_since_ns and _is_work(file.name, file.size)

    files = [file._replace(role="save") if was_kept(file) else file for file in manifest.files]
    return replace(manifest, files=files, unmet_since_ns=unmet_since_ns)


def _is_work(name: str, size: int) -> bool:
    return _is_a_marker(name, size) or is_data(name) or is_of_an_evaluation(name)


def _is_a_marker(name: str, size: int) -> bool:
    return size < MARKER_BYTES and bool(names.OF_FINISHED_WORK.search(names.base_name(name).lower()))
