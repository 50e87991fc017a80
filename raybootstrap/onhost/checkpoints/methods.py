"""Chooses whether each file of a snapshot is copied, linked or left, by what the job has done to its earlier saves."""

from __future__ import annotations

from typing import Iterable, Sequence

from raybootstrap.core.checkpoints import ahead, names, streams
from raybootstrap.core.checkpoints.job_tracker import JobTracker
from raybootstrap.core.checkpoints.news import is_state
from raybootstrap.core.checkpoints.snapshots import Hazards, SavedFile
from raybootstrap.onhost.checkpoints import copies
from raybootstrap.onhost.checkpoints.freezing import Method
from raybootstrap.onhost.checkpoints.holders import Holders, Ledger


class Methods:
    def __init__(self, holders: Holders, ledger: Ledger, tracker: JobTracker, ranks: int) -> None:
        self._holders, self._ledger, self._tracker, self._ranks = holders, ledger, tracker, ranks
        restored = ledger.current.files if ledger.current else []
        # A script that makes a folder for each run gives a new number to a file that it then saves in place.
        self._restored = {file.id for file in restored}
        known = ledger.current.hazards if ledger.current else Hazards()
        self._rewritten, self._replaced = set(known.rewritten), set(known.replaced)
        self._has_deleted_early = known.deletes_early
        # A loop may begin by saving the step that it has resumed from. The Trainer does not.
        self._may_rewrite_its_only_save = not any(
            file.role == "older" or file.name.endswith("trainer_state.json") for file in restored
        )

    @property
    def hazards(self) -> Hazards:
        return Hazards(tuple(sorted(self._rewritten)), tuple(sorted(self._replaced)), self._deletes_early)

    @property
    def _deletes_early(self) -> bool:
        self._has_deleted_early |= self._tracker.deletes_before_saving
        return self._has_deleted_early

    def choose(self, files: Sequence[SavedFile], leaves: bool) -> dict[str, Method]:
        """A hard link will do only if files of its series are written once."""
        before = self._ledger.current.files if self._ledger.current and files else []
        earlier = {(file.writer, file.name): file.id for file in before}
        ids = {file.id for file in files}
        others = (file for file in before if file.id not in ids and file.id not in self._restored)
        series = {self._pattern(file) for file in others if not file.has_its_own_pace}
        self._rewritten.update(
            self._pattern(file) for file in files if earlier.get((file.writer, file.name), file.id) != file.id
        )
        methods: dict[str, Method] = {}
        shared = {host for group in self._holders.groups if self._holders.is_shared(group[0]) for host in group}
        for file in files:
            is_shared = file.writer in shared
            if self._tracker.source_of(file) or file.role == "report" or self._is_a_table_of_epochs(file):
                methods[file.id] = "copy"
            elif leaves or (is_shared and self._lasts_where_it_lies(file)):
                methods[file.id] = "leave"
            elif file.role != "log" and (series or is_shared) and self._is_written_once(file, series, is_shared):
                methods[file.id] = self._way_to_share(file, series) if is_shared else "link"
            else:
                methods[file.id] = "copy"
        return methods

    def note_replaced(self, files: Iterable[SavedFile]) -> None:
        """Takes the next snapshot's files, and looks whether the links to their last versions have outlasted them."""
        if uncopied := self._uncopied():
            new = {file.name: file.id for file in files}
            gone = [file for file in uncopied if new.get(file.name, file.id) != file.id]
            self._replaced.update(map(self._pattern, self._still_kept(gone)))

    def exposed(self) -> list[SavedFile]:
        """Lists the newest snapshot's weights that the job's next save would destroy."""
        deletes_early = self._deletes_early
        if not deletes_early and not self._rewritten:
            return []
        at_risk = [file for file in self._uncopied() if deletes_early or self._pattern(file) in self._rewritten]
        overwritten = self._rewritten - self._replaced
        linked = self._still_kept([file for file in at_risk if self._pattern(file) not in overwritten])
        spared = {file.id for file in linked}
        return [file for file in at_risk if file.id not in spared]

    def _uncopied(self) -> list[SavedFile]:
        """Lists the newest weights that have no copy, where no second host will take one."""
        current, holders = self._ledger.current, self._holders
        if not current or not (holders.is_alone or holders.is_on_shared_storage):
            return []
        counts = self._ledger.count_holders(current.needed)
        uncopied = (file for file in current.needed if not file.target and not (file.sha256 and counts[file.id]))
        return [file for file in uncopied if is_state(file) and not self._tracker.is_written_once(file.name)]

    def _still_kept(self, files: Sequence[SavedFile]) -> list[SavedFile]:
        ids = self._holders.select(files[0].writer, copies.kept, files) if files else set()
        return [file for file in files if file.id in ids]

    def _is_a_table_of_epochs(self, file: SavedFile) -> bool:
        """A restore may have to take such a log back, if the script reads it."""
        return file.role == "log" and self._tracker.notes.may_keep_pace((file.writer, file.name))

    def _lasts_where_it_lies(self, file: SavedFile) -> bool:
        """Whether a file on shared storage needs no copy. A restore knows other logs only by their copies."""
        if file.role == "log":
            # A restore takes a list of stages back to its size in the snapshot.
            return (names.is_log(file.name) and not ahead.lists_stages(file.name)) or bool(streams.item_of(file.name))
        return file.role == "older" or self._tracker.is_written_once(file.name)

    def _is_written_once(self, file: SavedFile, series: set[str], is_shared: bool) -> bool:
        kind = self._kind(file)
        if not kind.steps or kind.pattern in self._rewritten:
            return False
        if file.id in self._restored and self._may_rewrite_its_only_save:
            return False
        folder = names.base_name(names.step_folder(file.name) or "")
        # A script may save several times in one epoch, but only once in a step.
        is_of_one_step = bool(folder) and not folder.startswith("epoch")
        return kind.pattern in series or (is_shared and is_of_one_step)

    def _way_to_share(self, file: SavedFile, series: set[str]) -> Method:
        """A save that gets no links needs a copy, until the job is seen to keep each save while it writes the next."""
        return "share" if self._pattern(file) in series and not self._deletes_early else "share-or-copy"

    def _pattern(self, file: SavedFile) -> str:
        return self._kind(file).pattern

    def _kind(self, file: SavedFile) -> names.Kind:
        return names.kind_of(self._tracker.name_as_judged(file.name), self._ranks)
