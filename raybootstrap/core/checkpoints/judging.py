"""Looks at the files of a burst for signs that it is not a whole save."""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterable, Mapping

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import final_names
from raybootstrap.core.checkpoints.current_save import CurrentSave
from raybootstrap.core.checkpoints.end_markers import is_sure_marker, missing_end_marker, stale_markers
from raybootstrap.core.checkpoints.habits import Doubt, Habits, Verdict, as_closing
from raybootstrap.core.checkpoints.samples import Sample, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.checkpoints.weights import Weights

# A process that exits has written so little in one go, or not at all.
SMALL_BYTES = 4096
# A save that an error broke off is still closed properly. It is then smaller than the one before.
LEAST_SHARE_OF_BEFORE, SLACK_BYTES = 0.98, 16
TRAINERS_MARKER = re.compile(r"checkpoint-\d+/trainer_state\.json$")


class Judge:
    def __init__(
        self, restored: Iterable[SavedFile], habits: Habits, weights: Weights, pattern_of: Callable[[str], str]
    ) -> None:
        self._habits, self._weights, self._pattern_of = habits, weights, pattern_of
        self.note_proof(list(restored))

    def note_proof(self, files: Collection[SavedFile]) -> None:
        # By pattern: the smallest file.
        saved = sorted((file for file in files if file.role == "save"), key=lambda file: -file.size)
        self._sizes = {self._pattern_of(file.name): file.size for file in saved}
        # Folders like `temp_0.7` that held a whole save, and so only look temporary.
        self._lasting = {names.temporary_folder(file.name) for file in files if not file.has_its_own_pace}

    def verdict(self, save: CurrentSave, samples: Mapping[str, Sample]) -> Verdict:
        burst = save.burst
        torn = [name for host, name in burst if name in samples[host].torn]
        if cut := [name for name in torn if not name.endswith(".json") or names.is_state(name)]:
            return Verdict(Doubt.CUT, f"{cut[0]} is cut short")
        renamed = final_names(burst)
        written = [renamed.get(place, place[1]) for place in burst]
        marker = missing_end_marker(written)
        if marker and (is_sure_marker(marker) or self._habits.knows(self._pattern_of(marker))):
            return Verdict(Doubt.CUT, f"{marker} has not been written")
        # Two saves may have fallen between two samples.
        for (_, stale), _ in stale_markers({place: write.stamp.mtime_ns for place, write in burst.items()}):
            return Verdict(Doubt.CUT, f"{stale} is older than the files that it vouches for")
        if self._weights.are_unproven and not save.state_names:
            return Verdict(Doubt.CUT, "its weights were written at another time, or have been deleted")
        if self._weights.are_only_renamed(burst.values()):
            return Verdict(Doubt.CUT, "its last save has only been renamed, to make way for the next")
        verdict = self._habits.judge(save.counts)
        if verdict.doubt == Doubt.GRAVE and not marker and self._is_a_finished_folder(save):
            verdict = verdict._replace(doubt=Doubt.UNTIL_TRAINING)
        if torn:
            # An error that the script catches may break off the same JSON in every save.
            verdict = max(verdict, Verdict(Doubt.SLIGHT if save.state_names else Doubt.CUT, f"{torn[0]} is cut short"))
        if marker and not self._knows_folder(names.folder_name(marker), written):
            verdict = max(verdict, Verdict(Doubt.GRAVE, f"{marker} has not been written"))
        closing = save.shape[-1] if save.repeated_notes and not save.state_names else ()
        if notes := [name for _, name in save.repeated_notes if self._closes_its_first_save(name, closing)]:
            verdict = max(verdict, Verdict(Doubt.SLIGHT, f"{notes[0]} may be of the next save"))
        if drafts := [name for name in written if self._is_draft(name)]:
            verdict = max(verdict, Verdict(Doubt.GRAVE, f"{drafts[0]} has not got its final name"))
        return verdict

    def is_usual(self, save: CurrentSave) -> bool:
        return all(self._habits.knows(self._pattern_of(name)) for _, name in save.burst)

    def has_shrunk(self, write: Write) -> bool:
        before = self._sizes.get(self._pattern_of(write.place[1]), 0)
        return write.stamp.size < LEAST_SHARE_OF_BEFORE * before - SLACK_BYTES

    def is_lone_file(self, save: CurrentSave, samples: Mapping[str, Sample], has_exited: bool) -> bool:
        """Whether the burst is one file, whose format or size shows that it is whole."""
        [name, *others] = {name for _, name in save.burst}
        writers = [host for host, _ in save.burst]
        is_small = has_exited and all(0 < write.stamp.size <= SMALL_BYTES for write in save.burst.values())
        if others or not (is_small or all(name in samples[host].whole for host in writers)):
            return False
        if any(map(self.has_shrunk, save.burst.values())):
            return False
        if self.is_usual(save):
            return len(writers) == 1
        by_rank_0 = writers == list(samples)[:1]
        if by_rank_0 and names.is_named_as_whole_save(name):
            return True
        return has_exited and names.could_be_whole_save(name) and (by_rank_0 or not save.state_names)

    def _is_a_finished_folder(self, save: CurrentSave) -> bool:
        """Whether the Trainer has finished a save that has other kinds of file, as that of a later stage may."""
        has_marker = any(
            TRAINERS_MARKER.search(name) and not write.was_there for (_, name), write in save.burst.items()
        )
        has_new_weights = not all(self._habits.knows(self._pattern_of(name)) for name in save.state_names)
        has_all_pieces = all(count >= self._habits.usual_count(pattern) for pattern, count in save.counts.items())
        return has_marker and has_new_weights and has_all_pieces

    def _closes_its_first_save(self, note: str, closing: Collection[str]) -> bool:
        """Whether it follows the weights, and in earlier saves came only before them."""
        pattern = self._pattern_of(note)
        is_new = as_closing(pattern) in closing and not self._habits.has_proven(as_closing(pattern))
        return is_new and self._habits.has_come_with_weights(pattern)

    def _is_draft(self, name: str) -> bool:
        folder = names.temporary_folder(name)
        return names.is_temporary(name[len(folder) :] if folder in self._lasting else name)

    def _knows_folder(self, folder: str, written: Iterable[str]) -> bool:
        in_folder = (name for name in written if names.folder_name(name) == folder)
        return any(self._habits.knows(self._pattern_of(name)) for name in in_folder)
