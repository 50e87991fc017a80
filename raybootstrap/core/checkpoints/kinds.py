"""The kind of each of a job's files: what its name suggests, corrected by how the job writes it."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Write
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape

# Each sample goes through all of a save's files, so a cache that is smaller than the save would never be hit.
CACHED_NAMES, SHARED_KINDS = 1 << 18, 1 << 10
# The time between two saves is at least so many times the longest pause between the pieces of one.
PAUSE_FACTOR = 3
# Until they are rewritten, only so many numbered files, each this soon after the last, may be pieces of one save.
MOST_PIECES, PIECE_SECONDS = 64, 3
# So may those with numbers up to this, like `w2.pt` and `w3.pt`, that come more slowly.
HIGHEST_SLOW_PIECE = 8
# No save takes longer, even from a thread that writes while training goes on.
LONGEST_SAVE_SECONDS = 600


class Kinds:
    def __init__(self, ranks: int, habits: Iterable[Shape], labelled: Iterable[str]) -> None:
        self._ranks = ranks
        # Patterns whose numbers count saves, though they could be ranks or pieces. Alike ones are kept together.
        saved = {pattern for shape in habits for burst in shape for pattern in burst}
        alike = Counter(map(as_pieces, saved))
        of_steps = (pattern for pattern in saved if "#" in pattern and alike[as_pieces(pattern)] == 1)
        self._of_steps = {as_pieces(pattern): {pattern} for pattern in of_steps}
        # Patterns whose numbers look like steps, and have turned out to count the pieces of one save.
        self._of_pieces: set[str] = set()
        # Patterns whose numbers have turned out to be steps, though the names do not say so.
        self.labelled = set(labelled)
        self.of = functools.lru_cache(CACHED_NAMES)(self._of)

    def count_as_pieces(self, pattern: str) -> None:
        self._of_pieces.add(pattern)
        self.of.cache_clear()

    def count_as_labelled(self, patterns: Iterable[str]) -> None:
        self.labelled.update(patterns)
        self.of.cache_clear()

    def count_as_steps(self, pattern: str) -> None:
        self._of_steps.setdefault(as_pieces(pattern), set()).add(pattern)
        self.of.cache_clear()

    def pieces_rewritten_by(self, writes: Iterable[Write], files: Iterable[SavedFile]) -> dict[str, list[SavedFile]]:
        """Finds numbered files that were written close together, and of which one is now being written over.

        It maps each pattern to its files. Slots that are saved in turn are rewritten too, but at an even pace.
        """
        again: dict[tuple[str, str], Write] = {}
        for write in sorted((write for write in writes if write.was_finished), key=lambda write: write.at):
            kind = self.of(write.place[1])
            if kind.steps and not kind.is_labelled:
                again.setdefault((write.place[0], kind.pattern), write)
        alike: dict[tuple[str, str], list[SavedFile]] = {key: [] for key in again}
        for file in files if again else ():
            alike.get((file.writer, self.of(file.name).pattern), []).append(file)
        return {key[1]: found for key, found in alike.items() if _are_pieces(found, again[key])}

    def _of(self, name: str) -> Kind:
        kind = names.kind_of(names.without_temporary_mark(name), self._ranks)
        # Parsing a name is slow, so it is parsed again only if that could give another pattern.
        alike = self._of_steps.get(as_pieces(kind.pattern), set())
        if alike - {kind.pattern} and (stepped := with_most_steps(name)).pattern in alike:
            kind = stepped
        if kind.pattern in self.labelled:
            return _shared(kind._replace(is_labelled=True))
        return _shared(Kind(as_pieces(kind.pattern), (), False) if kind.pattern in self._of_pieces else kind)


@functools.lru_cache(SHARED_KINDS)
def _shared(kind: Kind) -> Kind:
    """Returns one object for all equal kinds, which saves memory for each file."""
    return kind


def with_most_steps(name: str) -> Kind:
    """Returns its kind if no number is ruled out as a step for being small, or for the place where it stands."""
    return names.kind_of(names.without_temporary_mark(name), 1, takes_most_steps=True)


def as_pieces(pattern: str) -> str:
    return pattern.replace("#", "*")


def may_be_pieces(files: list[SavedFile]) -> bool:
    """Takes all the files of one pattern whose number has no label."""
    if not 1 < len(files) <= MOST_PIECES:
        return False
    if _longest_pause_ns(files) < PIECE_SECONDS * 1e9:
        return True
    is_named_as_save = names.SURE_SAVE_WORD.search(names.base_name(files[0].name).lower())
    numbers = (float(number) for file in files for number in with_most_steps(file.name).steps[-1:])
    return (
        not is_named_as_save and all(number <= HIGHEST_SLOW_PIECE for number in numbers) and may_be_a_slow_save(files)
    )


def may_be_a_slow_save(files: list[SavedFile]) -> bool:
    times = [file.mtime_ns for file in files]
    is_quick_enough = max(times) - min(times) < LONGEST_SAVE_SECONDS * 1e9
    return is_quick_enough and not names.is_numbered_as_whole_save(files[0].name)


def _are_pieces(files: list[SavedFile], rewrite: Write) -> bool:
    if len(files) < 2:
        return False
    # A script that saves its last epoch again begins with the newest.
    newest = max(files, key=lambda file: file.mtime_ns)
    has_paused = rewrite.stamp.mtime_ns - newest.mtime_ns > PAUSE_FACTOR * _longest_pause_ns(files)
    return has_paused and newest.name != rewrite.place[1]


def _longest_pause_ns(files: list[SavedFile]) -> int:
    times = sorted(file.mtime_ns for file in files)
    return max(later - earlier for earlier, later in zip(times, times[1:]))
