"""Finds the lines by which a list of finished work, like `done.txt`, names results that a restore has set aside.

It serves where a list can't go back to a snapshot's version: before the first snapshot, and in a shared `--cwd`.
"""

from __future__ import annotations

import os
import re
from typing import Collection

from raybootstrap.core.checkpoints import names

MOST_BYTES_A_LINE = 4096
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def results_among(removed: Collection[str], staying: Collection[str]) -> list[str]:
    """A job that has a checkpoint resumes from that. Its lines of metrics have the same numbers, and list nothing."""
    saves = {NUMBER.sub("", name) for name in [*removed, *staying] if names.is_checkpoint(name)}
    if any(names.SURE_SAVE_WORD.search(name.lower()) for name in saves):
        return []
    # Results may be saved by torch too.
    return [name for name in removed if saves <= {NUMBER.sub("", name)} and not names.is_temporary(name)]


def size_without(path: str, results: Collection[str]) -> int | None:
    """Returns where the first line that names one of the results begins. They came last, with a line for each."""
    if not results:
        return None
    with open(path, "rb") as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(0, end - MOST_BYTES_A_LINE * (len(results) + 1)))
        lines = file.readlines()[-len(results) :]
    stems = {names.base_name(name).partition(".")[0] for name in results}
    numbers = {float(max(found, key=float)) for stem in stems if (found := NUMBER.findall(stem))}
    size = None
    for line in reversed(lines):
        end, text = end - len(line), line.decode(errors="replace")
        if not stems.isdisjoint(re.findall(r"[\w-]+", text)) or not numbers.isdisjoint(
            map(float, NUMBER.findall(text))
        ):
            size = end
    return size
