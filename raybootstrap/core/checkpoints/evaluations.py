"""Keeps weights and their notes together, where an evaluation comes between them.

Ranks that evaluate look as if they had gone on, so either half may be proven alone. The job's habits demand only the
notes that are named like `progress.json`. But a script may as well resume from `history.json`, so the half that came
first waits for the other.
"""

from __future__ import annotations

import math
import re
from itertools import chain
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS, Candidate
from raybootstrap.core.checkpoints.result_names import is_of_an_evaluation
from raybootstrap.core.checkpoints.samples import TIED_STEPS, Sample, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# An evaluation may take so many times as long as any before. Training may also be over, so no wait is endless.
SLOWER_FACTOR, LONGEST_SECONDS = 2, 3600
# A note that comes later than this, while training goes on, is not from the thread that has saved.
THREAD_SECONDS = 120
# A script that saves in order to exit has done so within this time.
EXIT_SECONDS = 60
# Such a note is only about the latest evaluation, unless it grows by more than its numbers vary.
REPORT = re.compile(r"eval|report|pred|accuracy|sample|generat|caption|translation|(?<![a-z])(val|test)(?![a-z])")
VARYING_BYTES = 8
# Such a one often has every epoch's, so it must first be seen not to grow.
SCORES = re.compile(r"result|score|metric")
KEPT_ON = re.compile(r"history|state")


class Wait(NamedTuple):
    # Of the files that are yet to come.
    patterns: Collection[str]
    # The write that they belong with.
    since: Write
    seconds: float
    # Whether they would come before the optimizer's next step.
    ends_with_a_step: bool

    def is_over(self, now: float, samples: Mapping[str, Sample], later: Iterable[tuple[str, Write]]) -> bool:
        """`later` has the writes since, by pattern. If the other half is among them, it needs its own proof."""
        for pattern, write in later:
            step = self.since.step if write.step == self.since.step + TIED_STEPS else write.step
            if pattern in self.patterns and not self._is_too_late(write.at, step):
                return False
        sample = samples.get(self.since.place[0])
        return self._is_too_late(now, sample.step_at(math.inf) if sample else 0)

    def may_be_before_an_exit(self, now: float) -> bool:
        return names.is_state(self.since.place[1], self.since.stamp.size) and now - self.since.at < EXIT_SECONDS

    def _is_too_late(self, time: float, step: int) -> bool:
        return time - self.since.at >= self.seconds or (self.ends_with_a_step and step not in (0, self.since.step))


