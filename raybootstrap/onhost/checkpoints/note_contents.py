"""Reads from a job's small files whether they are only added to, and whether a new one says anything yet."""

from __future__ import annotations

import itertools
import os
import re
from typing import Callable

from raybootstrap.core.checkpoints.epoch_notes import may_be_resumed_from
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.turns import MOST_FILES
from raybootstrap.core.debug import ignoring

TAIL_BYTES, MOST_BLANK_BYTES = 64, 1024


class NoteContents:
    def __init__(self, path_of: Callable[[str], str]) -> None:
        self._path_of = path_of
        # For each small file: its size and last bytes at its last change, and how often in a row it has only grown.
        self._tails: dict[str, tuple[int, bytes, int]] = {}
        self._left_to_examine = MOST_FILES

    @property
    def growing(self) -> list[str]:
        return [name for name, (_, _, times) in self._tails.items() if times > 1]

    def note_change(self, name: str, size: int, is_open: bool) -> None:
        old_size, tail, times = self._tails.get(name, (0, b"", 0))
        with ignoring(OSError, because="it has been deleted"), open(self._path_of(name), "rb") as file:
            has_grown = (
                bool(tail) and size > old_size and os.pread(file.fileno(), len(tail), old_size - len(tail)) == tail
            )
            # A file that one long write makes longer is still open, and its pieces do not end with a line.
            is_line = has_grown and tail.endswith(b"\n")
            times = times + 2 if is_line else times + (not is_open) if has_grown else 0
            self._tails[name] = (size, os.pread(file.fileno(), min(size, TAIL_BYTES), max(0, size - TAIL_BYTES)), times)

    def blank_among(self, new: Listing) -> list[str]:
        """Only a job's first notes matter."""
        small = (name for name, stamp in new.items() if 0 <= stamp.size <= MOST_BLANK_BYTES and not stamp.target)
        notes = list(itertools.islice((name for name in small if may_be_resumed_from(name, 0)), self._left_to_examine))
        self._left_to_examine -= len(notes)
        return [name for name in notes if is_blank(self._path_of(name))]


def is_blank(path: str) -> bool:
    """Whether a note has no number, like a table's heading or `[]`."""
    with ignoring(OSError, because="it has been deleted"), open(path, "rb") as file:
        return not re.search(rb"(?<![\w@-])\d", file.read(MOST_BLANK_BYTES))
    return False
