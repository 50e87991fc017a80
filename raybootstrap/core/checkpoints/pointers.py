"""Keeps a file like `latest` in agreement with the snapshot that has it.

After an async save, a script may move it only as it begins the next. Until then it resumes from the save before.
"""

from __future__ import annotations

import re
from typing import Callable, Iterable, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.snapshots import SavedFile

# A longer file is no pointer.
MOST_BYTES = 256


def step_named_by(text: str) -> float | None:
    numbers = re.findall(r"\d+", names.base_name(text.strip().rstrip("/")))
    return float(numbers[-1]) if numbers else None


def files_of_step(files: Iterable[SavedFile], step: float | None, kind_of: Callable[[str], Kind]) -> set[SavedFile]:
    """Returns nothing unless weights are among them."""
    saved = (file for file in files if not file.has_its_own_pace)
    found = {file for file in saved if (steps := kind_of(file.name).steps) and float(steps[-1]) == step}
    return found if any(names.is_state(file.name, file.size) for file in found) else set()


def as_the_newest(files: Sequence[SavedFile], named: set[SavedFile]) -> list[SavedFile]:
    """Makes a restart need the named files, so that every host gets them."""
    newest = max(file.save for file in files) + 1
    return [file._replace(save=newest, role="save") if file in named else file for file in files]


def in_agreement(
    files: list[SavedFile], pointer: SavedFile, text: str, kind_of: Callable[[str], Kind]
) -> list[SavedFile]:
    """Returns the snapshot's files with the pointer as it is now, if it names one of their saves."""
    if not (named := files_of_step(files, step_named_by(text), kind_of)):
        return files
    if any(file.role == "older" for file in named):
        files = as_the_newest(files, named)
    if any(file.id == pointer.id for file in files):
        return files
    others = (file for file in files if (file.writer, file.name) != (pointer.writer, pointer.name))
    return [*others, pointer._replace(save=max(file.save for file in named))]
