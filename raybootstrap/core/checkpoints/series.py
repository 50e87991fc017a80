"""Finds numbered results or downloads that follow each other with no pause, and so would hold up every snapshot.

The pieces of a long save look the same for a while. They differ in that they end, and then come again.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import NEW_SECONDS, SIGNS_OF_TRAINING, STILL_SAVING_SECONDS
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.kinds import SHARED_KINDS, as_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# A series is endless once it has held snapshots up for so long, and so often a new file has followed a finished one.
HELD_UP_SECONDS, SUCCESSORS = 30, 2
# One that so many snapshots have added to, and that has never come again, is written once.
GROWING_SNAPSHOTS = 3


@dataclass
class _Run:
    """The files of one pattern that have come with no pause, since the last snapshot."""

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


@dataclass
class _Series:
    # The steps in the name of its folder.
    folder: tuple[str, ...]
    files: set[Place] = field(default_factory=set)
    # By host.
    newest: dict[str, str] = field(default_factory=dict)
    run: _Run | None = None
    has_come_again: bool = False
    is_endless: bool = False
    # Whether the job has trained or saved meanwhile.
    is_beside_training: bool = False
    # Whether the job has deleted one of its files.
    is_cache: bool = False
    # How many snapshots have each had new files of it.
    snapshots: int = 0
    unsaved: set[Place] = field(default_factory=set)


class EndlessSeries:
    def __init__(self, kind_of: Callable[[str], Kind], restored: Iterable[Place], needs_every_rank: bool) -> None:
        self._kind_of, self._needs_every_rank = kind_of, needs_every_rank
        self._series: dict[str, _Series] = {}
        self._has_checkpoint = False
        for place in restored:
            if series := self._series_of(place, is_rewrite=False):
                series.files.add(place)

    @property
    def new_results(self) -> Iterator[Place]:
        """Yields the files that a restart would need, and that no snapshot has."""
        for series in self._series.values():
            if series.is_endless and not series.is_cache and not self._has_checkpoint:
                yield from series.unsaved

    def has(self, pattern: str) -> bool:
        series = self._series.get(_key(pattern))
        return bool(series and series.is_endless)

    def is_written_once(self, name: str) -> bool:
        series = self._series.get(_key(self._kind_of(name).pattern))
        if not series:
            return False
        return series.is_endless or (series.snapshots >= GROWING_SNAPSHOTS and not series.has_come_again)

    def is_latest_of_several(self, place: Place) -> bool:
        series = self._series.get(_key(self._kind_of(place[1]).pattern))
        return bool(series and len(series.files) > 1 and series.newest.get(place[0]) == place[1])

    def is_needed(self, pattern: str) -> bool:
        """Whether a restart can't do without this endless series. Beside a checkpoint, it must not delay the copies."""
        return not self._has_checkpoint and not self._series[_key(pattern)].is_cache

    def observe(self, now: float, writes: Iterable[Write], is_open: Callable[[Place], bool]) -> None:
        """Takes one sample's writes."""
        for write in writes:
            place = (write.place[0], names.without_temporary_mark(write.place[1]))
            if series := self._series_of(place, write.was_finished or not write.was_there):
                run = series.run = series.run or _Run(now, now, GoingOn(self._needs_every_rank))
                run.latest = now
                series.unsaved.add(write.place)
                if place not in series.files:
                    series.files.add(place)
                    series.newest[place[0]] = place[1]
                    run.open_files.add(write.place)
        for series in self._series.values():
            if series.run:
                _follow(series.run, now, is_open)
                series.run = series.run if now - series.run.latest < NEW_SECONDS else None

    def note_signs(self, signs: Signs) -> None:
        for run in self._runs():
            run.going_on.observe(signs)
            run.was_saving |= run.going_on.is_saving

    def note_next_save(self) -> None:
        for run in self._runs():
            if run.at_next_save is None and run.successors >= SUCCESSORS:
                run.at_next_save = run.successors

    def note_deleted(self, place: Place) -> None:
        if series := self._series.get(_key(self._kind_of(place[1]).pattern)):
            series.unsaved.discard(place)
            series.is_cache |= not names.is_temporary(place[1])

    def note_proof(self, files: Iterable[SavedFile]) -> None:
        saved = {(file.writer, file.name) for file in files} if self._series else set()
        for series in self._series.values():
            series.snapshots += not saved.isdisjoint(series.unsaved)
            series.run, series.unsaved = None, series.unsaved - saved

    def find(self, now: float, weights: Iterable[str]) -> bool:
        """Takes the patterns of the job's weights. Returns whether a series has now turned out to be endless."""
        has_checkpoint = self._has_checkpoint = not all(map(self._is_running, filter(names.is_named_as_save, weights)))
        has_found = False
        for series in self._series.values():
            # What came just before a checkpoint, with no training, may be the start of that save.
            series.is_endless &= series.is_beside_training or not has_checkpoint
            if series.is_endless or not (run := series.run):
                continue
            has_outlasted = run.at_next_save is not None and run.successors >= run.at_next_save + SUCCESSORS
            series.is_beside_training = has_outlasted or run.going_on.trained >= SIGNS_OF_TRAINING
            seconds = STILL_SAVING_SECONDS if run.was_saving else HELD_UP_SECONDS
            is_long = run.successors >= SUCCESSORS and now - run.began >= seconds and not series.has_come_again
            if has_outlasted or (is_long and (series.is_beside_training or not has_checkpoint)):
                series.is_endless = has_found = True
        return has_found

    def _is_running(self, pattern: str) -> bool:
        series = self._series.get(_key(pattern))
        return bool(series and series.run and series.run.successors >= SUCCESSORS)

    def _runs(self) -> list[_Run]:
        return [series.run for series in self._series.values() if series.run]

    def _series_of(self, place: Place, is_rewrite: bool) -> _Series | None:
        """Begins the series anew if this file has come before, or comes in the folder of another step."""
        kind = self._kind_of(place[1])
        series = self._series.get(_key(kind.pattern))
        if not series and not _may_be_an_output(place[1], kind):
            return None
        folder = kind.steps[: names.folder_name(kind.pattern).count("#")]
        if not series:
            series = self._series[_key(kind.pattern)] = _Series(folder)
        # The newest may be opened several times before it is finished.
        is_again = is_rewrite and place in series.files and series.newest.get(place[0]) != place[1]
        if is_again or folder != series.folder:
            series = self._series[_key(kind.pattern)] = _Series(folder, has_come_again=True)
        return series


@functools.lru_cache(SHARED_KINDS)
def _key(pattern: str) -> str:
    """The first files of a series have another pattern than the rest, since their numbers could be ranks."""
    return f"{names.folder_name(pattern)}/{as_pieces(names.base_name(pattern))}"


def _follow(run: _Run, now: float, is_open: Callable[[Place], bool]) -> None:
    begun = run.finished + len(run.open_files)
    still_open = set(filter(is_open, run.open_files))
    run.finished, run.open_files = begun - len(still_open), still_open
    run.latest = now if still_open else run.latest
    if begun > run.begun and run.finished > run.successors:
        run.successors += 1
    run.begun = begun


def _may_be_an_output(name: str, kind: Kind) -> bool:
    base = names.base_name(name).lower()
    if kind.is_labelled or not any(map(str.isdigit, base)) or names.is_log(name):
        return False
    return not (names.SAVE_WORD.search(base) or streams.PIECE.fullmatch(base) or streams.SAVE_FOLDER.search(name))
