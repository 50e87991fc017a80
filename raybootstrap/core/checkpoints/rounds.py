"""Holds a snapshot back while a job is part of the way through writing over numbered files, like `w2.pt` and `w3.pt`.

They are slots that each hold a save, or the pieces of one: a thread that writes pieces while training goes on looks
just like slots. To wait for the whole round costs a restart of slots some minutes, but not to wait would mix pieces.
"""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import Contents
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS, as_pieces, may_be_a_slow_save
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Write


class _Round(NamedTuple):
    began: float
    written: set[Place]
    awaited: set[Place]


class Rounds:
    def __init__(self, kind_of: Callable[[str], Kind], contents: Contents) -> None:
        self._kind_of, self._contents = kind_of, contents
        # By host and pattern.
        self._rounds: dict[tuple[str, str], _Round] = {}
        # Those that have begun none in this sample. Looking again for each of many files would be slow.
        self._without_a_round: set[tuple[str, str]] = set()

    @property
    def lacking(self) -> str:
        """Returns a pattern of which only some files have been written over."""
        return next((as_pieces(pattern) for _, pattern in self._rounds), "")

    def are_continued_by(self, writes: Iterable[Write]) -> bool:
        places = {write.place for write in writes} if self._rounds else set()
        return any(not places.isdisjoint(one.awaited) for one in self._rounds.values())

    def note_sample(self, now: float) -> None:
        self._without_a_round.clear()
        self._rounds = {key: one for key, one in self._rounds.items() if now - one.began < LONGEST_SAVE_SECONDS}

    def note_write(self, write: Write) -> None:
        """Takes a write of weights, before it is applied to the contents."""
        kind = self._kind_of(write.place[1])
        key = (write.place[0], kind.pattern)
        if one := self._rounds.get(key):
            is_over = write.was_finished and write.place in one.written
            one.written.add(write.place)
            one.awaited.discard(write.place)
            if is_over or not one.awaited:
                del self._rounds[key]
        elif write.was_finished and kind.steps and not kind.is_labelled and key not in self._without_a_round:
            if awaited := self._awaited_after(write.place, kind):
                self._rounds[key] = _Round(write.at, {write.place}, awaited)
            else:
                self._without_a_round.add(key)

    def note_deleted(self, place: Place) -> None:
        for one in self._rounds.values():
            one.awaited.discard(place)
        self._rounds = {key: one for key, one in self._rounds.items() if one.awaited}

    def _awaited_after(self, first: Place, kind: Kind) -> set[Place]:
        """Returns the other files of its pattern, if it is the oldest of them and they may be one save."""
        own = [file for file in self._contents if file.writer == first[0] and not file.has_its_own_pace]
        alike = [file for file in own if self._kind_of(file.name).pattern == kind.pattern]
        if len(alike) < 2 or min(alike, key=lambda file: file.mtime_ns).name != first[1]:
            return set()
        # With `optim_2.pt` beside it, `model_2.pt` is a save by itself.
        twins = [file.name for file in own if self._kind_of(file.name).steps == kind.steps]
        has_a_companion = len(twins) > 1 and any(names.COMPANION.search(names.base_name(name)) for name in twins)
        if has_a_companion or not may_be_a_slow_save(alike):
            return set()
        return {(file.writer, file.name) for file in alike} - {first}
