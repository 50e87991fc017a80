"""Finds the numbered pieces of a save by the steps of the job's optimizer.

Names and pauses can only suggest whether `w2.pt` and `w3.pt` are one save or two. They are one if no step comes between
them, and their numbers come again after later steps. A script may also save twice with no step, but then counts on.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Callable, Collection, Iterable, Mapping, Tuple

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.contents import Contents
from raybootstrap.core.checkpoints.kinds import SHARED_KINDS, as_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.pauses import MOST_OF_AN_INTERVAL, SHORT_FACTOR
from raybootstrap.core.checkpoints.result_names import RESULT
from raybootstrap.core.checkpoints.samples import Place, Sample, Write

# A host, and a pattern with no steps.
_Key = Tuple[str, str]


class _Numbering:
    """The numbers by which some files differ."""

    def __init__(self, files: Collection[str]) -> None:
        columns = zip(*map(_numbers, files))
        self.places = {place for place, column in enumerate(columns) if len(set(column)) > 1}
        self._pieces = {self._piece(name) for name in files} if self.places else set()

    def __contains__(self, name: str) -> bool:
        return self._piece(name) in self._pieces

    def __len__(self) -> int:
        return len(self._pieces)

    def _piece(self, name: str) -> tuple[str, ...]:
        return tuple(number for place, number in enumerate(_numbers(name)) if place in self.places)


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
    # In the order of their writes.
    names: dict[str, None] = field(default_factory=dict)

    def admits(self, write: Write) -> bool:
        """Files that keep coming for long are results, or the job has gone on without its optimizer."""
        return write.step == self.step and write.at - self.began < STILL_SAVING_SECONDS


class Pieces:
    def __init__(self, kind_of: Callable[[str], Kind], contents: Contents) -> None:
        self._kind_of, self._contents = kind_of, contents
        self._groups: dict[_Key, _Group] = {}

    def may_be_continued_by(self, write: Write, last: Write) -> bool:
        """Whether it is like the host's last weights, with no step between, and their numbers go on in the same way."""
        group, name = self._group_of(write), _final_name(write.place)
        if not group or group is not self._group_of(last) or not group.admits(write) or name in group.names:
            return False
        first = list(itertools.islice(group.names, 2))
        return len(first) < 2 or _Numbering([*first, name]).places == _Numbering(first).places

    def are_continued_by(self, write: Write) -> bool:
        group, name = self._group_of(write), _final_name(write.place)
        return bool(group and group.admits(write) and name not in group.names and name in group.expected)

    def comes_again(self, write: Write, steps: Collection[int]) -> bool:
        """Whether files like it came after one of these steps, and the job has trained since.

        A thread that saves while training goes on takes a small share of the steps between two saves.
        """
        if not (group := self._group_of(write)) or group.step not in steps:
            return False
        name = _final_name(write.place)
        piece = names.piece_numbers(name)
        is_another_shard = bool(piece) and piece not in map(names.piece_numbers, group.names)
        if write.was_there and name not in group.names:
            return False
        # The name says that `model_part2.pt` is a piece, unless it counts the parts of the training.
        least_share = MOST_OF_AN_INTERVAL if is_another_shard else 1 / SHORT_FACTOR
        return write.step - group.step > least_share * group.interval

    def add(self, write: Write, save: int) -> int:
        """Takes a write that would be of the save with this number, and returns the number of the one that it is of."""
        if not write.step or not (key := self._key(write.place)):
            return save
        group, name = self._groups.get(key), _final_name(write.place)
        if not group:
            group = _Group(write.step, write.at, save, write.step, _Numbering(self._restored.get(key, ())))
        elif group.step != write.step:
            interval = max(group.interval, write.step - group.step)
            group = _Group(write.step, write.at, save, interval, _Numbering(group.names))
        self._groups[key] = group
        if name not in group.expected:
            group.expected = _Numbering(())
        if not group.admits(write):
            return save
        group.names[name] = None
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

    @functools.cached_property
    def _restored(self) -> dict[_Key, list[str]]:
        """Lists the newest files of each pattern that the attempt began with. Only a job that steps pays for this."""
        saves: dict[_Key, int] = {}
        newest: dict[_Key, list[str]] = {}
        for file in sorted(self._contents, key=lambda file: -file.save):
            is_restored = file.role == "save" and file.save <= self._contents.last_restored
            key = self._key((file.writer, file.name)) if is_restored else None
            if key and saves.setdefault(key, file.save) == file.save:
                newest.setdefault(key, []).append(file.name)
        return newest

    def _group_of(self, write: Write) -> _Group | None:
        key = self._key(write.place) if write.step else None
        return self._groups.get(key) if key else None

    def _key(self, place: Place) -> _Key | None:
        """None for a file that is no part of a save, or whose name says which number is its step."""
        name = _final_name(place)
        if not _may_be_of_a_save(name) or (kind := self._kind_of(name)).is_labelled:
            return None
        return place[0], as_pieces(kind.pattern)


@functools.lru_cache(SHARED_KINDS)
def _may_be_of_a_save(name: str) -> bool:
    is_a_result = RESULT.match(names.base_name(name).lower()) or streams.item_of(name)
    return names.is_checkpoint(name) and not names.is_best(name) and not is_a_result


def _numbers(name: str) -> list[str]:
    return [number[2] for number in names.NUMBER.finditer(name)]


def _final_name(place: Place) -> str:
    return names.without_temporary_mark(place[1])
