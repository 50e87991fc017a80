"""Keeps weights and their notes together, where an evaluation comes between them.

Ranks that evaluate look as if they had gone on, so either half may be proven alone. No name says whether a script
resumes from a note like `history.json`, so the half that came first waits for the other.
"""

from __future__ import annotations

import math
from itertools import chain
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from raybootstrap.core.checkpoints import end_markers, names
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS, Candidate
from raybootstrap.core.checkpoints.contents import steps_of
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import is_of_an_evaluation
from raybootstrap.core.checkpoints.samples import Sample, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# An evaluation may take so many times as long as the one before. Training may also be over, so no wait is endless.
SLOWER_FACTOR, LONGEST_SECONDS = 2, 3600
# With no steps to go by, a note deeper in the interval may follow training. One like `epoch.txt` gets longer.
SHARE, SHARE_FOR_PROGRESS = 0.25, 0.5


class Wait(NamedTuple):
    # The patterns of the files that are yet to come, and the write that they belong with.
    patterns: Collection[str]
    since: Write
    seconds: float

    def is_over(self, now: float, samples: Mapping[str, Sample], later: Iterable[tuple[str, Write]]) -> bool:
        """`later` has the writes since, by pattern. If the other half is among them, it needs its own proof."""
        for pattern, write in later:
            is_in_time = write.step == self.since.step and write.at - self.since.at < self.seconds
            if pattern in self.patterns and is_in_time:
                return False
        sample = samples.get(self.since.place[0])
        step = sample.step_at(math.inf) if sample else 0
        return now - self.since.at >= self.seconds or bool(self.since.step and step and step != self.since.step)


class Evaluations:
    def __init__(self, kind_of: Callable[[str], Kind], weights: Collection[str]) -> None:
        """`weights` keeps the patterns of the job's weights."""
        self._kind_of, self._weights = kind_of, weights
        # By pattern, the latest that is proven.
        self._writes: dict[str, Write] = {}
        # The patterns of the notes that last came after further steps of the optimizer than any weights.
        self._after_training: set[str] = set()

    def waits_of(self, proven: Candidate, released: Collection[SavedFile]) -> list[Wait]:
        """Takes each proof in turn. `released` has the files of the last one that waits no longer."""
        if proven.standing == "part":
            return []
        self._note_writes(proven.writes.values())
        if not any(names.may_be_a_note(file.name, file.size) for file in chain(proven.files, released)):
            return []
        before, now = self._times(released), self._times(proven.files)
        changed = {pattern for pattern, time in now.items() if time != before.get(pattern)}.intersection(self._writes)
        return [*self._for_notes(changed, before), *self._for_weights(changed, before)]

    def _note_writes(self, writes: Iterable[Write]) -> None:
        latest = {self._kind_of(write.place[1]).pattern: write for write in writes}
        self._writes.update(latest)
        saved_at = self._saved_at
        self._after_training.difference_update(latest)
        self._after_training.update(pattern for pattern, write in latest.items() if write.step > saved_at)

    @property
    def _saved_at(self) -> int:
        return max((write.step for pattern, write in self._writes.items() if pattern in self._weights), default=0)

    def _times(self, files: Iterable[SavedFile]) -> dict[str, float]:
        """Returns when each pattern was written for its highest step. A script may slim an old save at any time."""
        newest: dict[str, tuple[list[float], int]] = {}
        for file in (file for file in files if file.role == "save"):
            kind = self._kind_of(file.name)
            newest[kind.pattern] = max(newest.get(kind.pattern, ([], 0)), (steps_of(kind), file.mtime_ns))
        return {pattern: time_ns / 1e9 for pattern, (_, time_ns) in newest.items()}

    def _for_notes(self, changed: set[str], before: Mapping[str, float]) -> Iterator[Wait]:
        """New weights wait for the notes that followed the last ones like them."""
        weights = [pattern for pattern in changed if pattern in self._weights and pattern in before]
        if not (weights := [pattern for pattern in weights if not names.is_best(pattern)]):
            return
        last = max((self._writes[pattern] for pattern in weights), key=lambda write: write.at)
        saved = max(before[pattern] for pattern in weights)
        interval = last.stamp.mtime_ns / 1e9 - saved
        for note in filter(self._is_a_note, before.keys() - changed - self._after_training):
            lag = before[note] - saved
            if lag > 0 and last.step:
                yield Wait([note], last, _patience(lag))
            elif 0 < lag < interval * (SHARE_FOR_PROGRESS if end_markers.may_close_a_save(note) else SHARE):
                yield Wait([note], last, min(SLOWER_FACTOR * lag, LONGEST_SECONDS))

    def _for_weights(self, changed: set[str], before: Mapping[str, float]) -> Iterator[Wait]:
        """A note that has come after further training waits for the weights, unless training goes on without them."""
        saved = max((time for pattern, time in before.items() if pattern in self._weights), default=None)
        saved_at = self._saved_at
        for note in filter(self._is_a_note, changed):
            if (write := self._writes[note]).step > saved_at:
                gap = abs(before[note] - saved) if saved and note in before else 0
                yield Wait(self._weights, write, _patience(gap))

    def _is_a_note(self, pattern: str) -> bool:
        """A numbered file can't be out of date. It is missed only if it lies beside the weights, and is no result."""
        if pattern in self._weights or not names.may_be_a_note(pattern, 0):
            return False
        if "#" not in pattern:
            return True
        is_beside_weights = names.folder_name(pattern) in map(names.folder_name, self._weights)
        return is_beside_weights and not is_of_an_evaluation(pattern)


def _patience(seconds_last_time: float) -> float:
    return min(LONGEST_SECONDS, max(STILL_SAVING_SECONDS, SLOWER_FACTOR * seconds_last_time))
