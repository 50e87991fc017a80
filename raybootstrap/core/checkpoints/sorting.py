"""Sorts each sample's changes into those of a save, and those of logs, results and the like."""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.contents import Contents, steps_of
from raybootstrap.core.checkpoints.current_save import CurrentSave
from raybootstrap.core.checkpoints.gapless import GaplessSaves
from raybootstrap.core.checkpoints.habits import Habits, as_closing
from raybootstrap.core.checkpoints.kinds import Kinds, as_pieces, with_most_steps
from raybootstrap.core.checkpoints.pauses import Pauses
from raybootstrap.core.checkpoints.pieces import Pieces
from raybootstrap.core.checkpoints.rounds import Rounds
from raybootstrap.core.checkpoints.samples import Listing, Place, Sample, Write, writes_between
from raybootstrap.core.checkpoints.series import EndlessSeries
from raybootstrap.core.checkpoints.side_files import SideFiles
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape, Standing
from raybootstrap.core.checkpoints.step_table import StepTable
from raybootstrap.core.checkpoints.weights import Weights


class Changes(NamedTuple):
    # Those that may be part of a save, in their order.
    writes: list[Write]
    # Whether weights were deleted, or files that the burst had written.
    has_deleted: bool
    # Whether files that were taken for a part of the save have turned out to be none.
    has_found_side_files: bool


