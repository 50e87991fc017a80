"""Tells the files that are no part of a save: logs, reports of a status, streams, and files that stay open."""

from __future__ import annotations

import math
from typing import Callable, Iterable, Mapping, NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import may_be_a_result
from raybootstrap.core.checkpoints.samples import Place, Sample, Write
from raybootstrap.core.checkpoints.series import EndlessSeries
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.checkpoints.streams import Streams
from raybootstrap.core.checkpoints.weights import Weights

# A file that stays open for so long is not being saved. Weights get the longer time.
OPEN_SECONDS, STATE_OPEN_SECONDS = 3, 600
# A file that is written so often with no weights in between has a pace of its own.
OWN_PACE_WRITES = 3
# A write that follows another within this time counts as half, since it may begin an epoch as the other ends a save.
OWN_PACE_SECONDS = 1
# A file like `checkpoint.json` is a report only if it comes more often than this.
STATE_PACE_SECONDS = 10
# A list gets a snapshot of its own this often. It is copied whole, so a large one waits for longer.
LIST_SECONDS, LIST_BYTES_A_SECOND = 15, 1 << 20


class _Pace(NamedTuple):
    """How often a file was written since the weights were, and when and under which steps the last time."""

    writes: float = 0
    at: float = -math.inf
    steps: tuple[str, ...] = ("",)


