"""Says by its name which of a job's saves a file would be of. It is for files that the job was not seen to write."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Collection, Iterable, NamedTuple

from raybootstrap.core.checkpoints import names, trial_names
from raybootstrap.core.checkpoints.kinds import CACHED_NAMES, Kinds
from raybootstrap.core.checkpoints.result_names import RESULT, may_be_a_result
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


class SaveName(NamedTuple):
    # Unlike a pattern, it keeps the numbers that name the run: `seed42_step#.pt`.
    series: str
    steps: tuple[float, ...]
    # The outermost folder with a step in its name, or nothing.
    folder: str

    @property
    def save(self) -> str | float | None:
        """Is equal for the files of one numbered save."""
        return self.folder or (self.steps[-1] if self.steps else None)


class SaveNames:
    def __init__(self, manifest: Manifest, is_borrowed: bool, trial: str = "") -> None:
        """`is_borrowed`: other runs may save in the same folder. `trial` is the one whose files the manifest has."""
        known = manifest.trials[trial] if trial else manifest
        kinds = Kinds(len(manifest.hosts), known.habits, known.step_patterns)
        self.kind_of = functools.partial(trial_names.kind_of, trial, kinds=kinds)
        self._is_borrowed = is_borrowed
        first: dict[str, list[str]] = {}
        # By pattern: the places of the numbers that differ among the job's own files.
        self._varying: dict[str, set[int]] = {}
        for file in manifest.files:
            pattern, numbers = self.kind_of(file.name).pattern, [one[2] for one in names.NUMBER.finditer(file.name)]
            pairs = enumerate(zip(first.setdefault(pattern, numbers), numbers))
            self._varying.setdefault(pattern, set()).update(place for place, (one, other) in pairs if one != other)
        self.of = functools.lru_cache(CACHED_NAMES)(self._of)
        self.newest = self._newest_save(manifest)
        writers = {file.writer for file in self.newest if self.is_weights(file)}
        # The host on which a deletion of the newest save counts. Another may only have been short of room.
        self.lead = next((host for host in manifest.hosts if host in writers), "")

    def is_weights(self, file: SavedFile) -> bool:
        """Results are not, though they may have the same formats."""
        if file.has_its_own_pace or not names.is_state(file.name, file.size):
            return False
        is_a_result = may_be_a_result(self.kind_of(file.name).pattern) and not names.is_named_as_save(file.name)
        return not is_a_result and not RESULT.match(names.base_name(file.name).lower())

    def count(self, files: Iterable[SavedFile]) -> Counter[str]:
        """Counts the weights of each series. Hosts' replicas of one file count once."""
        weights = (file for file in files if self.is_weights(file) and not names.is_best(file.name))
        return Counter(self.of(name).series for name, _ in {(file.name, file.sha256) for file in weights})

    def is_like_the_jobs(self, name: str) -> bool:
        return self.kind_of(name).pattern in self._varying

    def _of(self, name: str) -> SaveName:
        pattern, pieces = self.kind_of(name).pattern, names.piece_numbers(name)
        series, steps, folder, end = "", [], "", 0
        for place, (number, mark) in enumerate(zip(names.NUMBER.finditer(name), re.findall(r"[#*]", pattern))):
            is_counted = self._may_count_saves(number, pattern) if mark == "#" else number[2] in pieces
            if not is_counted and place not in self._varying.get(pattern, ()):
                continue
            series, end = series + name[end : number.start(2)] + mark, number.end()
            if mark == "#":
                steps.append(float(number[2]))
                folder = folder or name[: max(0, name.find("/", end))]
        return SaveName(series + name[end:], tuple(steps), folder)

    def _may_count_saves(self, number: re.Match[str], pattern: str) -> bool:
        """Takes a number that is the same in all the job's files, as when it keeps only one save."""
        label = number[1].lower()
        if names.says_step(number.string, number):
            return label != "version"
        if "." in number[2]:
            return bool(names.OF_AN_EVALUATION.search(f"{label}#"))
        # `model_42/` may be named for a seed, and `runs/81234/` for a Slurm job.
        is_of_a_folder = "/" in number.string[number.end() :]
        may_name_a_run = pattern.count("#") > 1 or (self._is_borrowed and is_of_a_folder)
        return not may_name_a_run and (not label or bool(names.STEP_WORD.search(label)))

    def _newest_save(self, manifest: Manifest) -> list[SavedFile]:
        weights = filter(self.is_weights, manifest.saved_files)
        if not (main := max(weights, key=lambda file: (file.save, file.size, file.name), default=None)):
            return []
        save = self.of(main.name).save
        return [file for file in manifest.saved_files if file.save == main.save or self.of(file.name).save == save]


def with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def is_within(name: str, places: Collection[str]) -> bool:
    return bool(places) and any(place in places for place in with_parents(name))
