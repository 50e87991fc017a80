"""Decides whether a file in a `--cwd` that no Python has claimed was written by the job's shell or compiled code.

Linux says that a file was written on this host, and which processes wrote to a disk at about that time.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import Mapping, NamedTuple

from raybootstrap.core.checkpoints import names, scope

# A small file goes with a save if weights are written this close to it.
SAME_SAVE_SECONDS = 5
# A sign that may be chance is worth one, so it must come with two writes in a row.
ENOUGH = 2


class Moment(NamedTuple):
    """What this host's processes wrote between two samples."""

    at: float
    # By the job, beyond the files that it has claimed, and by the login's other processes.
    own_bytes: float
    others_bytes: float
    # Whether some of the job's were written by a process that can't claim its files, such as a shell.
    by_a_tool: bool
    # Whether weights were being written.
    is_saving: bool
    # Whether a command came or went by SSH, as when the user copies a file.
    has_a_login: bool


@dataclass
class _Write:
    size: int
    # The moment before it was seen, that moment, and the next. A write and its count may fall either side of a sample.
    moments: list[Moment]
    seen_at: float
    is_near_a_save: bool


class Attribution:
    def __init__(self) -> None:
        self._latest: deque[Moment] = deque(maxlen=2)
        self._saved_at: float | None = None
        self._writes: dict[str, _Write] = {}
        self._signs: Counter[str] = Counter()

    def observe(self, moment: Moment, written: Mapping[str, int]) -> list[str]:
        """Takes the sizes of the unclaimed files that were written. Returns those that have proved to be the job's."""
        self._latest.append(moment)
        self._saved_at = moment.at if moment.is_saving else self._saved_at
        for write in self._writes.values():
            write.moments += [moment] * (write.moments[-1].at == write.seen_at)
            write.is_near_a_save |= moment.is_saving
        is_near_a_save = self._saved_at is not None and moment.at - self._saved_at <= SAME_SAVE_SECONDS
        for name, size in written.items():
            if scope.is_source(name):
                continue
            if earlier := self._writes.get(name):
                self._count(name, earlier)
            self._writes[name] = _Write(size, list(self._latest), moment.at, is_near_a_save)
        proven = [name for name, write in self._writes.items() if self._signs[name] + _worth(name, write) >= ENOUGH]
        for name in proven:
            del self._writes[name], self._signs[name]
        for name in [name for name, write in self._writes.items() if moment.at - write.seen_at > SAME_SAVE_SECONDS]:
            self._count(name, self._writes.pop(name))
        return proven

    def _count(self, name: str, write: _Write) -> None:
        if worth := _worth(name, write):
            self._signs[name] += worth
        else:
            del self._signs[name]


def _worth(name: str, write: _Write) -> int:
    own, others = sum(moment.own_bytes for moment in write.moments), sum(m.others_bytes for m in write.moments)
    least = max(1, write.size)
    is_alone, by_a_tool = others < least, any(moment.by_a_tool for moment in write.moments)
    is_alone &= not (scope.may_be_edited(name) and any(moment.has_a_login for moment in write.moments))
    if own < least:
        return 0
    if is_alone and (by_a_tool or (names.is_state(name, write.size) and not scope.may_be_edited(name))):
        return ENOUGH
    return int(write.is_near_a_save and (is_alone or by_a_tool))
