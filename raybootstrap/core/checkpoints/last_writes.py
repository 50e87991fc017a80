"""Tells a training run that has ended from one that has stopped in the middle of a save. It may be a job, or a trial.

Its last writes may be unlike any save: it renames its model, deletes its checkpoints, or writes the best weights alone.
No next save ever comes to settle that, so only the files that follow them can.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Collection, Mapping

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS, as_pieces
from raybootstrap.core.checkpoints.samples import Sample, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.checkpoints.trial import Trial

# What a job may write because it hangs.
OF_A_FAILURE = re.compile(r"trace|dump|core|error|crash|fail|debug|stack")
# After a file that says so, and after one that only suggests it.
SAID_SECONDS, SUGGESTED_SECONDS = 60, LONGEST_SAVE_SECONDS / 2
# How far two hosts' clocks may differ.
CLOCKS_SECONDS = 1
# Weights that come within this share of the time between two saves are no regular save.
EARLY_SHARE = 0.5


def has_ended(now: float, trial: Trial, samples: Mapping[str, Sample]) -> bool:
    tracker = trial.tracker
    if not tracker.is_in_a_save or now - tracker.quiet_since < SAID_SECONDS:
        return False
    # A job's own tracker proves any save that is not in doubt, and learns from it.
    if not trial.key and not (trial.has_weights and tracker.is_in_doubt):
        return False
    writes = list(tracker.unproven)
    if _are_unfinished(writes, samples) or _lack_pieces(writes, trial):
        return False
    weights_at = max((write.at for write in writes if names.is_state(write.place[1], write.stamp.size)), default=0)
    if any(write.at >= weights_at and _says_so(write, trial) for write in writes):
        return True
    if trial.listed_as_of == tracker.quiet_since:
        return _is_early(weights_at, trial) or now - tracker.quiet_since >= SUGGESTED_SECONDS
    return _has_turned_to_other_work(now, trial, writes, samples)


def note_drivers_lists(now: float, trial: Trial, rest: Trial) -> None:
    """Notes it if a file like `done.json` has followed the trial's last write at once."""
    tracker = trial.tracker
    if not tracker.is_in_a_save or now not in (rest.changed_at, trial.changed_at):
        return
    last = max(tracker.unproven, key=lambda write: write.at)
    lags = ((file, (file.mtime_ns - last.stamp.mtime_ns) / 1e9) for file in rest.tracker.contents)
    tables = [file.name for file, lag in lags if -CLOCKS_SECONDS < lag < SAID_SECONDS and _is_a_table(file)]
    # A table of results also changes when another trial ends, just as this one hangs in a regular save.
    if any(map(names.is_named_as_done, tables)) or (tables and _is_early(last.at, trial)):
        trial.listed_as_of = tracker.quiet_since


def _is_a_table(file: SavedFile) -> bool:
    return names.is_named_as_an_end(file.name) and not names.is_checkpoint(file.name, file.size)


def _is_early(at: float, trial: Trial) -> bool:
    return len(trial.saves) > 1 and at - trial.saves[-1] < EARLY_SHARE * (trial.saves[-1] - trial.saves[-2])


def _are_unfinished(writes: Collection[Write], samples: Mapping[str, Sample]) -> bool:
    being_written = {name for sample in samples.values() for name in sample.being_written}
    unfinished = being_written.union(*(sample.torn for sample in samples.values()))
    written = (write.place[1] for write in writes)
    return any(map(names.is_state, being_written)) or any(
        name in unfinished or names.is_temporary(name) for name in written
    )


def _lack_pieces(writes: Collection[Write], trial: Trial) -> bool:
    """Whether some ranks have not written their shards."""
    counts = Counter(trial.tracker.kind_of(write.place[1]).pattern for write in writes)
    return any(count < trial.tracker.usual_count(pattern) for pattern, count in counts.items())


def _says_so(write: Write, trial: Trial) -> bool:
    """Not if it is a file that has come before weights in earlier saves, as the results of an evaluation may."""
    # Results may follow each save of a job, while another rank or a thread has yet to write its part.
    name, words = write.place[1], names.OF_AN_END if trial.key else names.OF_FINISHED_WORK
    if write.was_there or names.step_folder(name) or not words.search(names.base_name(name).lower()):
        return False
    own = as_pieces(trial.tracker.kind_of(name).pattern)
    orders = ([as_pieces(pattern) for burst in shape for pattern in burst] for shape in trial.record.habits)
    return not any(any(map(names.is_state, order[order.index(own) + 1 :])) for order in orders if own in order)


def _has_turned_to_other_work(
    now: float, trial: Trial, writes: Collection[Write], samples: Mapping[str, Sample]
) -> bool:
    """Whether a kind of file that the job has never saved has followed the last one that is like a save's."""
    tracker, known = trial.tracker, set(map(as_pieces, trial.record.patterns))
    usual = (write for write in writes if as_pieces(tracker.kind_of(write.place[1]).pattern) in known)
    last = max(usual, key=lambda write: write.at, default=None)
    if not last or now - last.at < SUGGESTED_SECONDS:
        return False
    # While it trains on, a next save will come. A trial can't tell its steps from the others'.
    if not trial.key and last.step and any(sample.step_at(math.inf) > last.step for sample in samples.values()):
        return False
    # A job that wrote it soon after may have hung since. A trial gives no later sign.
    since_ns = last.stamp.mtime_ns + (0 if trial.key else SUGGESTED_SECONDS * 1e9)
    later = [file for file in tracker.contents if file.mtime_ns > since_ns and _may_be_a_result(file.name)]
    earlier = (file for file in tracker.contents if later and file.mtime_ns <= last.stamp.mtime_ns)
    known.update(as_pieces(tracker.kind_of(file.name).pattern) for file in earlier)
    return any(as_pieces(tracker.kind_of(file.name).pattern) not in known for file in later)


def _may_be_a_result(name: str) -> bool:
    return not names.is_log(name) and not OF_A_FAILURE.search(names.base_name(name).lower())
