"""Finds the saves that are not whole among the files that an earlier job has left. Nobody saw those being written."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Collection, Iterable, Sequence

from raybootstrap.core.checkpoints import habits, names
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape

# Files that are further apart are of two saves, unless the later took that long to write at 20 MB/s.
ONE_SAVE_NS, NS_PER_BYTE = 120 * 10**9, 50


class CutSave(Exception):
    """The job's last save is not whole, and there is none to go back to."""


class LeftSaves:
    """Takes the files of one trial, or of a whole job, without logs and results."""

    def __init__(self, files: Iterable[SavedFile], kind_of: Callable[[str], Kind]) -> None:
        self._kind_of = kind_of
        self._in_place: list[SavedFile] = []
        self._by_step: dict[str, list[SavedFile]] = {}
        for file in sorted(files, key=lambda file: file.mtime_ns):
            steps = kind_of(file.name).steps
            (self._by_step.setdefault(steps[-1], []) if steps else self._in_place).append(file)

    @property
    def files(self) -> list[SavedFile]:
        return [*self._in_place, *(file for save in self._by_step.values() for file in save)]

    def drop_deleted(self, lead: str, shapes: Sequence[Shape]) -> None:
        """Drops what the other hosts still have of the saves that the first one, `lead`, has deleted."""
        on_lead = {step for step, save in self._by_step.items() if any(file.writer == lead for file in save)}
        known = [self._weights(self._by_step[step]) for step in self._by_step if step in on_lead][-2:]
        known = known or [Counter(burst) for shape in shapes[-1:] for burst in shape]
        for step in self._by_step.keys() - on_lead:
            save = self._by_step[step]
            folders = {names.folder_name(pattern) for pattern in self._weights(save) if "#" in pattern}
            usual = {pattern for counts in known for pattern in counts if names.folder_name(pattern) in folders}
            is_in_a_folder = any("#" in folder for folder in folders)
            lacks_weights = any(names.is_state(pattern) for pattern in usual - self._weights(save).keys())
            if is_in_a_folder and (lacks_weights or habits.missing_end_marker([file.name for file in save])):
                del self._by_step[step]

    def drop_cut(self, torn: Collection[Place]) -> None:
        """For a job that did not succeed: drops its latest saves until one is whole. Raises CutSave."""
        first_fault = ""
        while with_weights := [step for step, save in self._by_step.items() if self._weights(save)]:
            step = max(with_weights, key=lambda step: self._by_step[step][-1].mtime_ns)
            earlier = [self._by_step[other] for other in with_weights if other != step]
            if not (fault := self._fault_of(self._by_step[step], earlier, torn)):
                break
            first_fault = first_fault or fault
            del self._by_step[step]
        # A script resumes without its best model.
        spoiled = {file for file in self._in_place if (file.writer, file.name) in torn and names.is_best(file.name)}
        self._in_place = [file for file in self._in_place if file not in spoiled]
        if fault := self._fault_in_place(torn) or ("" if self._weights(self.files) else first_fault):
            raise CutSave(fault)

    def _fault_of(self, save: list[SavedFile], earlier: list[list[SavedFile]], torn: Collection[Place]) -> str:
        if cut := next((file for file in save if (file.writer, file.name) in torn), None):
            return f"{cut.name} on {cut.writer} was cut short"
        written = self._weights(save)
        alike = [other for other in earlier if not written.keys().isdisjoint(self._weights(other))][-2:]
        marker = habits.missing_end_marker([file.name for file in save])
        had = {names.base_name(file.name) for other in alike for file in other}
        if marker and (habits.is_sure_marker(marker) or names.base_name(marker) in had):
            return f"{marker} is missing"
        shapes: list[Shape] = [[dict(self._weights(other))] for other in alike]
        verdict = habits.Habits(shapes, {key for (burst,) in shapes for key in burst}, False).judge(written)
        # What follows an evaluation may come with some saves only.
        is_lacking = verdict.doubt not in (habits.Doubt.NONE, habits.Doubt.UNTIL_TRAINING, habits.Doubt.UNTIL_A_STEP)
        return f"{save[-1].name} is of a save that is not whole: {verdict.why}" if is_lacking else ""

    def _fault_in_place(self, torn: Collection[Place]) -> str:
        weights = [file for file in self._in_place if names.is_state(file.name, file.size)]
        if cut := next((file for file in weights if (file.writer, file.name) in torn), None):
            return f"{cut.name} on {cut.writer} was cut short"
        weights = [file for file in weights if not names.is_best(file.name) and not names.is_text(file.name)]
        stale = (file for file in weights if self._is_left_behind(file, weights[-1]))
        if file := next(stale, None):
            return f"{file.name} on {file.writer} is of an earlier save than {weights[-1].name} on {weights[-1].writer}"
        return ""

    def _is_left_behind(self, file: SavedFile, newest: SavedFile) -> bool:
        """Whether it is another shard of the newest file, or the optimizer's state beside it, and much older."""
        if newest.mtime_ns - file.mtime_ns < ONE_SAVE_NS + newest.size * NS_PER_BYTE:
            return False
        is_a_shard = self._kind_of(file.name).pattern == self._kind_of(newest.name).pattern
        is_beside = names.folder_name(file.name) == names.folder_name(newest.name)
        if is_a_shard:
            return bool(names.piece_numbers(file.name))
        is_an_export = "final" in newest.name.lower() or not names.is_checkpoint(newest.name, newest.size)
        return is_beside and not is_an_export and names.base_name(file.name).lower().startswith("optim")

    def _weights(self, files: Iterable[SavedFile]) -> Counter[str]:
        """Counts them by pattern."""
        found = {file.name for file in files if names.is_state(file.name, file.size)}
        return Counter(self._kind_of(name).pattern for name in found)
