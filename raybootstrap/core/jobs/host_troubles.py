"""Decides which of the troubles that hosts have at a failure are worth telling."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Sequence

from raybootstrap.core.jobs import known_errors
from raybootstrap.core.jobs.records import FailureRecord, HostTrouble

MOST_TOLD = 4
ABOUT_FILES = re.compile("|".join([known_errors.FAILED_WRITE, known_errors.NO_ROOM, known_errors.BROKEN_MOUNT]))
SOMETHING_WAS_KILLED = re.compile(rf"killed by signal: Killed|exited unexpectedly|{known_errors.ACTOR_DIED.pattern}")


def added_to(failure: FailureRecord, troubles: Sequence[HostTrouble]) -> FailureRecord:
    """Returns the failure with the troubles that bear on it. Those of its own host come first."""
    text = "\n".join(failure.last_lines)
    told = [trouble for trouble in troubles if _bears_on(trouble, failure, text)]
    told.sort(key=lambda trouble: trouble.host != failure.host)
    # A share is full on every host at once.
    distinct = {trouble.message: trouble for trouble in reversed(told)}
    told = [trouble for trouble in told if distinct[trouble.message] is trouble]
    if failure.kind == "exit" and any(trouble.kind == "memory-killer" for trouble in told):
        failure = replace(failure, kind="out-of-memory")
    return replace(failure, troubles=tuple(told[:MOST_TOLD]))


def _bears_on(trouble: HostTrouble, failure: FailureRecord, text: str) -> bool:
    if trouble.kind == "memory-killer":
        # Its count is the whole host's, so it may have ended another user's process.
        was_killed = failure.signal == "SIGKILL" or bool(SOMETHING_WAS_KILLED.search(text))
        return was_killed and trouble.host == failure.host
    if trouble.kind == "other-disk":
        return trouble.host == failure.host and bool(ABOUT_FILES.search(text))
    if trouble.kind == "other-mount":
        return trouble.host == failure.host and (failure.kind == "hang" or bool(ABOUT_FILES.search(text)))
    return True
