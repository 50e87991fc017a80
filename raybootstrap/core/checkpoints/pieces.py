"""Finds the numbered pieces of a save by the job's optimizer: files with no step between them hold the same weights.

Names and pauses can only suggest whether `w2.pt` and `w3.pt` are one save or two. This overrules them.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Mapping

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.kinds import as_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.pauses import SHORT_FACTOR
from raybootstrap.core.checkpoints.samples import Place, Sample, Write
from raybootstrap.core.checkpoints.series import RESULT
from raybootstrap.core.checkpoints.snapshots import SavedFile

COMPARED_SAVES = 3


@dataclass
class _Group:
    """The files that one host has written after one step, and whose names differ only by numbers."""

    step: int
    began: float
    # The number of their save.
    save: int
    # The most steps that the job has made from one such group to the next.
    interval: int
    names: set[str] = field(default_factory=set)
    # Files that keep coming for so long are results, or the job has gone on without its optimizer.
    is_too_slow: bool = False

    def admits(self, write: Write) -> bool:
        return write.step == self.step and write.at - self.began < STILL_SAVING_SECONDS


class Pieces:
    def __init__(self, kind_of: Callable[[str], Kind], restored: Iterable[SavedFile]) -> None:
        self._kind_of = kind_of
        # Both are by host and numberless pattern. The second has how many files each of the latest saves had.
        self._groups: dict[tuple[str, str], _Group] = {}
        self._counts: dict[tuple[str, str], deque[int]] = {}
        saved = Counter((file.save, self._key((file.writer, file.name))) for file in restored if file.role == "save")
        for (_, key), count in sorted(saved.items()):
            self._counts[key] = deque([count], COMPARED_SAVES)

    def are_continued_by(self, write: Write) -> bool:
        group = self._groups.get(self._key(write.place)) if write.step else None
        return bool(group and group.admits(write) and group.names - {_final_name(write.place)})

    def of_the_save_before(self, write: Write) -> Iterator[Place]:
        """Yields the files like it, if the job has trained since. A thread that saves is done in a few steps."""
        group = self._groups.get(self._key(write.place)) if write.step else None
        if group and SHORT_FACTOR * (write.step - group.step) > group.interval:
            yield from ((write.place[0], name) for name in group.names)

    def are_of_one_save(self, place: Place, other: Place) -> bool:
        group = self._groups.get(self._key(place))
        return bool(group and place[0] == other[0] and {_final_name(place), _final_name(other)} <= group.names)

    def add(self, write: Write, save: int) -> int:
        """Takes a write that would be of the save with this number, and returns the number of the one that it is of."""
        if not write.step or not (key := self._key(write.place))[1]:
            return save
        group = self._groups.get(key)
        if not group or group.step != write.step:
            if group:
                counts = self._counts.setdefault(key, deque(maxlen=COMPARED_SAVES))
                counts.append(0 if group.is_too_slow else len(group.names))
            interval = max(group.interval, write.step - group.step) if group else write.step
            group = self._groups[key] = _Group(write.step, write.at, save, interval)
        group.is_too_slow |= not group.admits(write)
        if group.is_too_slow:
            return save
        group.names.add(_final_name(write.place))
        return group.save

    def lacking(self, samples: Mapping[str, Sample], later: Iterable[Write] = ()) -> str:
        """Returns the pattern of which the save has had too few files, unless the optimizer has stepped since.

        `later` has writes that the samples show and that have not been added.
        """
        for key, group in self._groups.items():
            if not group.is_too_slow and len(group.names) < min(self._counts.get(key, [0])):
                is_continued = any(write.step == group.step and self._key(write.place) == key for write in later)
                if is_continued or samples[key[0]].step_at(math.inf) == group.step:
                    return key[1]
        return ""

    def _key(self, place: Place) -> tuple[str, str]:
        """The pattern is empty for a file that is no such piece, or whose name says which number is its step."""
        name = _final_name(place)
        if not names.is_checkpoint(name) or names.is_best(name) or RESULT.match(names.base_name(name).lower()):
            return place[0], ""
        kind = self._kind_of(name)
        return place[0], "" if kind.is_labelled or streams.item_of(name) else as_pieces(kind.pattern)


def _final_name(place: Place) -> str:
    return names.without_temporary_mark(place[1])
