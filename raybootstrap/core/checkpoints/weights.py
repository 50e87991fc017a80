"""Keeps track of a job's weights and the like, so that small files alone never take the place of a save."""

from __future__ import annotations

from typing import Callable, Collection, Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.samples import Place, Stamp, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# A job that has deleted its weights, and trains for this long without new ones, was not making room for the next.
GONE_SECONDS, SIGNS_OF_TRAINING = 300, 3


class Weights:
    def __init__(self, restored: Iterable[SavedFile], pattern_of: Callable[[str], str], needs_every_rank: bool) -> None:
        self._pattern_of, self._needs_every_rank = pattern_of, needs_every_rank
        files = [file for file in restored if not file.has_its_own_pace]
        state = [file for file in files if names.is_state(file.name, file.size)]
        kinds = {(pattern_of(file.name), names.is_text(file.name, file.size)): file for file in state}
        # The patterns of its binary weights, beside which text is only a note.
        self._binary = {pattern for (pattern, _), file in kinds.items() if _outranks_text(file.name, file.size)}
        self.patterns = {pattern for (pattern, _), file in kinds.items() if self._includes(file.name, file.size)}
        self._proven_patterns = set(self.patterns)
        self._note_last_save(files)
        # The patterns of those that were written since the last proof, each with its files that are still there.
        self._unproven: dict[str, set[Place]] = {}
        # Files of a whole save that have since lost their names, by which they are known under new ones.
        self._moved: set[tuple[str, Stamp]] = set()
        self._gone: tuple[float, GoingOn] | None = None

    @property
    def are_unproven(self) -> bool:
        return bool(self._unproven)

    @property
    def unproven_names(self) -> list[str]:
        return [name for places in self._unproven.values() for _, name in places]

    @property
    def has_a_checkpoint(self) -> bool:
        """Whether it has binary weights that are named as a save, and not only arrays or a best model."""
        return any(map(names.is_named_as_save, self._binary))

    @property
    def are_gone(self) -> bool:
        return bool(self._gone)

    def include(self, write: Write) -> bool:
        """Whether it is of weights, and not of a note. A job that has no others may keep its state as text."""
        return self._includes(write.place[1], write.stamp.size)

    def _includes(self, name: str, size: int) -> bool:
        return names.is_state(name, size) and not (self._binary and names.is_text(name, size))

    def are_outranked_by(self, write: Write) -> bool:
        """Whether this is the job's first file of binary weights, so that its text so far was only notes."""
        return not self._binary and _outranks_text(write.place[1], write.stamp.size)

    def note_write(self, write: Write) -> None:
        if self.include(write):
            pattern = self._pattern_of(write.place[1])
            self._binary.update([pattern] * _outranks_text(write.place[1], write.stamp.size))
            self.patterns.add(pattern)
            self._unproven.setdefault(pattern, set()).add(write.place)
            self._gone = None

    def note_deleted(self, place: Place) -> None:
        self._unproven.get(self._pattern_of(place[1]), set()).discard(place)

    def note_moved(self, host: str, stamp: Stamp) -> None:
        self._moved.add((host, stamp))

    def note_proof(self, files: Collection[SavedFile]) -> None:
        self._note_last_save(files)
        self._proven_patterns, self._unproven, self._moved = set(self.patterns), {}, set()

    def _note_last_save(self, files: Collection[SavedFile]) -> None:
        self._newest_save = max(self._saves(files), default=0)
        self._is_newest_numbered = self._has_numbered_files_of_the_newest(files)

    def forget_scratch_files(self, was_in_a_save: Callable[[str], bool]) -> bool:
        """Forgets the kinds of file that have all been deleted, and were in no save. Returns whether there were any."""
        scratch = [pattern for pattern, places in self._unproven.items() if not places]
        scratch = [
            pattern for pattern in scratch if pattern not in self._proven_patterns and not was_in_a_save(pattern)
        ]
        self.forget(scratch)
        return bool(scratch)

    def forget(self, patterns: Iterable[str]) -> None:
        """Drops kinds of file that have turned out to be no part of a save."""
        for pattern in patterns:
            self._unproven.pop(pattern, None)
            self.patterns.discard(pattern)
            self._binary.discard(pattern)
            self._proven_patterns.discard(pattern)

    def rename(self, old: str, new: str) -> None:
        for patterns in (self.patterns, self._proven_patterns, self._binary):
            if old in patterns:
                patterns.remove(old)
                patterns.add(new)
        if old in self._unproven:
            self._unproven[new] = self._unproven.pop(old)

    def are_gone_for_good(self, now: float, signs: Signs) -> bool:
        if not self._gone:
            return False
        since, going_on = self._gone
        going_on.observe(signs)
        return now - since >= GONE_SECONDS and going_on.trained >= SIGNS_OF_TRAINING and not going_on.is_saving

    def forget_deleted(self, files: Iterable[SavedFile]) -> set[str]:
        """Forgets and returns the kinds of which no file is left. A cache may go, and the real save stay."""
        left = [file for file in files if file.role == "save"]
        deleted = self.patterns.difference(self._pattern_of(file.name) for file in left)
        self.forget(deleted)
        self._note_last_save(left)
        self._gone = None
        return deleted

    def note_deletions_done(self, now: float, files: Iterable[SavedFile]) -> None:
        """`files` are those that the job still has."""
        if not self._gone and self.are_missing_from(files):
            self._gone = now, GoingOn(self._needs_every_rank)

    def are_missing_from(self, files: Iterable[SavedFile]) -> bool:
        """Whether the job has deleted its last save, perhaps to make room for the next."""
        return bool(self.patterns) and not any(number >= self._newest_save for number in self._saves(files))

    def lack_the_last_save(self, files: Iterable[SavedFile]) -> bool:
        """Whether none of its numbered weights is left. A pointer like `last_checkpoint` outlasts them."""
        return self._is_newest_numbered and not self._has_numbered_files_of_the_newest(files)

    def are_only_renamed(self, writes: Collection[Write]) -> bool:
        state = [(write.place[0], write.stamp) for write in writes if self.include(write)]
        return bool(state) and self._moved.issuperset(state)

    def _has_numbered_files_of_the_newest(self, files: Iterable[SavedFile]) -> bool:
        numbered = {pattern for pattern in self.patterns if "#" in pattern}
        newest = (file for file in files if file.role == "save" and file.save == self._newest_save)
        return bool(numbered) and any(self._pattern_of(file.name) in numbered for file in newest)

    def _saves(self, files: Iterable[SavedFile]) -> set[int]:
        return {file.save for file in files if file.role == "save" and self._pattern_of(file.name) in self.patterns}


def _outranks_text(name: str, size: int) -> bool:
    """A best model may come only now and then, beside a job's real state."""
    return names.is_state(name, size) and not names.is_text(name, size) and not names.is_best(name)
