"""Where in a shared `--cwd` a job writes, going by its claims. Nothing else there is looked at, copied or moved."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Callable, Collection, Sequence

from raybootstrap.core.checkpoints import names, streams, trial_names
from raybootstrap.core.checkpoints.kinds import MOST_PIECES, as_pieces
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest, Shape

# The runs of a sweep may all write one lock or database, so no run may take it back in time.
COMMON_FILE = re.compile(r"\.(lock|db|sqlite3?)(-(wal|shm|journal))?$")
# Files that no snapshot has, and that came within this time, may be a first save. Results take longer.
FIRST_SAVE_NS = 60 * 10**9
EXPORT_FOLDER = re.compile(r"final|export|merged|best")


class Footprint:
    def __init__(self, is_left_out: Callable[[str], bool]) -> None:
        self._is_left_out, self._claims_seen = is_left_out, 0
        # The base names of its files, by folder. The top is "".
        self.files: dict[str, set[str]] = {}
        # The folders that it has made, and those of its steps.
        self.folders: set[str] = set()
        # The step folders in which it has saved weights, by how their names begin, and the folders that hold those.
        self._series: dict[str, set[str]] = {}
        self.parents_of_saves: set[str] = set()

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
                if names.is_state(claim):
                    self._series.setdefault(_series_of(claim), set()).add(step_folder)
                    self.parents_of_saves.add(names.folder_name(step_folder))
        self._claims_seen = len(claims)

    def has_all_of(self, folder: str) -> bool:
        """Whether it is a step's folder, in a series of the job's saves. Compiled code may write the files in that."""
        known = self._series.get(_series_of(f"{folder}/"), ())
        # One alone, like `epoch10`, may be a run of a sweep.
        return len(known) > 1 or names.step_folder(f"{folder}/") in known


def _series_of(name: str) -> str:
    return (names.step_folder(name) or "").rstrip("0123456789")


def of_a_cut_save(leftovers: Listing, saved: Collection[str], torn: Collection[str], ahead: Collection[str]) -> Listing:
    """Picks what a script might load as a save, from the files that no snapshot has. `saved` are the snapshot's.

    The rest are results, which need not be made again where every host can reach them.
    `ahead` are the notes that came after weights which go back.
    """
    files = {name: stamp for name, stamp in leftovers.items() if not streams.item_of(name)}
    numbered = {_shape(name) for name in saved if names.kind_of(name, 1).steps}
    weights = _weights_among(files, numbered, has_saved=any(map(names.is_state, saved)))
    places = {_shape(names.folder_name(name)) for name in saved if names.is_checkpoint(name)}
    series = {_series_of(name) for name in [*weights, *filter(names.is_state, saved)]} - {""}
    counts = Counter(_shape(names.folder_name(name)) for name in files.keys() - weights)

    def is_of_the_save(name: str) -> bool:
        # A note of the job's progress must not stay ahead of the weights.
        place = _shape(names.folder_name(name))
        is_a_note = (name in ahead or bool(weights)) and counts[place] <= MOST_PIECES
        is_of_a_step = _series_of(name) in series or (place in places and _shape(name) in numbered)
        return name in weights or is_a_note or is_of_a_step

    return {
        name: stamp for name, stamp in leftovers.items() if name in torn or (name in files and is_of_the_save(name))
    }


def folders_of_a_cut_save(folders: Listing, removed: Collection[str], saved: Collection[str]) -> Listing:
    """Picks those that may go once empty. Other jobs may count on the rest, like `out` before a first save."""
    has_saved = any(map(names.is_checkpoint, saved))
    exports = {names.folder_name(name) for name in removed if names.is_checkpoint(name)}
    exports = {folder for folder in exports if has_saved or EXPORT_FOLDER.search(names.base_name(folder).lower())}
    return {name: stamp for name, stamp in folders.items() if name in exports or re.search(r"\d", name)}


def _weights_among(files: Listing, numbered: Collection[str], has_saved: bool) -> set[str]:
    state = {name: stamp for name, stamp in files.items() if names.is_state(name, stamp.size)}
    times = [stamp.mtime_ns for stamp in state.values() if not stamp.target]
    may_be_the_first = bool(times) and not has_saved and max(times) - min(times) < FIRST_SAVE_NS
    counts = Counter(_shape(names.folder_name(name)) for name in state)

    def is_named_so(name: str) -> bool:
        base, folder = names.base_name(name).lower(), names.folder_name(name)
        if names.SURE_SAVE_WORD.search(base) or streams.PIECE.fullmatch(base) or _shape(name) in numbered:
            return True
        if names.step_folder(name) or streams.SAVE_FOLDER.search(folder):
            return True
        if may_be_the_first and (re.search(r"\d", name) or names.SAVE_WORD.search(base)):
            return True
        return bool(names.WEIGHTS_SUFFIX.search(base)) and ("shard" in base or counts[_shape(folder)] <= MOST_PIECES)

    return set(filter(is_named_so, state))


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def notes_apart_from(manifest: Manifest, touched: Collection[str]) -> set[str]:
    """Names the files that the latest save did not write, and that a restore should leave as they are.

    Other jobs may write them too, as with a sweep's results. `touched` are those that somebody else has changed.
    """
    habits = {key: record.habits for key, record in manifest.trials.items()}
    latest = {key: _latest_patterns(shapes) for key, shapes in {**habits, "": manifest.habits}.items()}

    def is_in_the_latest(name: str) -> bool:
        key = trial_names.judge_of(manifest, name)
        kind = names.kind_of(names.without_temporary_mark(trial_names.within(key, name)), 1)
        return as_pieces(kind.pattern) in latest[key]

    others = (file for file in manifest.needed if not is_in_the_latest(file.name))
    return {
        file.name
        for file in others
        if file.role == "report"
        or (
            (file.name in touched or not names.is_state(file.name, file.size))
            and not names.SURE_SAVE_WORD.search(file.name.lower())
        )
    }


def _latest_patterns(habits: Sequence[Shape]) -> set[str]:
    return {as_pieces(pattern) for shape in habits[-1:] for burst in shape for pattern in burst}
