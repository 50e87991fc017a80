"""Tells a bug from a passing fault: a bug is the same error again, with no new progress."""

from __future__ import annotations

import re
from typing import Sequence

from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord
from raybootstrap.core.nccl import messages

SHORT_SECONDS = 300
# Two attempts did the same amount of work if their collectives, or else their times, differ by less than this share.
SAME_COLLECTIVES, SAME_TIME = 0.05, 0.1
# Longer attempts ended at the same place only if their collectives differ by less than so many seconds' worth.
LONG_SECONDS, SAME_PLACE_SECONDS = 3600, 120
# Or if so many in a row are alike.
MOST_ALIKE = 10
ERROR_CHARACTERS = 200
# What differs each time that one error comes: ranks, addresses, sizes, ids and temporary names.
VARYING = re.compile(r"\btmp\w+|\w*\d[\w.]*")


def error_of(failure: FailureRecord) -> str:
    """Returns a text that is equal for two failures of one kind, on whichever host and rank."""
    if errors := messages.last_error(failure.last_lines):
        return VARYING.sub("#", messages.bare(errors[0]))[:ERROR_CHARACTERS]
    return f"{failure.kind} {failure.signal or failure.exit_status}"


def since_progress(attempts: Sequence[AttemptRecord], hang_seconds: float) -> list[AttemptRecord]:
    """Lists the failed attempts since the job last got further, beginning with the one that did."""
    start = len(attempts) - 1
    # A fault that was found may be what the earlier failures came from.
    while start and attempts[start - 1].cause != "hardware" and not _got_further(attempts[: start + 1], hang_seconds):
        start -= 1
    return list(attempts[start:])


def is_short(attempt: AttemptRecord, hang_seconds: float) -> bool:
    return _seconds_worked(attempt, hang_seconds) < SHORT_SECONDS


def has_counted_on(attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the last attempt printed a step or an epoch beyond all the earlier ones'."""
    *earlier, last = attempts
    return any(
        count > max((attempt.reached[name] for attempt in earlier if name in attempt.reached), default=count)
        for name, count in last.reached.items()
    )


def _got_further(attempts: Sequence[AttemptRecord], hang_seconds: float) -> bool:
    *earlier, last = attempts
    before = earlier[-1]
    if has_counted_on(attempts):
        return True
    did_the_same = _did_the_same_work(before, last, hang_seconds)
    if last.saved and all(last.saved != attempt.saved for attempt in earlier):
        # A script that saves and never loads makes new saves on each way to the same bug.
        return not (did_the_same and last.reached and last.reached == before.reached)
    if is_short(last, hang_seconds) or (did_the_same and not _may_be_by_chance(attempts, hang_seconds)):
        return False
    # It may have saved where we can't see. An epoch may last for many saves, so only an equal step is the same place.
    return not (last.reached.keys() - {"epoch", "epochs", "microepoch"} and last.reached == before.reached)


def _did_the_same_work(one: AttemptRecord, other: AttemptRecord, hang_seconds: float) -> bool:
    if is_short(one, hang_seconds) and is_short(other, hang_seconds):
        # Their samples are too far apart to tell.
        return True
    if one.collectives and other.collectives:
        return abs(one.collectives - other.collectives) < SAME_COLLECTIVES * one.collectives
    seconds = _seconds_worked(one, hang_seconds)
    return abs(seconds - _seconds_worked(other, hang_seconds)) < SAME_TIME * seconds


def _may_be_by_chance(attempts: Sequence[AttemptRecord], hang_seconds: float) -> bool:
    """A leak or a token that expires ends long attempts after much the same work, wherever the training stands."""
    *_, one, other = attempts
    seconds, latest = _seconds_worked(one, hang_seconds), attempts[-MOST_ALIKE:]
    are_many = len(latest) == MOST_ALIKE and all(_did_the_same_work(each, other, hang_seconds) for each in latest)
    if seconds <= LONG_SECONDS or are_many:
        return False
    if not (one.collectives and other.collectives):
        return not (one.reached and one.reached == other.reached)
    return abs(one.collectives - other.collectives) >= one.collectives * SAME_PLACE_SECONDS / seconds


def _seconds_worked(attempt: AttemptRecord, hang_seconds: float) -> float:
    has_hung = attempt.failure is not None and attempt.failure.kind == "hang"
    return (attempt.ended or attempt.started) - attempt.started - (hang_seconds if has_hung else 0)
