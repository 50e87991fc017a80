"""Finds results or downloads that follow each other too closely to be proven, and so would hold up every snapshot.

The pieces of a long save look the same for a while. They differ in that they end, and then come again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import NEW_SECONDS, SIGNS_OF_TRAINING, STILL_SAVING_SECONDS, Candidate
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.kinds import (
    LONGEST_SAVE_SECONDS,
    MOST_PIECES,
    PAUSE_FACTOR,
    as_pieces,
    with_most_steps,
)
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import is_a_ranks_result, series_key
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import Shape

# A series is endless once it has held snapshots up for so long, and so often a new file has followed a finished one.
HELD_UP_SECONDS, SUCCESSORS = 30, 2
# Files with no number need more, since a save may well be a few of them.
UNNUMBERED_SUCCESSORS = 8
# A job that has begun so many collectives before a series begins has trained, and is more likely saving.
COLLECTIVES_OF_TRAINING = 50
# One that so many snapshots have added to, and that has never come again, is written once.
GROWING_SNAPSHOTS = 3


@dataclass
class _Run:
    """The files of one pattern that have come since the last snapshot, with no pause that would end a save."""

    began: float
    latest: float
    going_on: GoingOn
    open_files: set[Place] = field(default_factory=set)
    begun: int = 0
    finished: int = 0
    successors: int = 0
    # How many successors it had when the job saved its weights again.
    at_next_save: int | None = None
    was_saving: bool = False
    follows_training: bool | None = None

    def seconds(self, now: float) -> float:
        """How long it has lasted. A pause counts only once another file has followed it."""
        return min(now, self.latest + NEW_SECONDS) - self.began

    def has_outwaited_its_files(self, now: float) -> bool:
        """Whether its pause is like one between two saves. Ranks that write in turn make all pauses alike."""
        # A single file has no pause to compare it with. A run with none has just had a snapshot.
        return self.begun != 1 and now - self.latest > PAUSE_FACTOR * (self.latest - self.began)

    def has_trained(self, now: float) -> bool:
        """A save may have a collective or a line of output for each piece. Training has more, or goes on for longer."""
        in_the_save = 0 if self.seconds(now) >= STILL_SAVING_SECONDS else 2 * self.successors
        return self.going_on.trained >= SIGNS_OF_TRAINING + in_the_save


@dataclass
class _Series:
    # The steps in the name of its folder.
    folder: tuple[str, ...]
    is_numbered: bool
    is_like_weights: bool
    # Whether its names have a bare number that could be a step. A pause then ends a save, and so holds nothing up.
    may_have_steps: bool
    # Whether it may be of ranks that each write at their own pace, so that the job as a whole never pauses for long.
    is_by_rank: bool
    # The most files that it had before it came again.
    earlier: int
    # Whether the job has written a checkpoint since it began.
    is_beside_a_checkpoint: bool
    files: set[Place] = field(default_factory=set)
    # By host.
    newest: dict[str, str] = field(default_factory=dict)
    run: _Run | None = None
    is_endless: bool = False
    # How long the job had run when it began. It is 0 for one that a snapshot had.
    lead_in: float = 0
    # Whether the job has trained or saved meanwhile.
    is_beside_training: bool = False
    # Whether the job has deleted one of its files.
    is_cache: bool = False
    # How many snapshots have each had files of it under new names, and how many names it had at the last.
    snapshots: int = 0
    saved_names: int = 0
    unsaved: set[Place] = field(default_factory=set)

    @property
    def is_needed(self) -> bool:
        """Whether a restart can't do without it. Beside a checkpoint, it must not delay the copies."""
        return not self.is_beside_a_checkpoint and not self.is_cache

    def is_running(self, now: float) -> bool:
        return self.run is not None and now - self.run.latest < NEW_SECONDS

    def has_paused(self, run: _Run, now: float) -> bool:
        could_end_a_save = self.may_have_steps and (not self.is_by_rank or run.has_outwaited_its_files(now))
        return not self.is_running(now) and (could_end_a_save or self.is_beside_a_checkpoint)

    def is_too_long_for_a_save(self, run: _Run, now: float) -> bool:
        is_like_a_save = run.was_saving or (self.is_like_weights and run.successors < MOST_PIECES)
        has_lasted = run.seconds(now) >= (STILL_SAVING_SECONDS if is_like_a_save else HELD_UP_SECONDS)
        is_many = run.successors >= (SUCCESSORS if self.is_numbered else UNNUMBERED_SUCCESSORS)
        return has_lasted and is_many and len(self.files) > self.earlier


