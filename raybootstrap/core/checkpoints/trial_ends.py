"""Tells a trial that has ended from one that has stopped in the middle of a save.

Its last writes may be unlike any save: it renames its model, deletes its checkpoints, or writes the best weights alone.
No next save ever comes to settle that.
"""

from __future__ import annotations

import re
from typing import Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS, as_pieces
from raybootstrap.core.checkpoints.samples import Sample, Write
from raybootstrap.core.checkpoints.trial import Trial

OF_AN_END = re.compile(rf"result|final|summary|success|{names.DONE.pattern}")
# After a file of its own that says so. One of the driver's may be about another trial, and takes the longer time.
OWN_WORD_SECONDS, DRIVERS_WORD_SECONDS = 60, LONGEST_SAVE_SECONDS / 2
# How far two hosts' clocks may differ.
CLOCKS_SECONDS = 1


def has_ended(now: float, trial: Trial, samples: Iterable[Sample], rest: Trial) -> bool:
    quiet_since = trial.tracker.quiet_since
    if not trial.tracker.is_in_a_save or now - quiet_since < OWN_WORD_SECONDS:
        return False
    writes = list(trial.tracker.unproven)
    unfinished = {name for sample in samples for name in (*sample.torn, *sample.being_written)}
    if any(name in unfinished or names.is_temporary(name) for _, name in (write.place for write in writes)):
        return False
    last = max(writes, key=lambda write: write.at)
    if _says_so(last, trial):
        return True
    # A driver's table of results also changes when a trial has failed.
    drivers = (write for proof in rest.waiting for write in proof.candidate.writes.values())
    lists = (write for write in drivers if names.is_named_as_done(write.place[1]))
    lags = ((write.stamp.mtime_ns - last.stamp.mtime_ns) / 1e9 for write in lists)
    return now - quiet_since >= DRIVERS_WORD_SECONDS and any(-CLOCKS_SECONDS < lag < OWN_WORD_SECONDS for lag in lags)


def _says_so(write: Write, trial: Trial) -> bool:
    """Not if it is a file that has come before weights in earlier saves, as the results of an evaluation may."""
    name = write.place[1]
    if write.was_there or names.step_folder(name) or not OF_AN_END.search(names.base_name(name).lower()):
        return False
    own = as_pieces(trial.tracker.kind_of(name).pattern)
    orders = ([as_pieces(pattern) for burst in shape for pattern in burst] for shape in trial.record.habits)
    return not any(any(map(names.is_state, order[order.index(own) + 1 :])) for order in orders if own in order)
