"""Finds saves like `ckpt_100.pt` and `ckpt_200.pt` that follow each other with no pause, and so look like one save."""

from __future__ import annotations

import re
from typing import Callable, Iterable, NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import may_be_a_result
from raybootstrap.core.checkpoints.samples import Write
from raybootstrap.core.checkpoints.series import LONGEST_SAVE_SECONDS

# Pieces count up by one. So many numbers that count up evenly by at least this are steps.
LEAST_SAVES, LEAST_STRIDE = 3, 5
GAN_WEIGHTS = re.compile(r"(?<![a-z])[gd](?![a-z])")


class Gapless(NamedTuple):
    # The patterns whose numbers are surely steps.
    of_steps: set[str]
    # How many saves there may be, if it has lasted too long for one and nothing tells them apart.
    doubtful_saves: int = 0


def find(weights: Iterable[Write], kind_of: Callable[[str], Kind]) -> Gapless:
    """`weights` are the writes of a burst."""
    by_pattern: dict[str, dict[float, Write]] = {}
    for write in weights:
        if (kind := kind_of(write.place[1])).steps and not kind.is_labelled:
            by_pattern.setdefault(kind.pattern, {}).setdefault(float(kind.steps[-1]), write)
    for pattern, by_number in by_pattern.items():
        if len(by_number) < LEAST_SAVES or not _is_named_as_training_state(pattern):
            continue
        numbers, writes = list(by_number), list(by_number.values())
        strides = {later - earlier for earlier, later in zip(numbers, numbers[1:])}
        seconds = writes[-1].at - writes[0].at
        # The newest may have been opened in the step in which the one before was closed.
        has_trained = all(earlier.step < later.step for earlier, later in zip(writes, writes[1:-1]))
        if len(strides) == 1 and min(strides) >= LEAST_STRIDE and (has_trained or seconds > STILL_SAVING_SECONDS):
            # The other files of each save have the same numbers, though the latest may be yet to come.
            return Gapless({other for other, found in by_pattern.items() if numbers[-2] in found})
        if seconds > LONGEST_SAVE_SECONDS:
            return Gapless(set(), len(numbers) - 1)
    return Gapless(set())


def _is_named_as_training_state(pattern: str) -> bool:
    base = names.base_name(pattern).lower()
    return not may_be_a_result(pattern) or bool(names.COMPANION.search(base) or GAN_WEIGHTS.search(base))
