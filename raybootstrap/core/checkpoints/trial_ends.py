"""Tells a trial that has ended from one that has stopped in the middle of a save.

Its last writes may be unlike any save: it renames its model, deletes its checkpoints, or writes the best weights alone.
No next save ever comes to settle that.
"""

from __future__ import annotations

import re
from typing import Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS
from raybootstrap.core.checkpoints.samples import Sample, Write
from raybootstrap.core.checkpoints.trial import Trial

OF_AN_END = re.compile(rf"result|final|summary|success|{names.DONE.pattern}")
# After a file of its own that says so. One of the driver's may be about another trial, and takes the longer time.
OWN_WORD_SECONDS, DRIVERS_WORD_SECONDS = 60, LONGEST_SAVE_SECONDS / 2


def has_ended(now: float, trial: Trial, samples: Iterable[Sample], rest: Trial) -> bool:
    quiet_since = trial.tracker.quiet_since
    if not trial.tracker.is_in_a_save or now - quiet_since < OWN_WORD_SECONDS:
        return False
    writes = list(trial.tracker.unproven)
    unfinished = {name for sample in samples for name in (*sample.torn, *sample.being_written)}
    if any(name in unfinished or names.is_temporary(name) for _, name in (write.place for write in writes)):
        return False
    last = max(writes, key=lambda write: write.at)
    if _says_so(last) and not last.was_there and not names.step_folder(last.place[1]):
        return True
    drivers = (write for proof in rest.waiting for write in proof.candidate.writes.values() if write.at >= last.at)
    return now - quiet_since >= DRIVERS_WORD_SECONDS and any(map(_says_so, drivers))


def _says_so(write: Write) -> bool:
    return bool(OF_AN_END.search(names.base_name(write.place[1]).lower()))
