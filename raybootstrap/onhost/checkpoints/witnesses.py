"""Decides whose word counts on what has changed in a job's folder.

A host takes all that was written after it last saw the job for somebody else's. So one that has left the job early
takes its later saves in a shared folder for a user's changes.
"""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Sequence

from raybootstrap.onhost.checkpoints.surveying import Survey
from raybootstrap.onhost.checkpoints.unseen_changes import UNSEEN_SECONDS


class PastAttempt(NamedTuple):
    """Of this job, or of one that it goes on from."""

    order: tuple[int, ...]
    hosts: Sequence[str]
    seconds_since_end: float
    # Of its newest snapshot, if it failed.
    digest: str = ""
    # Whether it failed for want of disk space or quota.
    had_no_room: bool = False


def by_the_best(surveys: Mapping[str, Survey]) -> dict[str, Survey]:
    """Takes the surveys of hosts that share a folder, and gives each the account of the one that saw the job last."""
    known = [
        ((record["order"], record["left"] is not None, survey["has_watched"], -survey["unseen_seconds"]), survey)
        for survey in surveys.values()
        if (record := survey["ownership"])
    ]
    if len(known) < 2:
        return dict(surveys)
    best = max(known, key=lambda pair: pair[0])[1]
    return {
        host: {
            **survey,
            "ownership": best["ownership"],
            "changes": best["changes"],
            "has_watched": best["has_watched"],
            "unseen_seconds": best["unseen_seconds"],
        }
        for host, survey in surveys.items()
    }


def missing(surveys: Mapping[str, Survey], history: Sequence[PastAttempt]) -> list[str]:
    """Lists absent hosts that alone know whether the newer saves in a shared folder are the job's, and whole."""
    away: set[str] = set()
    for survey in surveys.values():
        if (record := survey["ownership"]) and record["is_shared"] and survey["changes"]["has_later_weights"]:
            missed = (past for past in history if _has_missed(survey, tuple(record["order"]), past))
            away.update(host for past in missed for host in past.hosts)
    return sorted(away.difference(surveys))


def _has_missed(survey: Survey, order: tuple[int, ...], past: PastAttempt) -> bool:
    """A spare has missed the attempt that it was in only if it went away before the end."""
    has_left_early = not survey["has_watched"] and survey["unseen_seconds"] > past.seconds_since_end + UNSEEN_SECONDS
    return past.order > order or (past.order == order and has_left_early)


def of_the_last_attempt(surveys: Mapping[str, Survey], attempts: Iterable[tuple[int, ...]]) -> dict[str, Survey]:
    """Picks the hosts where the job ran last. On one that it has left, its files are stale, and no change counts.

    `attempts` has the orders of those that are known to have run.
    """
    orders = {host: tuple(record["order"]) for host, survey in surveys.items() if (record := survey["ownership"])}
    latest = max([*orders.values(), *attempts], default=())
    return {host: surveys[host] for host, order in orders.items() if order == latest}