class SideFiles:
    def __init__(self, endless: EndlessSeries, weights: Weights, reports: Iterable[str]) -> None:
        """`reports` has the patterns of those that earlier attempts found."""
        self._endless, self._weights = endless, weights
        self._open_since: dict[Place, float] = {}
        self._growing: set[Place] = set()
        # Files with no step count one by one, since ranks may take turns to write theirs within one save.
        self._paces: dict[tuple[str, Place | None], _Pace] = {}
        self._reports = set(reports)
        self.has_new_reports = False
        # The sizes of the lists that have changed since the last snapshot.
        self._new_lists: dict[Place, int] = {}
        self.streams = Streams()
        # Writes that are passed over until their files are closed.
        self.held_open: dict[Place, Write] = {}

    def observe(self, now: float, samples: Mapping[str, Sample]) -> None:
        places = ((host, name) for host, sample in samples.items() for name in sample.being_written)
        self._open_since = {place: self._open_since.get(place, now) for place in places}
        self._growing = {(host, name) for host, sample in samples.items() for name in sample.growing}

    def note_writes(self, writes: list[tuple[Write, Kind]]) -> set[str]:
        """Takes one sample's writes, and returns the patterns that have turned out to be of reports.

        In a job that has no weights, the small files are the save.
        """
        began, again = math.inf, {}
        for write, kind in writes:
            if self.is_output(write.place[1], kind.pattern):
                continue
            if names.may_be_a_list(write.place[1]) and self.is_log(write.place, kind.pattern):
                self._new_lists[write.place] = write.stamp.size
            key = (kind.pattern, None if kind.steps else write.place)
            pace = self._paces.get(key, _Pace())
            if self._weights.include(write):
                began = min(began, write.at)
            elif names.is_state(write.place[1]) and write.at - pace.at > STATE_PACE_SECONDS:
                again[key] = _Pace(1, write.at, kind.steps)
            elif (write.was_finished and not kind.steps) or kind.steps != pace.steps:
                again[key] = _Pace(
                    pace.writes + (1 if write.at - pace.at > OWN_PACE_SECONDS else 0.5), write.at, kind.steps
                )
        has_state = began < math.inf
        self._paces.update({key: pace for key, pace in again.items() if pace.at < began})
        found: set[str] = set()
        if has_state or self._weights.are_unproven:
            found = {key[0] for key, pace in self._paces.items() if pace.writes >= OWN_PACE_WRITES} - self._reports
        if has_state:
            self._paces.clear()
        self._reports |= found
        self.has_new_reports |= any(kind.pattern in self._reports for _, kind in writes)
        return found

    def note_proof(self) -> None:
        self.has_new_reports, self._new_lists = False, {}

    def has_lists_due(self, seconds_since_proof: float, has_saved_again: bool) -> bool:
        """Weights that were written once may be a download. A snapshot must not give them a newer report."""
        seconds = max(LIST_SECONDS, sum(self._new_lists.values()) / LIST_BYTES_A_SECOND)
        is_due = (
            bool(self._new_lists)
            and seconds_since_proof >= seconds
            and (self._are_lists_its_work or not has_saved_again)
        )
        return is_due and (not self._weights.has_a_checkpoint or all(map(names.is_log, self._reports)))

    @property
    def _are_lists_its_work(self) -> bool:
        """With no checkpoint, a file like `answers.jsonl` or `done.txt` is what a job resumes from."""
        return all(map(may_be_a_result, self._weights.patterns))

    def forget_reports(self) -> None:
        """Counts status files as part of a save again, for a job that turns out to have no weights."""
        self._reports.clear()

    def take_closed(self) -> list[Write]:
        return [self.held_open.pop(place) for place in list(self.held_open) if not self.is_open(place)]

    @property
    def has_an_open_array(self) -> bool:
        """Whether a file of weights or results stays open, and is not just the next of a series."""
        open_state = (place for place, write in self.held_open.items() if names.is_state(place[1], write.stamp.size))
        return not all(map(self._endless.is_latest_of_several, open_state))

    def sort_out(self, files: Iterable[SavedFile], kind_of: Callable[[str], Kind]) -> list[SavedFile]:
        """Gives each file its role in a snapshot, and leaves out weights and results that are still being written."""
        others, saved, needs_lists = [], [], self._are_lists_its_work
        for file in files:
            place, pattern = (file.writer, file.name), kind_of(file.name).pattern
            if self._endless.has(pattern):
                if self.is_finished(place):
                    others.append(file._replace(role="save" if self._endless.is_needed(pattern) else "older"))
                continue
            is_held_open = place in self.held_open
            if is_held_open and (names.is_state(file.name, file.size) or self._endless.is_latest_of_several(place)):
                continue
            if self.streams.has(file.name) and self.is_open(place):
                continue
            if file.role == "report" or (not is_held_open and self._is_report(file, pattern)):
                others.append(file._replace(role="report"))
            elif file.role == "log" or is_held_open or self.is_log(place, pattern):
                is_needed = needs_lists and names.may_be_a_list(file.name) and not self.streams.has(file.name)
                others.append(file._replace(role="report" if is_needed else "log"))
            else:
                saved.append(file)
        return [*with_roles(saved, kind_of), *others]

    def _is_report(self, file: SavedFile, pattern: str) -> bool:
        """Whether it is written anew each time, unlike a log, and under one name, unlike a series of samples."""
        is_a_log = file.role == "log" or (file.writer, file.name) in self._growing or names.is_log(file.name)
        is_one_note = (
            "#" not in pattern and names.may_be_a_note(file.name, file.size) and not self.streams.has(file.name)
        )
        return pattern in self._reports and is_one_note and not is_a_log

    def is_log(self, place: Place, pattern: str) -> bool:
        is_aside = pattern in self._reports or self.streams.has(place[1])
        return is_aside or place in self._growing or names.is_log(place[1])

    def is_growing(self, place: Place) -> bool:
        return place in self._growing

    def is_output(self, name: str, pattern: str) -> bool:
        return self.streams.has(name) or self._endless.has(pattern)

    def is_finished(self, place: Place) -> bool:
        return not self.is_open(place) and not names.is_temporary(names.base_name(place[1]))

    def is_open(self, place: Place) -> bool:
        return place in self._open_since

    def stays_open(self, now: float, place: Place, is_state: bool) -> bool:
        return now - self._open_since.get(place, now) > (STATE_OPEN_SECONDS if is_state else OPEN_SECONDS)
