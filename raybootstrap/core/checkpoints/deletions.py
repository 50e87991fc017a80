"""Decides which of a snapshot's files go, on all hosts, after a user has deleted some on a few."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.changes import Changes
from raybootstrap.core.checkpoints.save_names import SaveNames, is_within, with_parents
from raybootstrap.core.checkpoints.snapshots import SavedFile


class Deletions:
    def __init__(
        self, saves: SaveNames, files: Sequence[SavedFile], changes: Mapping[str, Changes], has_lead_written: bool
    ) -> None:
        """`has_lead_written`: the user has put new weights on the lead."""
        self._saves, self._files = saves, files
        lead, weights = changes.get(saves.lead, Changes()), list(filter(saves.is_weights, saves.newest))
        # To delete what a cut save has left of a file is not to give up its last whole version.
        led = (file.name for file in weights if file.writer == saves.lead and file.name not in lead.unproven)
        is_rollback = any(is_within(name, lead.deleted) for name in led)
        # Whether the lead has lost all its saves between two attempts, as to a program that uploads and deletes them.
        self.is_swept = is_rollback and lead.is_restart and self._has_lost_the_series(weights, lead.deleted)
        is_rollback &= not self.is_swept
        # By host: a file of the newest save that was deleted there, and comes back.
        self.put_back: dict[str, str] = {}
        for host in changes if not is_rollback and not has_lead_written else ():
            if lost := [file for file in weights if is_within(file.name, changes[host].deleted)]:
                self.put_back[host] = max(lost, key=lambda file: file.writer == host).name
        counted = {host: changes[host].deleted for host in changes if host not in self.put_back}
        self.going = {file for file in files if is_within(file.name, counted.get(file.writer, ()))}
        if is_rollback:
            self.going.update(self._along_with_the_leads(lead.deleted))
            self.going.update(self._partial_saves())

    def _has_lost_the_series(self, newest: Sequence[SavedFile], deleted: Collection[str]) -> bool:
        """A file with no hash is on shared storage, where all hosts have lost it alike, and no copy is left."""
        of, lead = self._saves.of, self._saves.lead
        latest = max(file.save for file in newest if file.writer == lead)
        series = {of(file.name).series for file in newest if file.save == latest and not names.is_best(file.name)}
        alike = (file for file in self._files if file.writer == lead and of(file.name).series in series)
        return all(file.sha256 for file in newest) and all(is_within(file.name, deleted) for file in alike)

    def _along_with_the_leads(self, deleted: Collection[str]) -> list[SavedFile]:
        """Other hosts' files go with their folder, namesake or save."""
        gone = [file for file in self.going if file.writer == self._saves.lead and self._saves.is_weights(file)]
        places = {place for file in gone for place in with_parents(file.name) if place in deleted}
        staying = (file for file in self._files if file.writer == self._saves.lead and file not in self.going)
        saves = set(map(self._save_of, gone)).difference([None], map(self._save_of, staying))
        return [file for file in self._files if is_within(file.name, places) or self._save_of(file) in saves]

    def _partial_saves(self) -> list[SavedFile]:
        """A rollback passes over saves of which some hosts' files were deleted earlier, if one before them is whole."""
        saves = self._saves
        by_save: dict[str | float | None, list[SavedFile]] = {}
        for file in sorted(self._files, key=lambda file: -file.save):
            if file not in self.going and not file.has_its_own_pace and (save := saves.of(file.name).save) is not None:
                by_save.setdefault(save, []).append(file)
        newest = [file for file in saves.newest if saves.of(file.name).steps]
        if any(saves.of(file.name).save in by_save for file in newest if saves.is_weights(file)):
            return []
        partial: list[SavedFile] = []
        expected = saves.count(newest)
        for files in by_save.values():
            found = saves.count(files)
            if not expected - found:
                return partial
            if found.keys() & expected.keys():
                partial += files
        return []

    def _save_of(self, file: SavedFile) -> tuple[int, bool] | None:
        """A file like `last.ckpt` is a save by itself, beside the numbered one."""
        is_of_a_save = self._saves.is_weights(file) and not names.is_best(file.name)
        return (file.save, bool(self._saves.kind_of(file.name).steps)) if is_of_a_save else None
