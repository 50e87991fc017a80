"""Finds the lines by which a list of finished work, like `done.txt`, is ahead of the results that a restore leaves."""

from __future__ import annotations

import os
import re
from typing import Collection, Iterable

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.snapshots import SavedFile

MOST_BYTES_A_LINE, LEAST_RESULTS = 4096, 3
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def sizes_in(files: Collection[SavedFile], share: Iterable[SavedFile]) -> dict[str, int]:
    """Maps a host's lists to their sizes in a snapshot with these files, if that is one of results."""
    lists = {file.name: file.size for file in share if file.role == "log" and names.may_be_a_list(file.name)}
    work = [file.name for file in files if not file.has_its_own_pace] if lists else []
    results = [name for name in results_among(work, ()) if not name.endswith(streams.MEDIA)]
    return lists if len(results) >= LEAST_RESULTS else {}


def can_go_back(path: str, size: int) -> bool:
    """Whether it has gained whole lines, and fewer than it had. More would be work that no result goes with."""
    with open(path, "rb") as file:
        return size < os.fstat(file.fileno()).st_size <= 2 * size and os.pread(file.fileno(), 1, size - 1) == b"\n"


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
