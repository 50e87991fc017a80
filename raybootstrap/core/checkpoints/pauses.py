"""How long a job goes without writing weights, between its saves and within one."""

from __future__ import annotations

import math
from collections import deque

from raybootstrap.core.checkpoints.samples import Write

# A pause is within a save if the one that led up to the save was so many times as long.
SHORT_FACTOR = 4
# The time that a script takes to start says nothing of its pace, so this stands for the pause before its first save.
FIRST_SECONDS = 40


class Pauses:
    def __init__(self) -> None:
        self._busy_until = -math.inf
        # The longest before each of the last two saves, since one may follow another at once as an epoch ends.
        self._before_saves: deque[float] = deque(maxlen=2)
        # The longest since the current save's first weights, and since the first that are not proven.
        self.in_save = self.in_burst = 0.0
        # The one between the save's proven weights and the rest.
        self.before_burst = 0.0

    @property
    def is_first_save(self) -> bool:
        return not self._before_saves

    def before(self, write: Write) -> float:
        return max(0, write.at - self._busy_until)

    def is_short(self, pause: float) -> bool:
        return SHORT_FACTOR * pause < max(self._before_saves, default=FIRST_SECONDS)

    def note_busy(self, now: float) -> None:
        self._busy_until = max(now, self._busy_until)

    def note_weights(self, write: Write, *, is_first_of_save: bool, is_first_of_burst: bool) -> None:
        pause = self.before(write) if math.isfinite(self._busy_until) else 0
        self.in_burst = 0 if is_first_of_save or is_first_of_burst else max(self.in_burst, pause)
        if is_first_of_save or is_first_of_burst:
            self.before_burst = 0 if is_first_of_save else pause
        if not is_first_of_save:
            self.in_save = max(self.in_save, pause)
        elif self._before_saves:
            self._before_saves[-1] = max(self._before_saves[-1], pause)
        self.note_busy(write.at)

    def note_next_save(self) -> None:
        self._before_saves.append(self.in_save)
        self.in_save = 0
