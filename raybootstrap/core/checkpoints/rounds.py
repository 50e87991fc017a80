"""Holds a snapshot back while a thread is part of the way through writing over files like `w2.pt` and `w3.pt`.

By their names and times they could as well be slots that each hold a save. They may be the pieces of one only if a
second thread is still at work between them, or a process still saves, while training goes on.
"""

from __future__ import annotations

import math
from typing import Callable, Iterable, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import Contents
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS, as_pieces, may_be_a_slow_save
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, ProcessSigns, Write

# A process whose thread holds the GIL does not answer, so one sample with no second thread shows too little.
SAMPLES_ALONE = 2


class _Round(NamedTuple):
    written: set[Place]
    awaited: set[Place]


class Rounds:
    def __init__(self, kind_of: Callable[[str], Kind], contents: Contents) -> None:
        self._kind_of, self._contents = kind_of, contents
        # By host and pattern.
        self._rounds: dict[tuple[str, str], _Round] = {}
        # Those that have begun none in this sample. Looking again for each of many files would be slow.
        self._without_a_round: set[tuple[str, str]] = set()
        # When the first round since the last proof began. Rounds that overlap must not hold it back for good.
        self._held_since = math.inf
        self._samples_alone = 0
        # When each file with no number was last written, and the latest time since which one has been written twice.
        self._in_place: dict[Place, int] = {}
        self._saved_twice_since = 0

    @property
    def lacking(self) -> str:
        """Returns a pattern of which only some files have been written over."""
        return next((as_pieces(pattern) for _, pattern in self._rounds), "")

    def are_continued_by(self, writes: Iterable[Write]) -> bool:
        final = ((write.place[0], names.without_temporary_mark(write.place[1])) for write in writes)
        places = set(final) if self._rounds else set()
        return any(not places.isdisjoint(one.awaited) for one in self._rounds.values())

    def note_signs(self, now: float, processes: Sequence[ProcessSigns]) -> None:
        """Follows each sample's writes. `processes` is empty unless the job is in a save."""
        self._without_a_round.clear()
        if processes:
            may_still_save = any(process.has_a_second_thread or process.is_saving for process in processes)
            self._samples_alone = 0 if may_still_save else self._samples_alone + 1
        if self._samples_alone >= SAMPLES_ALONE or now - self._held_since > LONGEST_SAVE_SECONDS:
            self._rounds.clear()

    def note_proof(self) -> None:
        self._held_since = math.inf

    def note_write(self, write: Write) -> None:
        """Takes a write of weights, before it is applied to the contents."""
        kind = self._kind_of(write.place[1])
        key, self._samples_alone = (write.place[0], kind.pattern), 0
        if not kind.steps and write.was_finished:
            self._saved_twice_since = max(self._saved_twice_since, self._in_place.get(write.place, 0))
            self._in_place[write.place] = write.stamp.mtime_ns
        if one := self._rounds.get(key):
            is_over = write.was_finished and write.place in one.written
            one.written.add(write.place)
            one.awaited.discard(write.place)
            if is_over or not one.awaited:
                del self._rounds[key]
        elif write.was_finished and kind.steps and not kind.is_labelled and key not in self._without_a_round:
            if awaited := self._awaited_after(write.place, kind):
                self._rounds[key] = _Round({write.place}, awaited)
                self._held_since = min(self._held_since, write.at)
            else:
                self._without_a_round.add(key)

    def forget(self, is_forgotten: Callable[[Place], bool]) -> None:
        """Stops waiting for files that are gone, or have turned out to be no part of a save."""
        for one in self._rounds.values():
            one.awaited.difference_update([place for place in one.awaited if is_forgotten(place)])
        self._rounds = {key: one for key, one in self._rounds.items() if one.awaited}

    def _awaited_after(self, first: Place, kind: Kind) -> set[Place]:
        """Returns the other files of its pattern, if they may be one save."""
        own = (file for file in self._contents if file.writer == first[0] and not names.is_temporary(file.name))
        alike = [file for file in own if self._kind_of(file.name).pattern == kind.pattern]
        if not alike or not may_be_a_slow_save(alike):
            return set()
        if min(file.mtime_ns for file in alike) < self._saved_twice_since:
            # They span several saves of other weights.
            return set()
        return {(file.writer, file.name) for file in alike} - {first}
