"""Tells trials that save in step from those that each have their own pace.

The members of an ensemble may be named like trials, and yet resume only from saves of one step. So a trial's save waits
for those that have always come with it. Trials that merely began together then wait a little too.
"""

from __future__ import annotations

from typing import Collection, Sequence

from raybootstrap.core.checkpoints.candidates import SIGNS_OF_TRAINING
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS
from raybootstrap.core.checkpoints.trial import Proof, Trial

# Saves come together if they are closer than this share of the time between two, and than this time.
TOGETHER_SHARE, TOGETHER_SECONDS = 0.25, 120
# A first save has no pace to go by.
FIRST_TOGETHER_SECONDS = 10
COMPARED_SAVES = 2
# The pause after a loop of saves is more than so many times the longest within it.
LOOPS_PAUSE_FACTOR = 2


def must_wait(now: float, signs: Signs, trial: Trial, proof: Proof, others: Collection[Trial]) -> bool:
    written_at = proof.candidate.written_at
    if proof.candidate.standing == "part":
        return False
    # A list of finished trials, or Ray Tune's state, must not be ahead of the saves that it names.
    if not trial.key and any(now - LONGEST_SAVE_SECONDS < other.unreleased_since <= written_at for other in others):
        return True
    if not trial.key and any(other.waits_for_an_evaluation(written_at) for other in others):
        return True
    if len(proof.saves) < 2:
        began = (other.unproven_since for other in others if trial.key and other.key and not other.saves)
        return any(abs(time - written_at) < FIRST_TOGETHER_SECONDS and now - time < TOGETHER_SECONDS for time in began)
    *earlier, saved_at = proof.saves
    if saved_at != trial.saves[-1]:
        # It has saved again without them.
        return False
    window = min(TOGETHER_SECONDS, TOGETHER_SHARE * (saved_at - earlier[-1]))
    cycles = list(zip(earlier, proof.saves[1:]))[-COMPARED_SAVES:]
    followers = set.intersection(*(_followers(*cycle, others) for cycle in cycles))
    due = {other for other in followers if sum(time > earlier[-1] for time in other.saves) == 1}
    due.update(other for other in others if _have_come_together(earlier, other.saves, window))
    if due and now - saved_at > 2 * window + max(other.saves[-1] for other in due) - earlier[-1]:
        proof.going_on.observe(signs)
    has_gone_on_without_them = proof.going_on.trained >= SIGNS_OF_TRAINING
    return any(not has_gone_on_without_them or now - LONGEST_SAVE_SECONDS < one.unproven_since < now for one in due)


def _followers(start: float, end: float, others: Collection[Trial]) -> set[Trial]:
    """Finds those that saved in turn after it, in a long loop, if one pause between two of its saves stands out."""
    saves = [(time, other) for other in others for time in other.saves if start < time < end]
    times = sorted([start, end, *(time for time, _ in saves)])
    *gaps, (pause, paused_at) = sorted((later - time, time) for time, later in zip(times, times[1:]))
    is_a_loop = bool(gaps) and gaps[-1][0] < min(TOGETHER_SECONDS, pause / LOOPS_PAUSE_FACTOR)
    return {other for time, other in saves if is_a_loop and time <= paused_at}


def _have_come_together(saves: Sequence[float], others: Sequence[float], window: float) -> bool:
    pairs = list(zip(reversed(saves), reversed(others)))[:COMPARED_SAVES]
    return bool(pairs) and all(abs(own - other) <= window for own, other in pairs)


def have_run_together(one: Trial, other: Trial) -> bool:
    have_saved_again = len(one.saves) > 1 and len(other.saves) > 1
    return have_saved_again and one.saves[0] < other.saves[-1] and other.saves[0] < one.saves[-1]


def drift_apart(one: Trial, other: Trial) -> bool:
    """Whether the time between their saves changes, as that between the parts of one save does not."""
    *settled, latest = one.saves
    window = TOGETHER_SHARE * (latest - settled[0]) / len(settled)
    since_both_began = (time for time in settled if time > other.saves[0] - window)
    distances = [min(abs(time - others) for others in other.saves) for time in since_both_began]
    return bool(distances) and max(distances) - min(distances) > window
