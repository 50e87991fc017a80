"""Remembers when each file was written, in turns: the writes that had no training between them."""

from __future__ import annotations

from operator import attrgetter
from typing import NamedTuple, Sequence

from raybootstrap.core.checkpoints.samples import TIED_STEPS, Place, Stamp, Write

# Without a torch optimizer's steps, writes that are closer than this are one turn.
TURN_SECONDS = 1
REMEMBERED_TURNS, MOST_FILES = 12, 2000


class Turn(NamedTuple):
    began: float
    ended: float
    # 0 if the steps are not known.
    step: int
    first_ns: int
    last: Stamp


class Turns:
    """One thread adds and another reads, so each history is replaced whole."""

    def __init__(self) -> None:
        self._histories: dict[Place, tuple[Turn, ...]] = {}

    def of(self, place: Place) -> tuple[Turn, ...]:
        return self._histories.get(place, ())

    def copy(self) -> dict[Place, tuple[Turn, ...]]:
        return self._histories.copy()

    def add(self, place: Place, write: Write, *, is_weights: bool) -> None:
        turns, stamp = self.of(place), write.stamp
        is_unfinished = is_weights and write.was_there and not write.was_finished
        if turns and (is_unfinished or _goes_on(turns[-1], write)):
            *earlier, turn = turns
            last = max(stamp, turn.last, key=attrgetter("mtime_ns"))
            self._histories[place] = (*earlier, turn._replace(ended=max(turn.ended, write.at), last=last))
        else:
            turn = Turn(write.at, write.at, write.step, stamp.mtime_ns, stamp)
            self._histories[place] = (*turns[1 - REMEMBERED_TURNS :], turn)
        if len(self._histories) > MOST_FILES:
            # Most of so many are results, which are written once.
            by_use = sorted(self._histories.items(), key=lambda item: (len(item[1]), item[1][-1].ended))
            self._histories = dict(by_use[MOST_FILES // 2 :])


def between(turns: Sequence[Turn], start: float, end: float) -> list[Turn]:
    return [turn for turn in turns if start < turn.ended and turn.began <= end]


def _goes_on(turn: Turn, write: Write) -> bool:
    if write.stamp.mtime_ns <= turn.last.mtime_ns:
        # It has only been renamed.
        return True
    if turn.step and write.step:
        return write.step <= turn.step + TIED_STEPS
    return write.at - turn.ended < TURN_SECONDS
