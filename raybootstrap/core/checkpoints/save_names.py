"""Says by its name which of a job's saves a file would be of. It is for files that the job was not seen to write."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.kinds import CACHED_NAMES, Kinds
from raybootstrap.core.checkpoints.snapshots import Manifest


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
    def __init__(self, manifest: Manifest, is_borrowed: bool) -> None:
        """`is_borrowed`: other runs may save in the same folder."""
        self.kind_of, self._is_borrowed = Kinds(len(manifest.hosts), manifest.habits).of, is_borrowed
        first: dict[str, list[str]] = {}
        # By pattern: the places of the numbers that differ among the job's own files.
        self._varying: dict[str, set[int]] = {}
        for file in manifest.files:
            pattern, numbers = self.kind_of(file.name).pattern, [one[2] for one in names.NUMBER.finditer(file.name)]
            pairs = enumerate(zip(first.setdefault(pattern, numbers), numbers))
            self._varying.setdefault(pattern, set()).update(place for place, (one, other) in pairs if one != other)
        self.of = functools.lru_cache(CACHED_NAMES)(self._of)

    def is_like_the_jobs(self, name: str) -> bool:
        return self.kind_of(name).pattern in self._varying

    def _of(self, name: str) -> SaveName:
        pattern, pieces = self.kind_of(name).pattern, names.piece_numbers(name)
        series, steps, folder, end = "", [], "", 0
        for place, (number, mark) in enumerate(zip(names.NUMBER.finditer(name), re.findall(r"[#*]", pattern))):
            is_counted = self._may_count_saves(number) if mark == "#" else number[2] in pieces
            if not is_counted and place not in self._varying.get(pattern, ()):
                continue
            series, end = series + name[end : number.start(2)] + mark, number.end()
            if mark == "#":
                steps.append(float(number[2]))
                folder = folder or name[: max(0, name.find("/", end))]
        return SaveName(series + name[end:], tuple(steps), folder)

    def _may_count_saves(self, number: re.Match[str]) -> bool:
        label = number[1].lower()
        if not label:
            # `runs/81234/` may be named for a Slurm job.
            return not (self._is_borrowed and "/" in number.string[number.end() :])
        is_a_score = "." in number[2] and bool(names.OF_AN_EVALUATION.search(f"{label}#"))
        return is_a_score or (
            label != "version" and bool(names.STEP_LABEL.search(label) or names.STEP_WORD.search(label))
        )
