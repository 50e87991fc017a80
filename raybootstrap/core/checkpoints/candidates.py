"""A burst of writes that has stopped, and how much training proves it to be a whole save."""

from __future__ import annotations

from dataclasses import dataclass, field

from raybootstrap.core.checkpoints.going_on import GoingOn
from raybootstrap.core.checkpoints.habits import Doubt, Verdict
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape, Standing, TrialRecord

# A save like the last ones needs one sign of training, or this long with no write.
USUAL_SECONDS = 5
# Any other needs several signs, over a time that depends on the doubt.
SIGNS_OF_TRAINING, NEW_SECONDS, DOUBTED_SECONDS, STILL_SAVING_SECONDS = 3, 3, 30, 300
# Ranks that neither print nor use collectives only show that they run.
SIGNS_OF_RUNNING, RUNNING_SECONDS = 10, 60


@dataclass
class Candidate:
    files: list[SavedFile]
    # Of its own save so far, and of the job's latest.
    shape: Shape
    habits: list[Shape]
    verdict: Verdict
    # The burst's writes: when the last was made, how long they took, and whether any was of weights or the like.
    writes: dict[Place, Write]
    written_at: float
    seconds: float
    has_state: bool
    standing: Standing = "whole"
    # The pause before a note that came again, which may instead be the first file of the next save.
    note_lag: float = 0
    # The step of the optimizer after which all of its weights were written, or 0 if there is none.
    step: int = 0
    trials: dict[str, TrialRecord] = field(default_factory=dict)

    def is_proven_by(self, going_on: GoingOn, quiet: float, *, is_usual: bool, is_apart: bool) -> bool:
        """`quiet` is the time since the last write. `is_apart` is False if it ran into the save before."""
        doubt = self.verdict.doubt
        if doubt >= Doubt.GRAVE or quiet < self.note_lag:
            return False
        if doubt == Doubt.UNTIL_A_STEP and not (self.step and going_on.has_stepped):
            return False
        if not doubt and is_usual:
            return bool(going_on.trained) or (is_apart and quiet >= USUAL_SECONDS)
        # What it lacks may come after an evaluation, for as long as the weights have not changed.
        may_be_saving = going_on.is_saving or (doubt and self.step and not going_on.has_stepped)
        seconds = STILL_SAVING_SECONDS if may_be_saving else DOUBTED_SECONDS if doubt else NEW_SECONDS
        has_trained = going_on.trained >= SIGNS_OF_TRAINING
        # Ranks that hang after the first note of the next save may run too.
        is_running_enough = self.note_lag < USUAL_SECONDS and doubt < Doubt.UNTIL_TRAINING
        has_run = is_running_enough and going_on.ran >= SIGNS_OF_RUNNING and quiet >= RUNNING_SECONDS
        # A slow save may only have paused again, unless training stopped for it and has now resumed.
        own_pause = 0 if self.step and going_on.has_stepped else min(self.seconds, RUNNING_SECONDS)
        return quiet >= max(seconds, own_pause) and (has_trained or has_run)
