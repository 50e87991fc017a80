"""What follows a failed attempt. It is a function of the job's history alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints.resuming import has_another_save_to_try
from raybootstrap.core.jobs import repeats
from raybootstrap.core.jobs.records import AttemptRecord, JobSpec

# So many failures in a row end a job that gets no further, though each has another error.
MOST_FRUITLESS = 10
FIRST_PAUSE_SECONDS, LATER_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2, 10, 300
# Restarts slow down once one host's hardware has ended more than so many of the recent short attempts.
REPEATS, RECENT = 6, 14


class Step(NamedTuple):
    goes_on: bool
    # For the log.
    words: str
    pause: float = 0


def next_step(attempts: Sequence[AttemptRecord], spec: JobSpec) -> Step:
    if attempts[-1].notes_read:
        return Step(True, "restarting, at no cost to --max-restarts")
    attempts = [attempt for attempt in attempts if not attempt.notes_read]
    if not spec.recover:
        used, most = len(attempts), spec.max_restarts
        return Step(True, f"restart {used} of {most}") if used <= most else Step(False, "")
    if attempts[-1].cause == "hardware":
        return _after_a_fault_of_the_hardware(attempts, spec)
    fruitless = repeats.since_progress(attempts, spec.hang_seconds)
    short = _short_streak(attempts, spec.hang_seconds, until_counted_on=True)
    if (count := max(len(fruitless), len(short))) >= MOST_FRUITLESS + spec.max_restarts:
        return Step(False, f"giving up after {count} failures in a row with no sign of new progress")
    if _says_nothing_of_the_job(attempts[-1]):
        pause = _pause(sum(map(_says_nothing_of_the_job, fruitless)))
        return Step(True, f"retrying in {pause:g} s", pause)
    own = (attempt.failure for attempt in fruitless if not _says_nothing_of_the_job(attempt))
    errors = [repeats.error_of(failure) for failure in own if failure]
    used = len(errors) - len(set(errors))
    if not errors or errors[-1] not in errors[:-1]:
        return Step(True, f"retrying in {FIRST_PAUSE_SECONDS} s", FIRST_PAUSE_SECONDS)
    if used <= spec.max_restarts:
        return Step(True, f"the same error again, so restart {used} of {spec.max_restarts}", LATER_PAUSE_SECONDS)
    if len(attempts) > 2 and errors.count(errors[-1]) == 2 and has_another_save_to_try(attempts):
        return Step(True, "retrying, in case the save that it resumed from is at fault", FIRST_PAUSE_SECONDS)
    return Step(False, "the same error came again, with no new progress")


def left_out(attempts: Sequence[AttemptRecord]) -> list[str]:
    """Lists the hosts that the job takes only if it has no others, with the one to avoid most at the end."""
    latest_first = dict.fromkeys(attempt.suspect for attempt in reversed(attempts) if attempt.suspect)
    return list(latest_first)[::-1]


def replaceable(suspects: Sequence[str], gpus: Mapping[str, int], used: Collection[str]) -> list[str]:
    """Lists the suspects that a driver can do without. `gpus` has each usable host, and `used` its last attempt's."""
    spares = sorted((host for host in gpus if host not in used and host not in suspects), key=gpus.__getitem__)
    avoided = []
    for host in (host for host in reversed(suspects) if host in gpus):
        if host not in used:
            avoided.append(host)
        elif spare := next((spare for spare in spares if gpus[spare] >= gpus[host]), None):
            spares.remove(spare)
            avoided.append(host)
    return avoided


def keeping_places(before: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """A spare takes the ranks of the host that it stands in for, so that the rest keep theirs."""
    kept = set(before).intersection(chosen)
    spares = [host for host in chosen if host not in kept]
    placed = [host if host in kept else spares.pop(0) for host in before if host in kept or spares]
    return [*placed, *spares]


def with_lost_time(attempts: Sequence[AttemptRecord], resumed_from: float | None) -> list[AttemptRecord]:
    """Marks all that these attempts did after the snapshot that the next one starts from."""

    def lost(attempt: AttemptRecord) -> float:
        return max(0, (attempt.ended or attempt.started) - max(attempt.started, resumed_from or 0))

    return [replace(attempt, seconds_lost=max(attempt.seconds_lost, lost(attempt))) for attempt in attempts]


def _says_nothing_of_the_job(attempt: AttemptRecord) -> bool:
    """Whether a process of ours or Ray's ended, or a mount was seen to be broken."""
    troubles = attempt.failure.troubles if attempt.failure else ()
    return attempt.is_ours or any(trouble.kind in ("mount", "other-mount") for trouble in troubles)


def _after_a_fault_of_the_hardware(attempts: Sequence[AttemptRecord], spec: JobSpec) -> Step:
    streak, host = _short_streak(attempts, spec.hang_seconds), _host_of(attempts[-1])
    # The same hardware, failing at once again and again, is not being fixed.
    count = sum(_host_of(attempt) == host for attempt in streak[:RECENT] if attempt.cause == "hardware")
    return Step(
        True, "restarting, at no cost to --max-restarts", _pause(len(streak) - REPEATS) if count > REPEATS else 0
    )


def _short_streak(
    attempts: Sequence[AttemptRecord], hang_seconds: float, until_counted_on: bool = False
) -> list[AttemptRecord]:
    """Lists the latest short attempts, the last first.

    With `until_counted_on` it ends at a fault of the hardware, or at a step that no earlier attempt had printed.
    """
    streak = []
    for end in range(len(attempts), 0, -1):
        attempt = attempts[end - 1]
        if not repeats.is_short(attempt, hang_seconds):
            break
        if until_counted_on and (attempt.cause == "hardware" or repeats.has_counted_on(attempts[:end])):
            break
        streak.append(attempt)
    return streak


def _pause(count: int) -> float:
    return float(min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2 ** min(count - 1, 10))) if count > 0 else 0


def _host_of(attempt: AttemptRecord) -> str | None:
    return attempt.failure.host if attempt.failure else None