class Evaluations:
    def __init__(self, pattern_of: Callable[[str], str], weights: Collection[str], is_driver: bool) -> None:
        """`weights` keeps the patterns of the job's weights."""
        self._pattern_of, self._weights = pattern_of, weights
        # A driver's steps may be those of another trial.
        self._thread_seconds = math.inf if is_driver else THREAD_SECONDS
        # Of the time between two saves. Trials are often short beside their evaluations.
        self._share = 0.5 if is_driver else 0.25
        # By pattern, the latest that is proven.
        self._writes: dict[str, Write] = {}
        # The patterns of the notes that last came after further steps of the optimizer than any weights.
        self._after_training: set[str] = set()
        # By pattern, for those that have been written again.
        self._has_grown: dict[str, bool] = {}
        # By pattern: the longest that a note has taken. Some evaluations may be more thorough than others.
        self._longest_lags: dict[str, float] = {}

    def waits_of(self, proven: Candidate, released: Collection[SavedFile]) -> list[Wait]:
        """Takes each proof in turn. `released` has the files of the last one that waits no longer."""
        if proven.standing == "part":
            return []
        self._note_writes(proven.writes.values())
        if not any(names.may_be_a_note(file.name, file.size) for file in chain(proven.files, released)):
            return []
        before, now = self._times(released), self._times(proven.files)
        changed = {pattern for pattern, time in now.items() if time != before.get(pattern)}.intersection(self._writes)
        return [*self._for_notes(changed, before, now), *self._for_weights(changed, before)]

    def _note_writes(self, writes: Iterable[Write]) -> None:
        latest = {self._pattern_of(write.place[1]): write for write in writes}
        # A proof is handed out again when its standing changes.
        latest = {pattern: write for pattern, write in latest.items() if write != self._writes.get(pattern)}
        saved_before = self._saved_at
        for pattern in latest.keys() & self._writes.keys():
            is_larger = latest[pattern].stamp.size > self._writes[pattern].stamp.size + VARYING_BYTES
            self._has_grown[pattern] = is_larger or self._has_grown.get(pattern, False)
        self._writes.update(latest)
        saved_at = self._saved_at
        self._after_training.difference_update(latest)
        for pattern, write in latest.items():
            if write.step > (saved_at if write.step >= saved_at else saved_before) + TIED_STEPS:
                self._after_training.add(pattern)

    @property
    def _saved_at(self) -> int:
        return max((write.step for pattern, write in self._writes.items() if pattern in self._weights), default=0)

    def _times(self, files: Iterable[SavedFile]) -> dict[str, float]:
        """Returns when each pattern of a save was last written."""
        times: dict[str, float] = {}
        for file in (file for file in files if file.role == "save"):
            pattern = self._pattern_of(file.name)
            times[pattern] = max(times.get(pattern, 0), file.mtime_ns / 1e9)
        return times

    def _for_notes(self, changed: set[str], before: Mapping[str, float], now: Mapping[str, float]) -> Iterator[Wait]:
        """New weights wait for the notes that followed the last ones like them."""
        regular = [pattern for pattern in self._weights if not names.is_best(pattern)] or self._weights
        if not (weights := changed.intersection(regular, before)):
            return
        last = max((self._writes[pattern] for pattern in weights), key=lambda write: write.at)
        if self._has_ended(changed, before, last):
            return
        saved = max(before[pattern] for pattern in weights)
        interval = last.stamp.mtime_ns / 1e9 - saved
        for note in filter(self._is_a_note, {*before, *now}):
            lag = now.get(note, before.get(note, 0)) - saved
            # One that is new may still be the last save's, if there was no time to prove it in between.
            is_of_this_save = note in changed and not 0 < self._writes[note].step < last.step - TIED_STEPS
            if lag <= 0 or lag >= interval or is_of_this_save or self._is_a_report(note):
                continue
            has_steps_between = note in self._after_training
            if last.step and not has_steps_between:
                yield Wait([note], last, max(STILL_SAVING_SECONDS, self._patience(note, lag)), True)
            # No step ends this wait, and a note that comes deep in the interval has its own pace.
            elif lag < self._share * interval and (lag < self._thread_seconds or not has_steps_between):
                yield Wait([note], last, self._patience(note, lag), False)

    def _for_weights(self, changed: set[str], before: Mapping[str, float]) -> Iterator[Wait]:
        """A note that has come after further training waits for the weights, unless training goes on without them."""
        saved = max((time for pattern, time in before.items() if pattern in self._weights), default=None)
        saved_at = self._saved_at
        for note in filter(self._is_a_note, changed):
            if (write := self._writes[note]).step > saved_at and not self._has_ended(changed - {note}, before, write):
                gap = abs(before[note] - saved) if saved and note in before else 0
                seconds = min(LONGEST_SECONDS, max(STILL_SAVING_SECONDS, SLOWER_FACTOR * gap))
                yield Wait(self._weights, write, seconds, True)

    def _patience(self, note: str, lag: float) -> float:
        self._longest_lags[note] = max(lag, self._longest_lags.get(note, 0))
        return min(LONGEST_SECONDS, SLOWER_FACTOR * self._longest_lags[note])

    def _is_a_report(self, note: str) -> bool:
        base, has_grown = names.base_name(note).lower(), self._has_grown.get(note)
        is_named_so = REPORT.search(base) or (SCORES.search(base) and has_grown is False)
        return names.is_best(note) or bool(is_named_so and not has_grown and not KEPT_ON.search(base))

    def _has_ended(self, changed: set[str], before: Mapping[str, float], since: Write) -> bool:
        """Whether a new kind of file, like `train.done`, has followed this write."""
        new_kinds = (pattern for pattern in changed - before.keys() if self._writes[pattern].at >= since.at)
        return any(map(names.is_named_as_an_end, new_kinds))

    def _is_a_note(self, pattern: str) -> bool:
        """A numbered file can't be out of date. It is missed only if it lies beside the weights, and is no result."""
        if pattern in self._weights or not names.may_be_a_note(pattern, 0):
            return False
        if "#" not in pattern:
            return True
        is_beside_weights = names.folder_name(pattern) in map(names.folder_name, self._weights)
        return is_beside_weights and not is_of_an_evaluation(pattern)
