"""Finds the saves that are not whole among the files that an earlier job has left. Nobody saw those being written."""

from __future__ import annotations

import re
from collections import Counter
from typing import Callable, Collection, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import end_markers, habits, names, pointers
from raybootstrap.core.checkpoints.left_mixtures import are_apart, mixture_in
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import is_of_an_evaluation
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape

# A note may be written so long before the weights that it tells of.
NOTE_LEAD_NS = 10 * 10**9
# Formats of weights whose content does not show whether they are whole.
BINARY = re.compile(r"\.(bin|msgpack|h5|keras|nemo|pdparams|pdopt|zip|joblib|pickle|flax|eqx)$")


class CutSave(Exception):
    """The job's last save is not whole, and there is none to go back to."""


class LeftSaves:
    """Takes the files of one trial, or of a whole job, without logs and results."""

    def __init__(self, files: Iterable[SavedFile], kind_of: Callable[[str], Kind]) -> None:
        self._kind_of = kind_of
        self._in_place: list[SavedFile] = []
        # By run and step: folds and stages count the same steps again.
        self._by_step: dict[tuple[str, str], list[SavedFile]] = {}
        latest: dict[str, list[SavedFile]] = {}
        files = sorted(files, key=lambda file: file.mtime_ns)
        places = _places_of_steps(kind_of(file.name) for file in files)
        for file in files:
            if not (kind := kind_of(file.name)).steps:
                self._in_place.append(file)
                continue
            *epochs, step = names.labelled_steps(file.name) or [kind.steps[places[kind.pattern]]]
            key = ("/".join([_run_of(file.name, kind), *epochs]), step)
            # One save may fill several folders, like `models` and `optimizers`.
            if key in self._by_step or step not in latest or are_apart(latest[step][-1], file):
                latest[step] = self._by_step.setdefault(key, [])
            latest[step].append(file)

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
            if is_in_a_folder and (lacks_weights or end_markers.missing_end_marker([file.name for file in save])):
                del self._by_step[step]

    def drop_cut(self, torn: Collection[Place], ranks: int, pointer_texts: Mapping[Place, str]) -> None:
        """For a job that did not succeed: drops its latest saves until one is whole. Raises CutSave.

        `ranks` is 0 for a driver.
        """
        first_fault, extras, dropped = "", self._extras(), []
        for save in (self._in_place, *self._by_step.values()):
            save[:] = [file for file in save if file not in extras or not _is_cut(file, torn)]
        while with_weights := [step for step, save in self._by_step.items() if self._weights(save)]:
            step = max(with_weights, key=lambda step: self._saved_at(self._by_step[step]))
            earlier = [self._by_step[other] for other in with_weights if other != step]
            if not (fault := self._fault_of(self._by_step[step], earlier, torn)):
                break
            first_fault = first_fault or fault
            dropped += self._by_step.pop(step)
        if dropped and (ahead := self._ahead_of_the_weights(dropped, pointer_texts)):
            raise CutSave(f"{first_fault}, and {ahead}")
        needed = sorted((file for file in self.files if file not in extras), key=lambda file: file.mtime_ns)
        weights = (file for file in self._in_place if names.is_state(file.name, file.size))
        fault = _first_cut(weights, torn) or mixture_in(needed, self._kind_of, ranks)
        if fault := fault or ("" if self._weights(self.files) else first_fault):
            raise CutSave(fault)

    def _extras(self) -> set[SavedFile]:
        """Finds the drafts and best models that a script resumes without."""
        drafts = {file for file in self._in_place if names.is_temporary(file.name)}
        weights = [file for file in self.files if names.is_state(file.name, file.size) and file not in drafts]
        # The whole run may be named `best`, or save nothing else.
        usual = min((file.name.lower().count("best") for file in weights), default=0)
        return drafts | {file for file in weights if file.name.lower().count("best") > usual}

    def _fault_of(self, save: list[SavedFile], earlier: list[list[SavedFile]], torn: Collection[Place]) -> str:
        if cut := _first_cut(save, torn):
            return cut
        written = self._weights(save)
        alike = [other for other in earlier if not written.keys().isdisjoint(self._weights(other))][-2:]
        marker = end_markers.missing_end_marker([file.name for file in save])
        had = {names.base_name(file.name) for other in alike for file in other}
        if marker and (end_markers.is_sure_marker(marker) or names.base_name(marker) in had):
            return f"{marker} is missing"
        if len(alike) == 2 and (notes := (self._notes(alike[0]) & self._notes(alike[1])) - self._notes(save)):
            return f"{save[-1].name} is of a save that lacks {min(notes)}"
        shapes: list[Shape] = [[dict(self._weights(other))] for other in alike]
        verdict = habits.Habits(shapes, {key for (burst,) in shapes for key in burst}, False).judge(written)
        # What follows an evaluation may come with some saves only.
        is_lacking = verdict.doubt not in (habits.Doubt.NONE, habits.Doubt.UNTIL_TRAINING, habits.Doubt.UNTIL_A_STEP)
        return f"{save[-1].name} is of a save that is not whole: {verdict.why}" if is_lacking else ""

    def _saved_at(self, save: Iterable[SavedFile]) -> int:
        """An evaluation may add its results to an older save at any time."""
        return max((file.mtime_ns for file in save if _is_weights(file)), default=0)

    def _ahead_of_the_weights(self, dropped: Sequence[SavedFile], pointer_texts: Mapping[Place, str]) -> str:
        """Finds a note of progress, or a file like `latest`, that is of a save which has been dropped."""
        began = min(file.mtime_ns for file in dropped)
        kept = max(map(self._saved_at, self._by_step.values()), default=0)
        since = max(began - NOTE_LEAD_NS, (kept + began) // 2)
        for file in self._in_place if kept else ():
            if (text := pointer_texts.get((file.writer, file.name))) is not None:
                is_ahead = bool(pointers.named_files(dropped, file.name, text, self._kind_of))
            else:
                is_ahead = end_markers.may_close_a_save(file.name) and file.mtime_ns > since
            if is_ahead:
                return f"{file.name} on {file.writer} already tells of that save"
        return ""

    def _notes(self, save: Iterable[SavedFile]) -> set[str]:
        patterns = {self._kind_of(file.name).pattern for file in save}
        return set(filter(end_markers.may_close_a_save, patterns))

    def _weights(self, files: Iterable[SavedFile]) -> Counter[str]:
        """Counts them by pattern."""
        found = {file.name for file in files if _is_weights(file)}
        return Counter(self._kind_of(name).pattern for name in found)


def _is_weights(file: SavedFile) -> bool:
    return names.is_state(file.name, file.size) and not is_of_an_evaluation(file.name)


def _places_of_steps(kinds: Iterable[Kind]) -> dict[str, int]:
    """Says for each pattern which of its numbers is the step, unlike the last in `model_300.h5`."""
    steps: dict[str, list[tuple[str, ...]]] = {}
    for kind in (kind for kind in kinds if kind.steps):
        steps.setdefault(kind.pattern, []).append(kind.steps)
    places = {}
    for pattern, found in steps.items():
        # A score changes too, and has a fraction.
        ranking = [("." not in values[0], len(set(values)), float(values[-1])) for values in zip(*found)]
        places[pattern] = ranking.index(max(ranking))
    return places


def _run_of(name: str, kind: Kind) -> str:
    """Returns the folder that has the numbered saves."""
    depth = kind.pattern.count("/", 0, kind.pattern.rindex("#"))
    return "/".join(name.split("/")[:depth])


def _first_cut(files: Iterable[SavedFile], torn: Collection[Place]) -> str:
    return next((f"{file.name} on {file.writer} was cut short" for file in files if _is_cut(file, torn)), "")


def _is_cut(file: SavedFile, torn: Collection[Place]) -> bool:
    is_empty = not file.size and not file.target and BINARY.search(file.name) and names.is_checkpoint(file.name)
    return (file.writer, file.name) in torn or bool(is_empty)