class EndlessSeries:
    def __init__(
        self, kind_of: Callable[[str], Kind], restored: Iterable[Place], habits: Sequence[Shape], needs_every_rank: bool
    ) -> None:
        self._kind_of, self._needs_every_rank = kind_of, needs_every_rank
        self._series: dict[str, _Series] = {}
        self._started: float | None = None
        self._has_run = 0.0
        saved = Counter(pattern for shape in habits for pattern in set().union(*shape) if names.is_checkpoint(pattern))
        self._has_saved_often = any(times > 1 and not series_key(pattern) for pattern, times in saved.items())
        for place in restored:
            if series := self._series_of(0, place, is_rewrite=False):
                series.files.add(place)

    @property
    def new_results(self) -> Iterator[Place]:
        """Yields the files that a restart would need, and that no snapshot has."""
        for series in self._series.values():
            if series.is_endless and series.is_needed:
                yield from series.unsaved

    def has(self, pattern: str) -> bool:
        series = self._series.get(series_key(pattern))
        return bool(series and series.is_endless)

    def is_needed(self, pattern: str) -> bool:
        return self._series[series_key(pattern)].is_needed

    def is_written_once(self, name: str) -> bool:
        if not (series := self._series.get(self._key_of(name))):
            return False
        # Saves with plain names, like `net_600.pt`, grow too, unless the job deletes them.
        only_grows = series.is_numbered and not series.earlier and not series.is_cache
        return series.is_endless or (only_grows and series.snapshots >= GROWING_SNAPSHOTS)

    def is_latest_of_several(self, place: Place) -> bool:
        series = self._series.get(self._key_of(place[1]))
        return bool(series and series.is_numbered and len(series.files) > 1 and series.newest.get(place[0]) == place[1])

    def observe(self, now: float, writes: Iterable[Write], is_open: Callable[[Place], bool]) -> None:
        """Takes one sample's writes."""
        self._started = now if self._started is None else self._started
        self._has_run, has_saved = now - self._started, False
        for write in writes:
            place = (write.place[0], names.without_temporary_mark(write.place[1]))
            if not (series := self._series_of(now, place, write.was_finished or not write.was_there)):
                has_saved |= names.is_checkpoint(place[1])
                continue
            run = series.run = series.run or _Run(now, now, GoingOn(self._needs_every_rank))
            run.latest = now
            series.unsaved.add(write.place)
            if place not in series.files:
                series.files.add(place)
                series.newest[place[0]] = place[1]
                run.open_files.add(write.place)
        for series in self._series.values():
            series.is_beside_a_checkpoint |= has_saved
            if series.run:
                _follow(series.run, now, is_open)
                if series.has_paused(series.run, now):
                    series.run = None

    def note_signs(self, signs: Signs) -> None:
        for run in self._runs():
            run.going_on.observe(signs)
            run.was_saving |= run.going_on.is_saving
            if run.follows_training is None and signs.processes:
                run.follows_training = any(one.collectives >= COLLECTIVES_OF_TRAINING for one in signs.processes)

    def note_next_save(self) -> None:
        for run in self._runs():
            if run.at_next_save is None and run.successors >= SUCCESSORS:
                run.at_next_save = run.successors

    def note_deleted(self, place: Place) -> None:
        if series := self._series.get(self._key_of(place[1])):
            series.unsaved.discard(place)
            series.is_cache |= not names.is_temporary(place[1])

    def note_proof(self, candidate: Candidate) -> None:
        saved = {(file.writer, file.name) for file in candidate.files} if self._series else set()
        checkpoints = {self._key_of(name) for _, name in candidate.writes if names.is_checkpoint(name)}
        for key, series in self._series.items():
            if not saved.isdisjoint(series.unsaved) and len(series.files) > series.saved_names:
                series.snapshots, series.saved_names = series.snapshots + 1, len(series.files)
            series.is_beside_a_checkpoint |= bool(checkpoints - {key, ""})
            series.unsaved -= saved
            if run := series.run:
                going_on = GoingOn(self._needs_every_rank)
                series.run = _Run(run.latest, run.latest, going_on, run.open_files, begun=len(run.open_files))

    def find(self, now: float, unproven: Callable[[], Iterable[str]]) -> bool:
        """Returns whether a series has now turned out to be endless. `unproven` names the unproven weights."""
        has_found = False
        for series in self._series.values():
            # What comes beside a checkpoint, with no training, may be a part of that save.
            series.is_endless &= series.is_beside_training or not series.is_beside_a_checkpoint
            if series.is_endless or not (run := series.run):
                continue
            has_outlasted = run.at_next_save is not None and run.successors >= run.at_next_save + SUCCESSORS
            series.is_beside_training = has_outlasted or run.has_trained(now)
            if series.is_like_weights and not has_outlasted and self._has_a_twin(series):
                continue
            may_be_a_save = series.is_beside_a_checkpoint or run.follows_training or run.seconds(now) < series.lead_in
            if has_outlasted or (
                series.is_too_long_for_a_save(run, now)
                and (series.is_beside_training or not (may_be_a_save or self._await_proof(unproven())))
            ):
                series.is_endless = has_found = True
        return has_found

    def count_rapid_saves(self, now: float) -> int:
        """Counts the saves of several numbered files that have followed each other with no pause."""
        like_weights = (series for series in self._series.values() if series.is_like_weights and not series.is_endless)
        return max(
            (
                series.run.successors
                for series in like_weights
                if series.run and series.is_too_long_for_a_save(series.run, now) and self._has_a_twin(series)
            ),
            default=0,
        )

    def _has_a_twin(self, series: _Series) -> bool:
        """Whether other weights come in step with it, as `D_7.pth` with `G_7.pth`. Each pair is then a save."""
        others = (other for other in self._series.values() if other is not series and other.is_like_weights)
        return any(other.run and other.run.successors >= SUCCESSORS for other in others)

    def _await_proof(self, weights: Iterable[str]) -> bool:
        """Whether a checkpoint is among these, apart from series that are still coming."""
        found = (self._series.get(self._key_of(name)) for name in weights if names.is_checkpoint(name))
        return not all(series and series.run and series.run.successors >= SUCCESSORS for series in found)

    def _key_of(self, name: str) -> str:
        return series_key(self._kind_of(name).pattern)

    def _runs(self) -> list[_Run]:
        return [series.run for series in self._series.values() if series.run]

    def _series_of(self, now: float, place: Place, is_rewrite: bool) -> _Series | None:
        """Begins the series anew if this file has come before, or comes after a pause in another step's folder."""
        kind = self._kind_of(place[1])
        if not (key := series_key(kind.pattern)):
            return None
        folder, series = kind.steps[: names.folder_name(kind.pattern).count("#")], self._series.get(key)
        # The newest may be opened several times before it is finished.
        is_again = series and is_rewrite and place in series.files and series.newest.get(place[0]) != place[1]
        if not series or is_again or (folder != series.folder and not series.is_running(now)):
            earlier = max(series.earlier, len(series.files)) if series else 0
            is_numbered = "*" in names.base_name(as_pieces(kind.pattern))
            is_like_weights = place[1].endswith((".pt", ".pth", ".bin", ".safetensors"))
            may_have_steps = not kind.is_labelled and bool(with_most_steps(place[1]).steps)
            is_by_rank = is_a_ranks_result(kind.pattern)
            series = self._series[key] = _Series(
                folder, is_numbered, is_like_weights, may_have_steps, is_by_rank, earlier, self._has_saved_often
            )
            # A save takes less time than the work before it.
            series.lead_in = min(self._has_run, LONGEST_SAVE_SECONDS)
        series.folder = folder
        return series


def _follow(run: _Run, now: float, is_open: Callable[[Place], bool]) -> None:
    begun = run.finished + len(run.open_files)
    still_open = set(filter(is_open, run.open_files))
    run.finished, run.open_files = begun - len(still_open), still_open
    run.latest = now if still_open else run.latest
    if begun > run.begun and run.finished > run.successors:
        run.successors += 1
    run.begun = begun
