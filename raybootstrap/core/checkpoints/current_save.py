"""The writes of one save, which lasts until the job writes one of its files again."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Collection, Iterable, Iterator, Mapping

from raybootstrap.core.checkpoints import end_markers, names
from raybootstrap.core.checkpoints.candidates import SIGNS_OF_TRAINING
from raybootstrap.core.checkpoints.going_on import GoingOn
from raybootstrap.core.checkpoints.habits import Habits, as_closing
from raybootstrap.core.checkpoints.kinds import PIECE_SECONDS, as_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.pauses import Pauses
from raybootstrap.core.checkpoints.pieces import Pieces
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import Shape, renamed, without
from raybootstrap.core.checkpoints.weights import Weights

# A note from this long before the weights, as from the job's start, does not stand in for one that should follow them.
STALE_NOTE_SECONDS = 10
# Writes on two hosts that are closer than this may have come in either order.
BETWEEN_HOSTS_SECONDS = 0.25


class CurrentSave:
    def __init__(
        self, kind_of: Callable[[str], Kind], weights: Weights, habits: Habits, pauses: Pauses, pieces: Pieces
    ) -> None:
        self._kind_of, self._weights, self._habits, self._pauses = kind_of, weights, habits, pauses
        self._pieces = pieces
        self.begin()

    def begin(self, first: Iterable[Write] = (), is_apart: bool = True) -> None:
        """Forgets the last save. `first` has the writes that the next has made already."""
        self._began_apart = is_apart
        self._times_written: Counter[Place] = Counter()
        # Its bursts that are proven, and the writes since.
        self.proven: Shape = []
        # The patterns of its weights, and of those that are proven.
        self._of_weights: set[str] = set()
        self._of_proven_weights: set[str] = set()
        # The hosts and patterns of the weights that a pause has followed, whatever their numbers are taken for.
        self._stopped_on_hosts: set[tuple[str, str]] = set()
        # The first of them that is no best model, whatever its numbers are taken for.
        self.opener = ""
        # By host, and apart from a best model.
        self.last_weights: dict[str, Write] = {}
        self.burst: dict[Place, Write] = {}
        # The burst's notes that came again after the weights, each with the pause before it.
        self.repeated_notes: dict[Place, float] = {}
        # The notes of progress that have come since its last weights.
        self.late_notes: dict[Place, Write] = {}
        # When each file was last written.
        self._written: dict[Place, float] = {}
        # Files that lost their names as soon as they were written. A script may use one such name for all its files.
        self._drafts: set[Place] = set()
        self._stale_notes: Counter[str] = Counter()
        # The patterns of the weights that were written since the burst last stopped.
        self._unpaused: set[str] = set()
        self._steps: dict[str, set[tuple[str, ...]]] = {}
        # By pattern: the numbers that all its files have in common, by their places in the name.
        self._common: dict[str, set[tuple[int, str]]] = {}
        for write in first:
            self.add(write)

    def add(self, write: Write) -> None:
        kind = self._kind_of(write.place[1])
        self.burst[write.place] = write
        if write.place not in self._drafts:
            self._written[_final(write.place)] = write.at
        if self._weights.include(write):
            self._of_weights.add(kind.pattern)
            self._unpaused.add(kind.pattern)
            self.late_notes = {}
            if not names.is_best(write.place[1]):
                self.last_weights[write.place[0]] = write
                self.opener = self.opener or as_pieces(kind.pattern)
        elif self.has_proven_weights and end_markers.may_close_a_save(kind.pattern):
            self.late_notes[write.place] = write
        self._steps.setdefault(kind.pattern, set()).add(kind.steps)
        self._common.setdefault(kind.pattern, set(enumerate(kind.steps))).intersection_update(enumerate(kind.steps))

    def count_writes(self, host: str, times_written: Mapping[str, int]) -> None:
        for name, times in times_written.items():
            if (write := self.burst.get((host, name))) and self._weights.include(write):
                self._times_written[write.place] += times

    def note_gap(self) -> None:
        """Writes went uncounted, so the burst may hold files of two saves."""
        if self.burst:
            self._began_apart = False

    def note_first_weights(self) -> None:
        """Notes that ran into each other before these say nothing of this save."""
        self._began_apart, self._times_written = True, Counter()

    def set_apart_notes(self, weights_at: float) -> None:
        """Makes a burst of the notes from well before its first weights, so that later saves do not wait for them."""
        stale = (name for (_, name), at in self._written.items() if at < weights_at - STALE_NOTE_SECONDS)
        early = [place for place, write in self.burst.items() if write.at < weights_at - PIECE_SECONDS]
        self._stale_notes = Counter(self._kind_of(name).pattern for name in stale)
        if counts := Counter(self._kind_of(name).pattern for _, name in early):
            self.proven = [*self.proven, dict(counts)]
        for place in early:
            self.remove(place)

    def note_stop(self) -> None:
        self._unpaused.clear()
        weights = (place for place, write in self.burst.items() if self._weights.include(write))
        self._stopped_on_hosts.update((host, as_pieces(self._kind_of(name).pattern)) for host, name in weights)

    def note_proof(self, shape: Shape) -> None:
        self.note_stop()
        self._of_proven_weights, self.repeated_notes = set(self._of_weights), {}
        self.proven, self.burst, self._began_apart, self._times_written = shape, {}, True, Counter()

    @property
    def has_weights(self) -> bool:
        return not self._of_weights.isdisjoint(self._weights.patterns)

    @property
    def has_proven_weights(self) -> bool:
        return not self._of_proven_weights.isdisjoint(self._weights.patterns)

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
        self.repeated_notes.pop(place, None)
        if self.burst.pop(place, None) and names.is_temporary(place[1]) and place not in self._drafts:
            # It is about to appear under its final name.
            self._written.pop(_final(place), None)

    def note_deleted(self, place: Place) -> None:
        is_a_draft = place in self.burst and self._kind_of(place[1]).pattern in self._unpaused
        self.remove(place)
        if is_a_draft:
            self._drafts.add(place)

    def forget(self, is_forgotten: Callable[[str], bool]) -> None:
        """Drops patterns that have turned out to be no part of a save from the bursts that are proven."""
        self.proven = without(self.proven, is_forgotten)

    def rename(self, old: str, place: Place) -> None:
        """Takes note that its one file of the pattern `old` has got another."""
        if old not in self._steps:
            return
        kind = self._kind_of(place[1])
        self.proven = renamed(self.proven, old, kind.pattern)
        self._steps[kind.pattern], self._common[kind.pattern] = {kind.steps}, set(enumerate(kind.steps))
        for patterns in (self._of_weights, self._of_proven_weights):
            patterns.update([kind.pattern] * (old in patterns))

    def is_repeated_by(self, write: Write, going_on: GoingOn | None) -> bool:
        """Whether it writes one of this save's files again, in place or under the next step, or else opens a save.

        `going_on` has what the ranks did since the burst stopped.
        """
        if write.place in self._drafts and not write.was_there:
            return self._is_a_draft_of_the_next(write)
        if _final(write.place) in self._written:
            return write.was_finished or not write.was_there
        if self._pieces.are_continued_by(write):
            return False
        own_steps = {last.step for last in self.last_weights.values() if last.step}
        if self._pauses.before(write) > PIECE_SECONDS and self._pieces.comes_again(write, own_steps):
            return True
        kind = self._kind_of(write.place[1])
        steps = self._steps.get(kind.pattern)
        if not steps or kind.steps in steps:
            return self._is_numbered_anew(write, kind.pattern) or (
                not steps and self._opens_a_save(write, kind.pattern)
            )
        has_paused = kind.pattern not in self._unpaused if self._weights.include(write) else not self._unpaused
        if kind.is_labelled or not has_paused:
            return kind.is_labelled
        if write.was_there:
            # A slot, or an earlier run's epoch, if one such file has just proved to be a save by itself.
            return len(steps) == 1 and any(kind.pattern in burst for burst in self.proven)
        return self._has_a_new_step(write, kind, going_on)

    def _is_a_draft_of_the_next(self, write: Write) -> bool:
        last, final = self.last_weights.get(write.place[0]), _final(write.place)
        if last and write.step and write.step == last.step:
            return False
        names_its_file = final != write.place and final in self._written
        return names_its_file or self._pauses.is_an_interval(self._pauses.before(write))

    def _has_a_new_step(self, write: Write, kind: Kind, going_on: GoingOn | None) -> bool:
        """A number with no label may count the files of one save, which come with no pause, or from one call."""
        if going_on and going_on.is_saving and self._was_written_after(write.at - PIECE_SECONDS):
            return False
        common, pause = self._common[kind.pattern], self._pauses.before(write)
        is_soon = self._pauses.is_short(pause)
        if len(self._steps[kind.pattern]) == 1:
            # `model_500_fp16.pt` may follow `model_500_fp32.pt`. `run_42/ckpt_1000.pt` shares only its run's number.
            shared = [place for place, _ in common.intersection(enumerate(kind.steps))]
            may_be_the_runs = self._pauses.could_be_a_quick_epoch(pause)
            of_the_run = names.folder_name(kind.pattern).count("#") if may_be_the_runs else 0
            shares_a_step = any(place >= min(of_the_run, len(kind.steps) - 1) for place in shared)
            is_untrained = going_on is not None and going_on.trained < SIGNS_OF_TRAINING
            return not (self._weights.include(write) and is_soon and is_untrained and shares_a_step)
        # In `ckpt_200_0.pt`, the number that all files of the save had in common is its step.
        has_a_new_step = not common.issubset(enumerate(kind.steps))
        return bool(going_on.trained) or (has_a_new_step and not is_soon) if going_on else has_a_new_step

    def _is_numbered_anew(self, write: Write, pattern: str) -> bool:
        """In `ckpt_1_0.pt` either number could be a rank. But a host's files of one save come together."""
        is_alike = as_pieces(pattern) == self.opener and (write.place[0], self.opener) in self._stopped_on_hosts
        if not is_alike or write.was_there or names.PIECE_NUMBER.search(pattern):
            return False
        # A file that the save has not had may have come just before.
        pause = max(self._pauses.before(write), self._pauses.before_burst if self._weights.are_unproven else 0)
        if not self._pauses.could_be_training(pause):
            return False
        # One that shares its step with the others is still due, if earlier saves had so many.
        return "#" not in pattern or self.counts[pattern] >= self._habits.usual_count(pattern)

    def _opens_a_save(self, write: Write, pattern: str) -> bool:
        """Whether it is of another slot, or of weights or a note that come first in the saves that have them."""
        if self.has_weights and not self._weights.include(write) and self._habits.precedes_weights(pattern):
            return self._pauses.is_an_interval(self._pauses.before(write))
        is_late = self.has_proven_weights and not self._weights.are_unproven and self._weights.include(write)
        if not is_late or not self._pauses.could_be_training(self._pauses.before(write)):
            return False
        return self._habits.opens(pattern) or self._is_of_another_slot(write, pattern)

    def _is_of_another_slot(self, write: Write, pattern: str) -> bool:
        """Whether it is like `ckpt_b.pt` after `ckpt_a.pt`, with training in between."""
        if write.step and any(write.step == last.step for last in self.last_weights.values()):
            return False
        return names.without_slot(pattern) in map(names.without_slot, self._of_proven_weights)

    @property
    def patterns(self) -> Collection[str]:
        return self._steps.keys()

    def _was_written_after(self, time: float) -> bool:
        return any(write.at > time for write in reversed(self.burst.values()))

    def has_pattern(self, pattern: str) -> bool:
        return pattern in self._steps

    @property
    def without_drafts(self) -> list[Write]:
        """Lists the burst's writes, except those whose names say nothing of what they are."""
        return [write for place, write in self.burst.items() if place not in self._drafts]

    @property
    def state_names(self) -> list[str]:
        return [name for (_, name), write in self.burst.items() if self._weights.include(write)]

    @property
    def seconds(self) -> float:
        """How long the burst took. Settings that the job wrote as it started do not lengthen its first save."""
        state = set(self.state_names)
        times = [write.at for (_, name), write in self.burst.items() if name in state or not state]
        return max(times) - min(times)

    @property
    def step(self) -> int:
        """The step of the optimizer after which all of the burst's weights were written, or 0 if there is none."""
        steps = {write.step for write in self.burst.values() if self._weights.include(write)}
        return steps.pop() if len(steps) == 1 else 0

    @property
    def shape(self) -> Shape:
        counts = Counter(self._kind_of(name).pattern for _, name in self.burst)
        return [*self.proven, {**counts, **dict.fromkeys(self._closing_notes(), 1)}]

    def _closing_notes(self) -> Iterator[str]:
        """A note that comes both before and after the weights counts twice, so that a save waits for the second."""
        for (host, name), write in self.burst.items():
            closing = as_closing(self._kind_of(name).pattern)
            is_twice = (host, name) in self.repeated_notes or self._habits.has_proven(closing)
            if is_twice and self.has_weights and all(_follows(write, other) for other in self.last_weights.values()):
                yield closing

    @property
    def counts(self) -> Counter[str]:
        return sum(map(Counter, self.shape), Counter()) - self._stale_notes


def _follows(write: Write, other: Write) -> bool:
    if write.place[0] == other.place[0]:
        return write.stamp.mtime_ns >= other.stamp.mtime_ns
    return write.at > other.at - BETWEEN_HOSTS_SECONDS


def _final(place: Place) -> Place:
    name = names.without_temporary_mark(place[1])
    return place if name == place[1] else (place[0], name)