class Sorter:
    """Holds all that is known of an attempt's files."""

    def __init__(
        self,
        listings: Mapping[str, Listing],
        restored: Iterable[SavedFile],
        habits: Sequence[Shape],
        standing: Standing,
        ranks: int,
        needs_every_rank: bool,
        step_patterns: Iterable[str],
    ) -> None:
        self.samples = {host: Sample(listing) for host, listing in listings.items()}
        self.sampled_at: float | None = None
        self.kinds = Kinds(ranks, habits, step_patterns)
        self.kind_of = self.kinds.of
        self.contents = Contents(restored)
        places = ((file.writer, file.name) for file in self.contents)
        self.endless = EndlessSeries(self.kind_of, places, habits, needs_every_rank)
        self.weights = Weights(self.contents, self.pattern, needs_every_rank)
        reports = {self.pattern(file.name) for file in self.contents if file.role == "report"}
        self.side = SideFiles(self.endless, self.weights, reports)
        self.habits = Habits(habits, self.weights.patterns, may_end_early=standing == "first")
        self.pauses = Pauses()
        self.pieces = Pieces(self.kind_of, self.contents)
        self.rounds = Rounds(self.kind_of, self.contents)
        self.save = CurrentSave(self.kind_of, self.weights, self.habits, self.pauses, self.pieces)
        self.steps = StepTable(self)
        self.gapless = GaplessSaves(self.kind_of, self.habits.usual_count, needs_every_rank)
        self._has_found_side_files = False
        # All that the latest sample found, whether or not they are part of a save.
        self.latest_writes: list[Write] = []

    def pattern(self, name: str) -> str:
        return self.kind_of(name).pattern

    def take(self, now: float, samples: Mapping[str, Sample]) -> Changes:
        """Applies the hosts' deletions, and the writes that are no part of a save."""
        seconds = 0 if self.sampled_at is None else now - self.sampled_at
        writes = self.latest_writes = [
            write
            for host, new in samples.items()
            for write in writes_between(host, self.samples[host], new, now, seconds)
        ]
        unproven = set(self.save.burst)
        deleted = [place for host, sample in samples.items() for place in self._delete(host, sample.listing)]
        # Slots that move up by one each take the name of the next.
        replaced = (write.place for write in writes if write.was_there and self.weights.include(write))
        for host, name in {*deleted, *replaced} - unproven:
            self.weights.note_moved(host, self.samples[host].listing[name])
        self.samples, self.sampled_at, self._has_found_side_files = {**self.samples, **samples}, now, False
        self.side.observe(now, samples)
        self.pauses.note_sample(now)
        self._look_for_pieces(writes)
        self._look_for_small_steps(writes, [place for place in deleted if not names.is_temporary(place[1])])
        self._look_for_streams(now, writes)
        self._look_for_endless_series(now, writes)
        self._look_for_logs(writes)
        if deleted or self._has_found_side_files:
            self.rounds.forget(self._is_out_of_the_save)
        return Changes(self._without_side_files(now, writes), bool(deleted), self._has_found_side_files)

    def add(self, write: Write) -> None:
        """Applies a write of the current save."""
        pattern = self.pattern(write.place[1])
        if "#" in pattern and not self.save.has_pattern(pattern) and not self.habits.knows(pattern):
            # `optim_1_0.pt` gets another pattern once its epoch is too large for a rank.
            for old in self.habits.patterns.difference(self.save.patterns):
                if as_pieces(old) == as_pieces(pattern) and old.count("#") < pattern.count("#"):
                    self.habits.rename(old, pattern)
        self.save.add(write)
        if self.weights.include(write):
            self.rounds.note_write(write)
        save = self.pieces.add(write, self.contents.last_save + 1)
        self.contents.write(*write.place, write.stamp, write.was_there, save)
        self.weights.note_write(write)
        self.steps.add(write)
        if self.weights.include(write):
            self.gapless.note_write(write)

    def finish_sample(self, now: float, samples: Mapping[str, Sample], has_deleted: bool) -> None:
        """Follows the `add` of each of the sample's writes."""
        for host, sample in samples.items():
            self.save.count_writes(host, sample.times_written)
            if sample.has_gap:
                self.save.note_gap()
        self._look_for_gapless_saves()
        if self.weights.forget_scratch_files(self.habits.knows):
            self.do_without(())
        if has_deleted:
            self.weights.note_deletions_done(now, self.contents)

    def is_current(self, write: Write) -> bool:
        """Whether its file is still as it left it, and is still taken for a part of a save."""
        host, name = write.place
        is_unchanged = self.samples[host].listing.get(name) == write.stamp
        return is_unchanged and not self.side.is_log(write.place, self.pattern(name))

    @property
    def is_writing(self) -> bool:
        return any(map(self.side.is_open, self.save.burst))

    def do_without(self, patterns: Collection[str]) -> None:
        """Stops expecting these kinds of file in a save, and any weights once the job has none."""
        is_forgotten: Callable[[str], bool] = patterns.__contains__
        if not self.weights.patterns:
            self.side.forget_reports()
            is_forgotten = names.is_state
        self.habits.forget(is_forgotten)
        self.save.forget(is_forgotten)

    def _is_out_of_the_save(self, place: Place) -> bool:
        host, name = place
        return name not in self.samples[host].listing or self.pattern(name) not in self.weights.patterns

    def _look_for_pieces(self, writes: list[Write]) -> None:
        for pattern, pieces in self.kinds.pieces_rewritten_by(writes, self.contents).items():
            saves = {file.save for file in pieces}
            # The time between two attempts says nothing of the script's pace.
            were_told_apart = len(saves) > 1 and min(saves) > self.contents.last_restored
            was_found_before = self.habits.knows(as_pieces(pattern)) and not self.habits.knows(pattern)
            if were_told_apart or was_found_before:
                self.kinds.count_as_pieces(pattern)
            if were_told_apart:
                # Each piece was taken for a save, so the habits are wrong, and the next save begins now.
                self.habits.forget({pattern, as_pieces(pattern)}.__contains__)
                self.save.begin(list(self.save.burst.values()))

    def _look_for_gapless_saves(self) -> None:
        if not (patterns := self.gapless.patterns_of_steps()):
            return
        self.kinds.count_as_labelled(patterns)
        self.gapless.clear()
        numbered = [write for write in self.save.burst.values() if self.pattern(write.place[1]) in patterns]
        for write in sorted(numbered, key=lambda write: steps_of(self.kind_of(write.place[1]))):
            self.steps.add(write)
        self.steps.is_needed = True
        self.contents.last_save += 1

    def _look_for_small_steps(self, writes: list[Write], deleted: list[Place]) -> None:
        """Finds that the number in `model_1.pt` was no rank, as its host writes `model_2.pt` in a later save."""
        new_files = {self.pattern(write.place[1]): write for write in writes if not write.was_there}
        known = {as_pieces(pattern) for pattern in (*self.habits.patterns, *self.save.patterns)} if new_files else ()
        stepped = {with_most_steps(write.place[1]).pattern: write for write in new_files.values()}
        unknown = [new for new in stepped if "#" in new and as_pieces(new) in known and not self.habits.knows(new)]
        alike: dict[str, list[Place]] = {as_pieces(new): [] for new in unknown}
        for place in [*deleted, *((file.writer, file.name) for file in self.contents)] if unknown else ():
            alike.get(as_pieces(self.pattern(place[1])), []).append(place)
        for new in unknown:
            earlier, write = alike[as_pieces(new)], stepped[new]
            if len(earlier) == 1 and self._is_of_an_earlier_save(earlier[0], write, writes):
                old = self.pattern(earlier[0][1])
                self.kinds.count_as_steps(new)
                self.habits.rename(old, new)
                self.weights.rename(old, new)
                self.save.rename(old, earlier[0])

    def _is_of_an_earlier_save(self, place: Place, write: Write, writes: list[Write]) -> bool:
        pattern = self.pattern(place[1])
        if place[0] != write.place[0] or pattern == with_most_steps(place[1]).pattern:
            return False
        if self.pieces.are_continued_by(write):
            return False
        if not self.save.has_pattern(pattern):
            return True
        begins_alike = any(as_pieces(self.pattern(other.place[1])) == self.save.opener for other in writes)
        # A note may come first in the next save's folder.
        folder = names.folder_name(as_pieces(pattern))
        begins_alike |= "*" in folder and folder == names.folder_name(self.save.opener)
        kind, pause = self.kind_of(write.place[1]), self.pauses.before(write)
        # As when `G_500.pth` follows `G_0.pth`.
        has_counted_on = kind.pattern != pattern and self.pauses.could_be_a_quick_epoch(pause)
        return begins_alike and (has_counted_on or self.pauses.could_be_training(pause))

    def _look_for_streams(self, now: float, writes: list[Write]) -> None:
        others = [write for write in writes if not streams.item_of(write.place[1])]
        saving = [name for name in self.weights.unproven_names if not streams.item_of(name)]
        saving += (
            write.place[1]
            for write in others
            if names.is_state(write.place[1], write.stamp.size)
            or (write.was_finished and not self.side.is_log(write.place, self.pattern(write.place[1])))
        )
        if self.side.streams.observe(now, (write.place[1] for write in writes if not write.was_there), saving):
            patterns = {self.pattern(file.name) for file in self.contents if self.side.streams.has(file.name)}
            self.weights.forget(patterns)
            self.habits.forget(patterns.__contains__)
            self.save.forget(patterns.__contains__)
            self._has_found_side_files = True

    def _look_for_endless_series(self, now: float, writes: list[Write]) -> None:
        self.endless.observe(now, writes, self.side.is_open)
        if self.endless.find(now, lambda: self.weights.unproven_names):
            self.weights.forget(list(filter(self.endless.has, self.weights.patterns)))
            self.habits.forget(self.endless.has)
            self.save.forget(self.endless.has)
            if not self.weights.patterns:
                self.do_without(())
            self._has_found_side_files = True

    def _look_for_logs(self, writes: list[Write]) -> None:
        """A log like `metrics.json` is taken for a note of each save until it has been seen to grow."""
        growing = (write for write in writes if self.side.is_growing(write.place) and not self.weights.include(write))
        if logs := set(filter(self.habits.knows, (self.pattern(write.place[1]) for write in growing))):
            self._forget_notes(logs)
            self._has_found_side_files = True

    def _forget_notes(self, patterns: set[str]) -> None:
        is_forgotten = {*patterns, *map(as_closing, patterns)}.__contains__
        self.habits.forget(is_forgotten)
        self.save.forget(is_forgotten)

    def _delete(self, host: str, listing: Listing) -> list[Place]:
        """Applies a host's deletions. Returns those of weights, and of files that the burst had written."""
        old, telling = self.samples[host].listing, []
        gone = [] if listing is old else [name for name in old if name not in listing]
        for name in (name for name in gone if not old[name].is_folder):
            is_state = names.is_state(name, old[name].size) and not self.side.is_output(name, self.pattern(name))
            if is_state or (host, name) in self.save.burst:
                telling.append((host, name))
            self.weights.note_deleted((host, name))
            self.contents.delete(host, name)
            self.save.note_deleted((host, name))
            self.side.held_open.pop((host, name), None)
            self.endless.note_deleted((host, name))
            self.gapless.note_deleted(name)
        if folders := [name for name in gone if old[name].is_folder]:
            self.contents.delete_folders(folders, spared=self.save.burst)
        return telling

    def _without_side_files(self, now: float, writes: list[Write]) -> list[Write]:
        """Records the writes that are no part of a save, and returns the rest in their order."""
        if reports := self.side.note_writes([(write, self.kind_of(write.place[1])) for write in writes]):
            self._forget_notes(reports)
            self._has_found_side_files |= any(self.pattern(name) in reports for _, name in self.save.burst)
        saving = {}
        for write in [*self.save.burst.values(), *self.side.take_closed(), *writes]:
            place, pattern = write.place, self.pattern(write.place[1])
            is_state = names.is_state(place[1], write.stamp.size)
            stays_open = self.side.stays_open(now, place, is_state) and not self.habits.has_proven(pattern)
            if stays_open or self.side.is_log(place, pattern) or self.endless.has(pattern):
                self.save.remove(place)
                self.weights.note_deleted(place)
                self.contents.write(*place, write.stamp, write.was_there)
                self.side.held_open.update({place: write} if stays_open else {})
            elif write is not self.save.burst.get(place):
                saving[place] = write
        return sorted(saving.values(), key=lambda write: (write.at, write.stamp.mtime_ns))
