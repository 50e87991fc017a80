"""The writes of one save, which lasts until the job writes one of its files again."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Iterable, Mapping

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.going_on import GoingOn
from raybootstrap.core.checkpoints.kinds import PAUSE_FACTOR, PIECE_SECONDS
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import Shape, without


class CurrentSave:
    def __init__(self, kind_of: Callable[[str], Kind], first: Iterable[Write] = (), is_apart: bool = True) -> None:
        self._kind_of = kind_of
        self._began_apart = is_apart
        self._times_written: Counter[Place] = Counter()
        # Its bursts that are proven, and the writes since.
        self.proven: Shape = []
        self._has_proven_weights = False
        self.burst: dict[Place, Write] = {}
        # When each file was last written.
        self._written: dict[Place, float] = {}
        self._steps: dict[str, set[tuple[str, ...]]] = {}
        for write in first:
            self.add(write)

    def add(self, write: Write) -> None:
        kind = self._kind_of(write.place[1])
        self.burst[write.place] = write
        self._written[_final(write.place)] = write.at
        self._steps.setdefault(kind.pattern, set()).add(kind.steps)

    def count_writes(self, host: str, times_written: Mapping[str, int]) -> None:
        for name, times in times_written.items():
            if write := self.burst.get((host, name)):
                self._times_written[write.place] += times

    def note_gap(self) -> None:
        """Writes went uncounted, so the burst may hold files of two saves."""
        if self.burst:
            self._began_apart = False

    def note_proof(self, shape: Shape) -> None:
        self._has_proven_weights |= bool(self.state_names)
        self.proven, self.burst, self._began_apart, self._times_written = shape, {}, True, Counter()

    @property
    def is_apart(self) -> bool:
        """False if it ran into another save, so that it may hold files of both.

        If that was between two samples, the only sign is a file that was written more often than an older one.
        """
        most = 0
        is_rewritten = any(times > 1 for times in self._times_written.values())
        for write in sorted(self.burst.values(), key=lambda write: -write.at) if is_rewritten else ():
            if (times := max(1, self._times_written[write.place])) < most:
                return False
            most = times
        return self._began_apart

    def remove(self, place: Place) -> None:
        if self.burst.pop(place, None) and names.is_temporary(place[1]):
            # It is about to appear under its final name.
            self._written.pop(_final(place), None)

    def forget(self, is_forgotten: Callable[[str], bool]) -> None:
        """Drops patterns that have turned out to be no part of a save from the bursts that are proven."""
        self.proven = without(self.proven, is_forgotten)

    def is_repeated_by(self, write: Write, has_paused: bool, going_on: GoingOn | None) -> bool:
        """Whether it writes one of this save's files again, in place or under the next step.

        `going_on` has what the ranks did since the burst stopped.
        """
        if _final(write.place) in self._written:
            return (write.was_finished or not write.was_there) and not self._is_a_closing_note(write)
        kind = self._kind_of(write.place[1])
        steps = self._steps.get(kind.pattern)
        if not steps or kind.steps in steps:
            return False
        if kind.is_labelled or not has_paused:
            return kind.is_labelled
        if write.was_there:
            # A slot, or an earlier run's epoch, if one such file has just proved to be a save by itself.
            return len(steps) == 1 and any(kind.pattern in burst for burst in self.proven)
        # A number with no label may count the files of one save. Those come with no pause, or from one call that saves.
        if going_on and going_on.is_saving and self._was_written_after(write.at - PIECE_SECONDS):
            return False
        if len(steps) == 1:
            return True
        if going_on:
            return bool(going_on.trained)
        # In `ckpt_200_0.pt`, the number that all files of the proven save had in common is its step.
        return any(set(column) != {new} for new, column in zip(kind.steps, zip(*steps)) if len(set(column)) == 1)

    def _is_a_closing_note(self, write: Write) -> bool:
        """Whether a small file follows the weights at once, and was last written long before them, as at step 0."""
        # After a whole save, a best model and then this file are rather the start of the next.
        if self._has_proven_weights or names.is_state(write.place[1], write.stamp.size):
            return False
        times = [other.at for other in self.burst.values() if names.is_state(other.place[1], other.stamp.size)]
        if not times:
            return False
        before, after = min(times) - self._written[_final(write.place)], write.at - max(times)
        return after < PIECE_SECONDS and before > max(1, PAUSE_FACTOR * after)

    def _was_written_after(self, time: float) -> bool:
        return any(write.at > time for write in self.burst.values())

    def has_pattern(self, pattern: str) -> bool:
        return pattern in self._steps

    @property
    def state_names(self) -> list[str]:
        return [name for (_, name), write in self.burst.items() if names.is_state(name, write.stamp.size)]

    @property
    def seconds(self) -> float:
        """How long the burst took. Settings that the job wrote as it started do not lengthen its first save."""
        state = set(self.state_names)
        times = [write.at for (_, name), write in self.burst.items() if name in state or not state]
        return max(times) - min(times)

    @property
    def shape(self) -> Shape:
        return [*self.proven, dict(Counter(self._kind_of(name).pattern for _, name in self.burst))]

    @property
    def counts(self) -> Counter[str]:
        return sum(map(Counter, self.shape), Counter())


def _final(place: Place) -> Place:
    name = names.without_temporary_mark(place[1])
    return place if name == place[1] else (place[0], name)
