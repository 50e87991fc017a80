"""In a commit: gives a snapshot the version of each note and log that belongs with its save."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping

from raybootstrap.core.checkpoints import epoch_notes, names
from raybootstrap.core.checkpoints.epoch_notes import EpochNotes, Version
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.snapshots import Manifest, NoteRecord, SavedFile, file_id
from raybootstrap.core.checkpoints.streams import MEDIA


class NoteVersions:
    def __init__(self, notes: EpochNotes) -> None:
        self._notes = notes
        # The snapshot that was last looked at, and the file by which its save is known.
        self._manifest: Manifest | None = None
        self._lead: SavedFile | None = None
        # What `late_logs` last went by: first what is quick to compare, and then the rest.
        self._asked: tuple[tuple[int, ...], int] = ((), 0)
        self._answered: tuple[tuple[int, ...], dict[Place, Version], bool] = ((), {}, False)

    def settled(self, manifest: Manifest, earlier: Manifest | None) -> Manifest:
        """Keeps the earlier snapshot's version of a log that has the next save's row, and says which notes are due."""
        versions = self._versions_for(manifest)
        manifest = replace(manifest, may_lack_a_note=self._may_lack_a_note())
        if not versions:
            return replace(manifest, notes={})
        earlier_files = earlier.files if earlier else []
        belonging = {
            (file.writer, file.name): file
            for file in earlier_files
            if _belongs(file, versions.get((file.writer, file.name)))
        }
        work_ns = _latest_new_work(manifest.files, earlier_files)

        def chosen(file: SavedFile) -> SavedFile:
            other = belonging.get((file.writer, file.name), file)
            # No next save will come for a log's last row, if other work has followed that.
            is_ahead = file.role == "log" and file.mtime_ns > work_ns
            return other if is_ahead or file.mtime_ns < other.mtime_ns else file

        files = list(map(chosen, manifest.files))
        self._manifest = replace(manifest, files=files, notes=_records(versions, files))
        return self._manifest

    def late_logs(self, manifest: Manifest) -> list[SavedFile] | None:
        """Lists the logs that have had their turn since this snapshot. Returns None if there is no news of any note."""
        asked, self._asked = self._asked, (manifest.order, self._notes.changes)
        if asked == self._asked:
            return None
        versions = self._versions_for(manifest)
        answered, self._answered = self._answered, (manifest.order, versions, self._may_lack_a_note())
        if answered == self._answered:
            return None
        kept = {(file.writer, file.name): file for file in manifest.files if (file.writer, file.name) in versions}
        late = []
        for (host, name), version in versions.items():
            file, stamp = kept.get((host, name)), version.stamp
            is_behind = stamp and not _belongs(file, version) and (not file or file.mtime_ns < stamp.mtime_ns)
            # A note that is written anew may be half there, until training has gone on.
            may_join = (file.has_its_own_pace or version.is_followed) if file else names.is_log(name)
            if stamp and is_behind and may_join:
                identity = file_id(host, name, stamp.size, stamp.mtime_ns)
                late.append(
                    SavedFile(name, *stamp, host, identity, file.save if file else 0, file.role if file else "log")
                )
        return late

    def look_again(self) -> None:
        """Makes `late_logs` answer once more, since its last answer was not acted on."""
        self._asked, self._answered = ((), 0), ((), {}, False)

    def _may_lack_a_note(self) -> bool:
        return bool(self._lead and self._notes.is_unfollowed_first(self._lead))

    def _versions_for(self, manifest: Manifest) -> dict[Place, Version]:
        if manifest is not self._manifest:
            # One trial's notes could not take the others back with it.
            has_trials = any(record.has_its_own_pace for record in manifest.trials.values())
            self._manifest, self._lead = manifest, None if has_trials else epoch_notes.lead_of(manifest.files)
        return self._notes.versions_for(self._lead) if self._lead else {}


def _latest_new_work(files: Iterable[SavedFile], earlier: Iterable[SavedFile]) -> int:
    """Says when the last new file of the save was written that is no by-product of an evaluation."""
    known = {file.id for file in earlier}
    new = (file for file in files if file.id not in known and file.role == "save")
    return max(
        (file.mtime_ns for file in new if not names.is_best(file.name) and not file.name.endswith(MEDIA)), default=0
    )


def _records(versions: Mapping[Place, Version], files: Iterable[SavedFile]) -> dict[str, NoteRecord]:
    kept = {(file.writer, file.name): file for file in files if (file.writer, file.name) in versions}
    records: dict[str, NoteRecord] = {}
    for (host, name), version in versions.items():
        file = kept.get((host, name))
        if file and version.stamp and file.mtime_ns > version.stamp.mtime_ns:
            # It was proven with these weights, or with later work, on more evidence than its times.
            continue
        is_superseded = file and file.role == "older"
        is_left_out = not file and version.stamp and not names.is_log(name)
        if is_superseded or is_left_out:
            # It is a result, or a marker that the script has deleted again.
            continue
        is_due = not _belongs(file, version) or (name in records and records[name].is_due)
        records[name] = NoteRecord(version.follows, version.precedes, is_due, *version.usual_way)
    return records


def _belongs(file: SavedFile | None, version: Version | None) -> bool:
    return bool(file and version and version.stamp and version.stamp[:2] == (file.size, file.mtime_ns))
