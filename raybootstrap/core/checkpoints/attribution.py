"""Decides whether a file in a `--cwd` that no Python has claimed was written by the job's shell or compiled code.

Linux says that a file was written on this host, and which processes wrote to a disk at about that time.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import Callable, Literal, Mapping, NamedTuple

from raybootstrap.core.checkpoints import names, scope

# A small file goes with a save if weights are written this close to it.
SAME_SAVE_SECONDS = 5
# A sign that may be chance is worth one, so it must come with two writes in a row.
ENOUGH = 2
# Few logs grow by so much between two samples.
TELLING_BYTES = 1 << 16
# Whose command line has a file's folder or name, where other jobs run in the same folder.
NamedBy = Literal["own", "other", "neither", "no other job"]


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
    def __init__(self, named_by: Callable[[str], NamedBy]) -> None:
        self._named_by = named_by
        # Weights that this job or another may have written.
        self.in_doubt: set[str] = set()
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
        proven = [
            name for name, write in self._writes.items() if self._signs[name] + self._worth(name, write) >= ENOUGH
        ]
        for name in proven:
            del self._writes[name], self._signs[name]
            self.in_doubt.discard(name)
        for name in [name for name, write in self._writes.items() if moment.at - write.seen_at > SAME_SAVE_SECONDS]:
            self._count(name, self._writes.pop(name))
        return proven

    def _count(self, name: str, write: _Write) -> None:
        if worth := self._worth(name, write):
            self._signs[name] += worth
        else:
            del self._signs[name]

    def _worth(self, name: str, write: _Write) -> int:
        moments, least = write.moments, max(1, write.size)
        if sum(moment.own_bytes for moment in moments) < least:
            return 0
        is_alone = sum(moment.others_bytes for moment in moments) < least
        by_a_tool, has_a_login = any(one.by_a_tool for one in moments), any(one.has_a_login for one in moments)
        is_state = names.is_state(name, write.size)
        if not is_alone and (named_by := self._named_by(name)) != "no other job":
            self.in_doubt.update([name] * (named_by == "neither" and by_a_tool and is_state))
            return ENOUGH * (named_by == "own")
        if scope.may_be_edited(name):
            is_alone &= not has_a_login
            return ENOUGH if is_alone and by_a_tool else int(write.is_near_a_save and (is_alone or by_a_tool))
        is_telling = is_state or write.size >= TELLING_BYTES or bool(names.SURE_SAVE_WORD.search(names.base_name(name)))
        if is_alone and (by_a_tool or is_telling):
            return ENOUGH
        return int((is_alone and not has_a_login) or (by_a_tool and write.is_near_a_save))
