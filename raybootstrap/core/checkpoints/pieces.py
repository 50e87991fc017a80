"""Finds the numbered pieces of a save by the steps of the job's optimizer.

Names and pauses can only suggest whether `w2.pt` and `w3.pt` are one save or two. They are one if no step comes between
them, and their numbers come again after later steps. A script may also save twice with no step, but then counts on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Collection, Iterable, Mapping, Tuple

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.kinds import as_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.pauses import SHORT_FACTOR
from raybootstrap.core.checkpoints.samples import Place, Sample, Write
from raybootstrap.core.checkpoints.series import RESULT
from raybootstrap.core.checkpoints.snapshots import SavedFile

# A host, and a pattern with no steps.
_Key = Tuple[str, str]


class _Numbering:
    """The numbers by which some files differ."""

    def __init__(self, files: Collection[str]) -> None:
        columns = zip(*map(_numbers, files))
        self._places = {place for place, column in enumerate(columns) if len(set(column)) > 1}
        self._pieces = {self._piece(name) for name in files} if self._places else set()

    def __contains__(self, name: str) -> bool:
        return self._piece(name) in self._pieces

    def __len__(self) -> int:
        return len(self._pieces)

    def _piece(self, name: str) -> tuple[str, ...]:
        return tuple(number for place, number in enumerate(_numbers(name)) if place in self._places)


@dataclass
class _Group:
    """The files that one host has written after one step, and whose names differ only by numbers."""

    step: int
    began: float
    # The number of their save.
    save: int
    # The most steps that the job has made from one such group to the next.
    interval: int
    # That of the group before, for as long as this one follows it.
    expected: _Numbering
    names: set[str] = field(default_factory=set)

    def admits(self, write: Write) -> bool:
        """Files that keep coming for long are results, or the job has gone on without its optimizer."""
        return write.step == self.step and write.at - self.began < STILL_SAVING_SECONDS


class Pieces:
    def __init__(self, kind_of: Callable[[str], Kind], restored: Iterable[SavedFile]) -> None:
        self._kind_of = kind_of
        self._groups: dict[_Key, _Group] = {}
        for file in sorted((file for file in restored if file.role == "save"), key=lambda file: -file.save):
            if key := self._key((file.writer, file.name)):
                group = self._groups.get(key) or _Group(0, -math.inf, file.save, 0, _Numbering(()))
                group.names.update([file.name] * (file.save == group.save))
                self._groups[key] = group

    def are_alike(self, write: Write, other: Write) -> bool:
        return self._key(write.place) == self._key(other.place)

    def may_be_continued_by(self, write: Write) -> bool:
        """Whether files like it have come since the last step."""
        group = self._group_of(write)
        return bool(group and group.admits(write) and _final_name(write.place) not in group.names)

    def are_continued_by(self, write: Write) -> bool:
        group = self._group_of(write)
        return bool(group and self.may_be_continued_by(write) and _final_name(write.place) in group.expected)

    def comes_again(self, write: Write, steps: Collection[int]) -> bool:
        """Whether files like it came after one of these steps, and the job has trained since.

        A thread that saves while training goes on takes a small share of the steps between two saves.
        """
        if not (group := self._group_of(write)) or group.step not in steps:
            return False
        may_be_a_piece = write.was_there or names.PIECE_NUMBER.search(self._kind_of(write.place[1]).pattern)
        if may_be_a_piece and _final_name(write.place) not in group.names:
            return False
        return SHORT_FACTOR * (write.step - group.step) > group.interval

    def add(self, write: Write, save: int) -> int:
        """Takes a write that would be of the save with this number, and returns the number of the one that it is of."""
        if not write.step or not (key := self._key(write.place)):
            return save
        group, name = self._groups.get(key), _final_name(write.place)
        if not group:
            group = _Group(write.step, write.at, save, write.step, _Numbering(()))
        elif group.step != write.step:
            interval = max(group.interval, write.step - group.step)
            group = _Group(write.step, write.at, save, interval, _Numbering(group.names))
        self._groups[key] = group
        if name not in group.expected:
            group.expected = _Numbering(())
        if not group.admits(write):
            return save
        group.names.add(name)
        return group.save

    def lacking(self, samples: Mapping[str, Sample], later: Iterable[Write] = ()) -> str:
        """Returns a pattern of which the save lacks a piece, unless the optimizer has stepped since.

        `later` has writes that the samples show, and that have not been added.
        """
        for (host, pattern), group in self._groups.items():
            if len(group.names) < len(group.expected):
                is_continued = any(self._group_of(write) is group and self.are_continued_by(write) for write in later)
                if is_continued or samples[host].step_at(math.inf) == group.step:
                    return pattern
        return ""

    def _group_of(self, write: Write) -> _Group | None:
        key = self._key(write.place) if write.step else None
        return self._groups.get(key) if key else None

    def _key(self, place: Place) -> _Key | None:
        """None for a file that is no part of a save, or whose name says which number is its step."""
        name = _final_name(place)
        if not names.is_checkpoint(name) or names.is_best(name) or RESULT.match(names.base_name(name).lower()):
            return None
        kind = self._kind_of(name)
        return None if kind.is_labelled or streams.item_of(name) else (place[0], as_pieces(kind.pattern))


def _numbers(name: str) -> list[str]:
    return [number[2] for number in names.NUMBER.finditer(name)]


def _final_name(place: Place) -> str:
    return names.without_temporary_mark(place[1])
