"""Decides whose word counts on what has changed in a shared folder.

A host takes all that was written after it last saw the job for somebody else's. So one that has left the job early
takes the job's later saves for a user's changes.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.jobs.records import AttemptRecord
from raybootstrap.onhost.checkpoints.surveying import Survey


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
        host: {**survey, "ownership": best["ownership"], "touched": best["touched"], "edits": best["edits"]}
        for host, survey in surveys.items()
    }


def missing(surveys: Mapping[str, Survey], job: str, attempts: Sequence[AttemptRecord]) -> list[str]:
    """Lists absent hosts that alone know whether the newer saves in a shared folder are the job's, and whole."""
    away: set[str] = set()
    for survey in surveys.values():
        record = survey["ownership"]
        if record and record["is_shared"] and record["job"] == job and any(map(names.is_state, survey["touched"])):
            away.update(host for later in attempts[record["order"][-1] + 1 :] for host in later.hosts)
    return sorted(away.difference(surveys))
