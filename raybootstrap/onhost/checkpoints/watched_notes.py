"""After a restore: decides which reads of the resumed script would show that it lacks a part of its save."""

from __future__ import annotations

from typing import Callable, Mapping

from raybootstrap.core.checkpoints import ahead, names, note_reads
from raybootstrap.core.checkpoints.end_markers import may_close_a_save
from raybootstrap.core.checkpoints.epoch_notes import is_regular_weights
from raybootstrap.core.checkpoints.note_reads import NotesRead
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.onhost.checkpoints import read_watch
from raybootstrap.onhost.checkpoints.holders import Holders

# Of a sharded save, only the first few files are read.
MOST_WEIGHTS = 4


class WatchedNotes:
    def __init__(
        self, holders: Holders, read: NotesRead, is_shared_cwd: bool, was_there: Callable[[str], bool]
    ) -> None:
        """`was_there` tells the names that the folder had before the job."""
        self._holders, self._read, self._is_shared_cwd, self._was_there = holders, read, is_shared_cwd, was_there

    def begin(self, manifest: Manifest | None, listings: Mapping[str, Listing], has_lost_weights: bool) -> None:
        """`listings` has what each host holds now. Raises Failure."""
        holders = self._holders
        watched = {host: self._in_doubt(manifest, listings[host], has_lost_weights) for host in holders.ranks}
        may_start_over = bool(manifest and self._read.may_start_over(manifest))
        if manifest and (may_start_over or any(watched.values())):
            weights = [file.name for file in manifest.saved_files if is_regular_weights(file.name, file.size)]
            has_a_position = self._has_a_position(manifest, weights)
            # A save that has replaced one from before the job can't be taken back.
            may_start_over &= has_a_position is False and not any(map(self._was_there, weights))
            if has_a_position:
                watched = {host: list(filter(may_close_a_save, notes)) for host, notes in watched.items()}

        def ask(host: str) -> None:
            holders.hosts.call(
                host, read_watch.begin, protected=holders.protected, notes=watched[host], notes_lookups=may_start_over
            )

        holders.hosts.each([host for host in watched if watched[host] or may_start_over], ask).or_raise()

    def _in_doubt(self, manifest: Manifest | None, listing: Listing, has_lost_weights: bool) -> list[str]:
        notes = note_reads.in_doubt(manifest, listing, has_lost_weights)
        notes.difference_update(self._read.among(notes))
        # Other jobs may add their rows, unless it has been seen to keep pace with this one's saves.
        may_be_shared = self._is_shared_cwd and not (manifest and manifest.notes)
        return sorted(name for name in notes if not (may_be_shared and ahead.is_a_table_of_results(name)))

    def _has_a_position(self, manifest: Manifest, weights: list[str]) -> bool | None:
        due = {name for name, note in manifest.notes.items() if note.is_due}
        saved = (file.name for file in manifest.saved_files if file.name not in due and file.name not in weights)
        if any(may_close_a_save(name) or names.is_pointer(name) for name in saved) or any(
            map(names.labelled_steps, weights)
        ):
            return True
        holders = self._holders
        return holders.hosts.call(
            holders.ranks[0],
            read_watch.find_position,
            protected=holders.protected,
            weights=sorted(weights)[:MOST_WEIGHTS],
        )
