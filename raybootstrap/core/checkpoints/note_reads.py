"""Makes a note or a log a part of the job's saves, once the resumed script is seen to read it.

Nothing else shows whether `history.csv` is only for people, or is where the script finds its epoch.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Collection, Iterable, Sequence

from raybootstrap.core.checkpoints import names, resuming
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.epoch_notes import lead_of, may_be_resumed_from, series_of
from raybootstrap.core.checkpoints.resuming import Choice
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord

SECOND_NS = 10**9
OF_EPOCHS = re.compile(r"metric|history|progress|epoch|(?<![a-z])(log|loss|stat|score|result)")
FIRST_EPOCHS_BYTES = 1 << 14
# A save and its notes may be proven one by one, and each proof raises the number.
PROOFS_OF_TWO_SAVES = 5


class NotesRead:
    """Those that the job's attempts have read. One rank's stands for every rank's."""

    def __init__(self, attempts: Sequence[AttemptRecord]) -> None:
        self._series = {series_of(name) for attempt in attempts for name in attempt.notes_read}
        # The attempt that went wrong from its start, for want of a note of the first save.
        self._spoiled = next(
            (one for one in attempts[::-1] if one.failure and one.failure.kind == "cut-first-save"), None
        )

    def void_until(self, order: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the order before which no snapshot counts. `order` is that of any attempt of the job."""
        return (*order[:-1], self._spoiled.number + 1) if self._spoiled else ()

    def may_start_over(self, manifest: Manifest) -> bool:
        """Whether it is a first save that may lack a note, and the job would lose nothing else by giving it up."""
        if not manifest.may_lack_a_note or self._spoiled:
            return False
        work = [file for file in manifest.files if file.role != "log" and not names.may_be_a_note(file.name, file.size)]
        times = [file.mtime_ns / SECOND_NS for file in work] or [0]
        is_one_save = max(times) - min(times) < STILL_SAVING_SECONDS
        return is_one_save and all(names.is_checkpoint(file.name, file.size) for file in work)

    def among(self, found: Iterable[str]) -> list[str]:
        return [name for name in found if series_of(name) in self._series] if self._series else []

    def heeded(self, choice: Choice, manifests: Sequence[Manifest], available: Collection[str]) -> Choice:
        """Goes back to the newest snapshot that has these notes as they belong with its save."""
        chosen = choice.manifest
        if not chosen and not choice.why and self._spoiled:
            return choice._replace(why=f"its first save was cut short before {self._spoiled.notes_read[0]}")
        if not chosen or not (name := self._lacking(chosen, available)):
            return choice
        for earlier in (manifest for manifest in manifests if manifest.order < chosen.order):
            is_whole = earlier.standing != "part" and all(file.id in available for file in earlier.needed)
            if is_whole and self.among(earlier.notes) and not self._lacking(earlier, available):
                why = f"its newest save lacks {name}, which it reads" if earlier.saved != chosen.saved else choice.why
                return Choice(earlier, why, passed_over=[one.order for one in manifests if one.order > earlier.order])
        return choice

    def doubt(self, manifest: Manifest | None, available: Collection[str]) -> str:
        """Says so if no snapshot was left to go back to."""
        name = manifest and self._lacking(manifest, available)
        return f"It reads {name}, which may be of another save, and no earlier save is left" if name else ""

    def as_needed(self, manifest: Manifest, available: Collection[str]) -> Manifest:
        """Has a restore give each host these notes exactly, where a log would keep its newer lines on one."""
        # The log on the disk is no worse than a version that is known to lack its row.
        read = {name for name in self.among(manifest.notes) if not manifest.notes[name].is_due}
        if not read:
            return manifest
        files = [
            file._replace(role="report") if file.role == "log" and file.name in read and file.id in available else file
            for file in manifest.files
        ]
        return replace(manifest, files=files)

    def to_clear(self, manifest: Manifest | None) -> set[str]:
        """Returns the series of the logs that must not stay, since the job starts with no weights."""
        return set() if manifest and lead_of(manifest.files) else self._series

    def as_before(self, restored: Manifest, stored: Manifest) -> Manifest:
        """Undoes `as_needed`, since a log must not hold later snapshots up."""
        return resuming.as_logs(restored, set(self.among(file.name for file in stored.files if file.role == "log")))

    def _lacking(self, manifest: Manifest, available: Collection[str]) -> str:
        read = self.among(manifest.notes)
        lost = {file.name for file in manifest.files if file.name in read and file.id not in available}
        return next((name for name in read if manifest.notes[name].is_due or name in lost), "")


def in_doubt(manifest: Manifest | None, listing: Listing, has_lost_weights: bool) -> set[str]:
    """Names the notes that a restored host does not have as they belong with the save.

    `has_lost_weights`: whether the job had written any that it does not get back.
    """
    if not manifest or not lead_of(manifest.files):
        known = {file.name for file in manifest.files} if manifest else set()
        tables = (name for name, stamp in listing.items() if has_lost_weights and _has_first_epochs(name, stamp.size))
        return {name for name in tables if name not in known}
    kept = {_version(file.name, file.size, file.mtime_ns) for file in manifest.files if file.name in manifest.notes}

    def is_as_saved(name: str) -> bool:
        return name in listing and _version(name, *listing[name][:2]) in kept

    return {name for name, note in manifest.notes.items() if note.is_due or not is_as_saved(name)}


def _version(name: str, size: int, mtime_ns: int) -> tuple[str, int, int]:
    return name, size, mtime_ns // SECOND_NS


def _has_first_epochs(name: str, size: int) -> bool:
    """Nobody has seen it keep pace with saves, so only its name and size tell it from data."""
    is_named_so = names.is_log(name) and OF_EPOCHS.search(names.base_name(name).lower())
    return bool(is_named_so) and 0 < size <= FIRST_EPOCHS_BYTES and may_be_resumed_from(name, size)


def as_failure(
    read: Collection[str], looked_for: Collection[str], first: Manifest | None, current: Manifest | None
) -> FailureRecord | None:
    """`first` is the snapshot that the attempt has resumed from, if that may lack a note."""
    if read:
        summary = f"the script reads {min(read)} as it resumes, so that must be restored with its weights"
        return FailureRecord(summary, "stale-note", notes_read=tuple(sorted(read)))
    if looked_for and first and current and (lacked := _lacked_by(first, current, looked_for)):
        summary = f"the script has resumed from its first save without {lacked[0]}, which belongs with it"
        return FailureRecord(summary, "cut-first-save", notes_read=tuple(lacked))
    return None


def _lacked_by(restored: Manifest, current: Manifest, looked_for: Collection[str]) -> list[str]:
    """Names the notes that the script has looked for in vain, and that turn out to follow each of its saves.

    The first save was then cut short before them. A script that goes on under a later name has found its place anyway.
    """
    was, now = lead_of(restored.files), lead_of(current.files)
    if not was or not now or now.name != was.name or now.save > was.save + PROOFS_OF_TWO_SAVES:
        return []
    if current.may_lack_a_note:
        # No training has followed, so this may be the end of a job that saves only once.
        return []
    followers = (name for name, note in current.notes.items() if note.follows and not note.is_due)
    return [name for name in followers if now.id != was.id and name in looked_for and name not in restored.notes]
