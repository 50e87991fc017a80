"""How long a job goes without writing weights, between its saves and within one."""

from __future__ import annotations

import math
from collections import deque

from raybootstrap.core.checkpoints.kinds import PIECE_SECONDS
from raybootstrap.core.checkpoints.samples import Write

# A pause is within a save if the one that led up to the save was so many times as long.
SHORT_FACTOR = 4
# No save is still being written after this share of the time, or of the steps, between two saves.
MOST_OF_AN_INTERVAL = 0.75
# The time that a script takes to start says nothing of its pace, so this stands for the pause before its first save.
FIRST_SECONDS = 40
# A longer wait for the first save may be mostly the loading of data, so it counts as this.
LONGEST_LEAD_IN_SECONDS = 480
# A pause within a burst is taken for training only if it is longer than this, whatever the job's pace.
TRAINING_SECONDS = 20


class Pauses:
    def __init__(self) -> None:
        self._started = math.inf
        self.start_over()

    def start_over(self) -> None:
        # How long after the attempt's start its first weights came, and when.
        self._lead_in = self._first_at = 0.0
        self._busy_until = -math.inf
        # The longest before each of the last two saves, since one may follow another at once as an epoch ends.
        self._before_saves: deque[float] = deque(maxlen=2)
        # The longest since the current save's first weights, and since the first that are not proven.
        self.in_save = self.in_burst = 0.0
        # The one between the save's proven weights and the rest.
        self.before_burst = 0.0
        # When the burst's longest pause ended, and the longest since.
        self._resumed_at = self._since_resumed = 0.0

    @property
    def is_first_save(self) -> bool:
        return not self._before_saves

    def before(self, write: Write) -> float:
        return max(0, write.at - self._busy_until)

    def is_short(self, pause: float) -> bool:
        return SHORT_FACTOR * pause < max(self._before_saves, default=FIRST_SECONDS)

    def is_an_interval(self, pause: float) -> bool:
        return pause > MOST_OF_AN_INTERVAL * max(self._before_saves, default=math.inf)

    def could_be_training(self, pause: float) -> bool:
        """Errs the other way for a first save, whose pieces may have an evaluation between them."""
        has_outlasted_its_start = self._busy_until + pause - self._first_at >= self._lead_in
        is_like_the_start = SHORT_FACTOR * pause >= self._lead_in or has_outlasted_its_start
        return not self.is_short(pause) and (is_like_the_start or not self.is_first_save)

    def could_be_a_quick_epoch(self, pause: float) -> bool:
        """Whether a pause after the first save is in keeping with a script that came to that save as quickly."""
        return self.is_first_save and pause > PIECE_SECONDS and SHORT_FACTOR * pause >= self._lead_in

    def split_burst(self, repeat: Write) -> float:
        """Returns when the next save began, if that was after a long pause within the burst, or else infinity."""
        since = max(self._since_resumed, self.before(repeat))
        return self._resumed_at if self.in_burst > max(TRAINING_SECONDS, SHORT_FACTOR * since) else math.inf

    def note_sample(self, now: float) -> None:
        self._started = min(now, self._started)

    def note_busy(self, now: float) -> None:
        self._busy_until = max(now, self._busy_until)

    def note_weights(self, write: Write, *, is_first_of_save: bool, is_first_of_burst: bool, is_a_piece: bool) -> None:
        pause = self.before(write)
        if pause == math.inf:
            self._first_at = write.at
            pause, self._lead_in = 0, min(write.at - self._started, LONGEST_LEAD_IN_SECONDS)
        # The pause before a known piece does not lie between two saves.
        parting = 0 if is_a_piece else pause
        if is_first_of_save or is_first_of_burst:
            self.before_burst = 0 if is_first_of_save else parting
            self.in_burst, self._resumed_at, self._since_resumed = 0, write.at, 0
        elif parting > self.in_burst:
            self.in_burst, self._resumed_at, self._since_resumed = parting, write.at, 0
        else:
            self._since_resumed = max(self._since_resumed, parting)
        if not is_first_of_save:
            self.in_save = max(self.in_save, pause)
        elif self._before_saves:
            self._before_saves[-1] = max(self._before_saves[-1], pause)
        self.note_busy(write.at)

    def note_next_save(self) -> None:
        self._before_saves.append(self.in_save)
        self.in_save = self.in_burst = 0
