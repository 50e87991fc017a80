"""Where in a shared `--cwd` a job writes, going by its claims. Nothing else there is looked at, copied or moved."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Callable, Collection

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.kinds import MOST_PIECES
from raybootstrap.core.checkpoints.samples import Listing

# The runs of a sweep may all write one lock or database, so no run may take it back in time.
COMMON_FILE = re.compile(r"\.(lock|db|sqlite3?)(-(wal|shm|journal))?$")


class Footprint:
    def __init__(self, is_left_out: Callable[[str], bool]) -> None:
        self._is_left_out, self._claims_seen = is_left_out, 0
        # The base names of its files, by folder. The top is "".
        self.files: dict[str, set[str]] = {}
        # The folders that it has made, and those of its steps.
        self.folders: set[str] = set()

    def update(self, claims: Collection[str]) -> None:
        """`claims` only grows."""
        new = list(itertools.islice(claims, self._claims_seen, None))
        # A shell may give a draft its final name, which nothing then claims.
        for claim in [*new, *map(names.without_temporary_mark, filter(names.is_temporary, new))]:
            folder, base = names.folder_name(claim), names.base_name(claim)
            parts = claim.split("/")
            if any(self._is_left_out("/".join(parts[:depth])) for depth in range(1, len(parts) + 1)):
                continue
            files = self.files.setdefault(folder, set())
            if not base:
                self.folders.add(folder)
            elif base != "." and not COMMON_FILE.search(base):
                files.add(base)
            if base != "." and (step_folder := names.step_folder(claim)):
                self.folders.add(step_folder)
        self._claims_seen = len(claims)

    def has_all_of(self, folder: str, claims: Collection[str]) -> bool:
        """Whether it is a step's folder that the job has made. Compiled code may write the files in that."""
        step_folder = names.step_folder(f"{folder}/")
        return bool(step_folder) and f"{step_folder}/" in claims


def of_a_cut_save(leftovers: Listing) -> Listing:
    """Picks what a script might load as a save, from the files that no snapshot has.

    The rest are results, which need not be made again where every host can reach them.
    """
    state = [name for name, stamp in leftovers.items() if names.is_state(name, stamp.size)]
    state = [name for name in state if not streams.item_of(name)]
    counts = Counter(map(_place_of, state))
    weights = {name for name in state if counts[_place_of(name)] <= MOST_PIECES or _is_named_as_a_piece(name)}
    folders = set(map(names.folder_name, weights))

    def is_of_a_save(name: str) -> bool:
        is_beside_weights = names.folder_name(name) in folders and not streams.item_of(name)
        return name in weights or is_beside_weights or _is_named_as_a_piece(name)

    return {name: stamp for name, stamp in leftovers.items() if is_of_a_save(name)}


def _place_of(name: str) -> str:
    return re.sub(r"\d+", "", names.folder_name(name))


def _is_named_as_a_piece(name: str) -> bool:
    base = names.base_name(name).lower()
    is_named_so = names.SAVE_WORD.search(base) or streams.PIECE.fullmatch(base)
    return bool(is_named_so or names.step_folder(name) or streams.SAVE_FOLDER.search(names.folder_name(name)))
