"""Finds saves like `ckpt_100.pt` and `ckpt_200.pt` that follow each other with no pause, and so look like one save.

The numbers may as well count its pieces, so they are taken for steps only on evidence.
"""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Callable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import SIGNS_OF_TRAINING
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import may_be_a_result
from raybootstrap.core.checkpoints.samples import Write

# A number is a step if it rises as the optimizers' steps do, within this share. A GAN has two optimizers.
LEAST_STRIDE, SLACK, OPTIMIZERS = 5, 0.25, (1, 2)
# Files that have come for so long while the optimizer stepped may be several saves.
DOUBTED_SECONDS = 60
GAN_WEIGHTS = re.compile(r"(?<![a-z])[gd](?![a-z])")


@dataclass
class _Numbers:
    # The first write under each number.
    writes: dict[float, Write] = field(default_factory=dict)
    # How many the job has deleted when it had written a higher one.
    rotated: int = 0
    highest: float = -math.inf

    def latest(self, count: int) -> list[tuple[float, Write]]:
        return list(itertools.islice(reversed(self.writes.items()), count))[::-1]

    @property
    def first_and_last(self) -> tuple[Write, Write]:
        return next(iter(self.writes.values())), next(reversed(self.writes.values()))

    @property
    def rise_with_the_steps(self) -> bool:
        latest = self.latest(3)
        pairs = [(high - low, new.step - old.step) for (low, old), (high, new) in zip(latest, latest[1:])]
        return len(pairs) == 2 and all(
            stride >= LEAST_STRIDE and any(abs(steps / count - stride) <= SLACK * stride for count in OPTIMIZERS)
            for stride, steps in pairs
        )

    @property
    def has_lasted_too_long(self) -> bool:
        first, last = self.first_and_last
        return last.at - first.at > (DOUBTED_SECONDS if first.step < last.step else LONGEST_SAVE_SECONDS)


class GaplessSaves:
    """Follows the weights with a bare number that have come since the last proof."""

    def __init__(
        self, kind_of: Callable[[str], Kind], usual_count: Callable[[str], int], needs_every_rank: bool
    ) -> None:
        self._kind_of, self._usual_count, self._needs_every_rank = kind_of, usual_count, needs_every_rank
        self.clear()

    def note_signs(self, signs: Signs) -> None:
        if self._by_pattern:
            self._going_on.observe(signs)

    def note_write(self, write: Write) -> None:
        if (kind := self._kind_of(write.place[1])).steps and not kind.is_labelled:
            numbers, number = self._by_pattern.setdefault(kind.pattern, _Numbers()), float(kind.steps[-1])
            numbers.writes.setdefault(number, write)
            numbers.highest = max(numbers.highest, number)

    def note_deleted(self, name: str) -> None:
        kind = self._kind_of(name)
        if (numbers := self._by_pattern.get(kind.pattern)) and not names.is_temporary(name):
            numbers.rotated += float(kind.steps[-1]) in numbers.writes and float(kind.steps[-1]) < numbers.highest

    def clear(self) -> None:
        self._by_pattern: dict[str, _Numbers] = {}
        self._going_on = GoingOn(self._needs_every_rank)

    def patterns_of_steps(self) -> set[str]:
        for pattern, numbers in self._of_training_state():
            # With a second number, as in `300/weights_1000.pt`, the first may be the step.
            is_named_so = names.is_numbered_as_whole_save(pattern.replace("#", "1")) and self._span_training(numbers)
            if pattern.count("#") == 1 and (numbers.rotated > 1 or numbers.rise_with_the_steps or is_named_so):
                # The other files of each save have the same numbers, though the latest may be yet to come.
                before, _ = numbers.latest(2)[0]
                return {other for other, found in self._by_pattern.items() if before in found.writes}
        return set()

    @property
    def doubtful_saves(self) -> int:
        """Counts the saves that there may have been, where nothing tells them from pieces."""
        found = ((numbers, self._usual_count(pattern)) for pattern, numbers in self._of_training_state())
        lasting = (len(numbers.writes) - 1 - usual for numbers, usual in found if numbers.has_lasted_too_long)
        return max([0, *lasting])

    def _span_training(self, numbers: _Numbers) -> bool:
        """A save may have a collective or a line of output for each piece. Training has more."""
        first, last = numbers.first_and_last
        has_trained = self._going_on.trained >= SIGNS_OF_TRAINING * len(numbers.writes)
        return last.at - first.at > DOUBTED_SECONDS and (first.step < last.step if first.step else has_trained)

    def _of_training_state(self) -> list[tuple[str, _Numbers]]:
        return [item for item in self._by_pattern.items() if len(item[1].writes) > 2 and _is_training_state(item[0])]


def _is_training_state(pattern: str) -> bool:
    base = names.base_name(pattern).lower()
    return not may_be_a_result(pattern) or bool(names.COMPANION.search(base) or GAN_WEIGHTS.search(base))
