"""Follows a job's writes on all its hosts, and decides when a save is whole.

A burst is what was written since the last proof. Once it has stopped it is a candidate, which the hosts freeze at
once. A candidate is proven when the ranks have gone on, or when the job begins to write the same files again.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, Collection, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.contents import Contents, final_names
from raybootstrap.core.checkpoints.current_save import CurrentSave
from raybootstrap.core.checkpoints.first_save import FirstSave
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.habits import Doubt, Habits, Verdict
from raybootstrap.core.checkpoints.judging import Judge
from raybootstrap.core.checkpoints.kinds import PIECE_SECONDS, Kinds, as_pieces
from raybootstrap.core.checkpoints.samples import Listing, Place, Sample, Write, writes_between
from raybootstrap.core.checkpoints.series import EndlessSeries
from raybootstrap.core.checkpoints.side_files import SideFiles
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape, Standing
from raybootstrap.core.checkpoints.weights import Weights

# Of saves of one file that follow each other with no pause, one is taken this often.
LONE_FILE_SECONDS = 1
# Results that no other file follows get a snapshot this often.
RESULTS_SECONDS = 5


class SaveTracker:
    def __init__(
        self,
        listings: Mapping[str, Listing],
        restored: Iterable[SavedFile],
        habits: Sequence[Shape],
        *,
        ranks: int,
        is_driver: bool = False,
        standing: Standing = "whole",
    ) -> None:
        """`listings` has what each host holds as the attempt begins, in the order of the ranks."""
        self._samples = {host: Sample(listing) for host, listing in listings.items()}
        self._sampled_at: float | None = None
        self._kinds = Kinds(ranks)
        self._kind_of = self._kinds.of
        self._needs_every_rank = not is_driver
        self.contents = Contents(restored)
        places = ((file.writer, file.name) for file in self.contents)
        self.endless = EndlessSeries(self._kind_of, places, habits, self._needs_every_rank)
        self._side = SideFiles(self.endless)
        self._habits = Habits(habits, may_end_early=standing == "first")
        self._save = CurrentSave(self._kind_of)
        self._weights = Weights(self.contents, self._pattern, self._needs_every_rank)
        self._judge = Judge(self.contents, self._habits, self._weights, self._pattern)
        has_saved = any(map(self._habits.has_proven, self._weights.patterns))
        self._first = FirstSave(self._kind_of, standing, is_over=has_saved)
        # The latest candidate that was proven, as it was last handed out, and when.
        self._proven: Candidate | None = None
        self._proven_at = -math.inf
        # How many saves have been followed by another with no proof, since the last proof.
        self.missed_saves = 0
        self._has_rotated = False
        self.quiet_since = -math.inf
        self._going_on: GoingOn | None = None
        self.candidate: Candidate | None = None

    @property
    def is_in_a_save(self) -> bool:
        return bool(self._save.burst)

    @property
    def has_unproven_work(self) -> bool:
        is_held_back = self._weights.are_gone and self.is_in_a_save
        return bool(self._save.state_names or self._weights.unproven_names or self.missed_saves or is_held_back)

    @property
    def has_unproven_weights(self) -> bool:
        """Whether files that are named as a checkpoint's wait for proof. Others may be the job's results."""
        return any(names.is_named_as_save(name) and not streams.item_of(name) for name in self._weights.unproven_names)

    @property
    def why_unproven(self) -> str:
        why = self._judge.verdict(self._save, self._samples).why
        return why or "its files keep changing, or the ranks have not been seen to go on"

    def add_host(self, host: str, listing: Listing) -> None:
        """`listing` has what the host holds that this attempt did not write."""
        self._samples = {**self._samples, host: Sample(listing)}

    def observe(self, now: float, samples: Mapping[str, Sample], signs: Signs) -> list[Candidate]:
        """Takes one sample of each host. Returns the candidates that it proves, or whose standing it changes."""
        proven, has_changed = self._take(now, samples)
        self.endless.note_signs(signs)
        if self._weights.are_gone_for_good(now, signs):
            self._do_without(self._weights.forget_deleted(self.contents))
            has_changed = True
        if has_changed or any(map(self._side.is_open, self._save.burst)):
            self.quiet_since, self._going_on = now, None
            if self._is_one_of_a_rapid_series(now) and (lone := self._new_candidate()) and not lone.verdict.doubt:
                proven.append(self._prove(lone))
        elif self._save.burst:
            if not self._going_on:
                self._going_on, self.candidate = GoingOn(self._needs_every_rank), self._new_candidate()
            self._going_on.observe(signs)
            if self.candidate and self._has_gone_on(self.candidate, now - self.quiet_since, self._going_on):
                proven.append(self._prove(self.candidate))
        elif self._has_results_due(now):
            files = self._side.sort_out(self.contents, self._kind_of)
            results = Candidate(files, self._habits.shapes, Verdict(), {}, now, 0, False, self._first.standing)
            proven.append(self._prove(results))
        revised = self._revise()
        return [*proven, revised] if revised else proven

    def conclude(
        self, now: float, samples: Mapping[str, Sample], *, has_exited: bool, was_stopped: bool
    ) -> Candidate | None:
        """Judges what the ranks left behind. It counts only where it can't be a part or a mixture.

        `has_exited`: no signal caused the failure. `was_stopped`: each rank ended by itself when it was asked to.
        """
        was_quiet, earlier = bool(self._going_on), self.candidate
        is_finished = bool(earlier and was_quiet and not earlier.verdict.doubt and self._is_usual_and_apart())
        # What ranks write as they fail proves nothing of what came before.
        self.candidate = None
        _, has_changed = self._take(now, samples)
        last = self._new_candidate() if self._save.burst else None
        if last and not last.verdict.doubt:
            # A script deletes its last save only when it trusts the next.
            is_numbered = all("#" in self._pattern(name) for name in self._save.state_names)
            is_trusted = self._has_rotated and is_numbered and self._is_usual_and_apart()
            is_lone_file = self._judge.is_lone_file(self._save, self._samples, has_exited)
            if was_stopped or is_trusted or is_lone_file or (is_finished and not has_changed):
                return last
        return earlier if is_finished else self._revise()

    def _take(self, now: float, samples: Mapping[str, Sample]) -> tuple[list[Candidate], bool]:
        """Applies the hosts' changes. Returns what they prove, and whether any was part of a save."""
        seconds = 0 if self._sampled_at is None else now - self._sampled_at
        writes = [
            write
            for host, new in samples.items()
            for write in writes_between(host, self._samples[host], new, now, seconds)
        ]
        unproven = set(self._save.burst)
        deleted_state = [place for host, sample in samples.items() for place in self._delete(host, sample.listing)]
        for host, name in set(deleted_state) - unproven:
            self._weights.note_moved(host, self._samples[host].listing[name])
        self._samples, self._sampled_at = {**self._samples, **samples}, now
        self._side.observe(now, samples)
        self._look_for_pieces(writes)
        self._look_for_streams(now, writes)
        self._look_for_endless_series(now, writes)
        saving = self._without_side_files(now, writes)
        may_go_on = self._may_go_on_after(saving)
        proven = [self._prove(self.candidate)] if self.candidate and self._begins_next_save(saving) else []
        has_paused = bool(proven or self.candidate or not self._save.burst)
        for write in saving:
            if not may_go_on and self._save.is_repeated_by(write, has_paused, self._going_on):
                self._begin_next_save(write)
                if names.is_checkpoint(write.place[1], write.stamp.size):
                    self.endless.note_next_save()
            has_paused &= not names.is_state(write.place[1], write.stamp.size)
            self._save.add(write)
            self.contents.write(*write.place, write.stamp, write.was_there)
            self._weights.note_write(write)
            self.candidate = None
        for host, sample in samples.items():
            self._save.count_writes(host, sample.times_written)
            if sample.has_gap:
                self._save.note_gap()
        self._has_rotated |= bool(deleted_state and self._save.state_names)
        if self._weights.forget_scratch_files(self._habits.knows):
            self._do_without(())
        if deleted_state:
            self._weights.note_deletions_done(now, self.contents)
        return proven, bool(saving or deleted_state)

    def _do_without(self, patterns: Collection[str]) -> None:
        """Stops expecting these kinds of file in a save, and any weights once the job has none."""
        is_forgotten: Callable[[str], bool] = patterns.__contains__
        if not self._weights.patterns:
            self._side.forget_reports()
            is_forgotten = names.is_state
        self._habits.forget(is_forgotten)
        self._save.forget(is_forgotten)

    def _look_for_pieces(self, writes: list[Write]) -> None:
        for pattern, pieces in self._kinds.pieces_rewritten_by(writes, self.contents).items():
            saves = {file.save for file in pieces}
            # The time between two attempts says nothing of the script's pace.
            were_told_apart = len(saves) > 1 and min(saves) > self.contents.last_restored
            was_found_before = self._habits.knows(as_pieces(pattern)) and not self._habits.knows(pattern)
            if were_told_apart or was_found_before:
                self._kinds.count_as_pieces(pattern)
            if were_told_apart:
                # Each piece was taken for a save, so the habits are wrong, and the next save begins now.
                self._habits.forget({pattern, as_pieces(pattern)}.__contains__)
                self._save = CurrentSave(self._kind_of, self._save.burst.values())

    def _look_for_streams(self, now: float, writes: list[Write]) -> None:
        others = [write for write in writes if not streams.item_of(write.place[1])]
        saving = [name for name in self._weights.unproven_names if not streams.item_of(name)]
        saving += (
            write.place[1]
            for write in others
            if names.is_state(write.place[1], write.stamp.size)
            or (write.was_finished and not self._side.is_log(write.place, self._pattern(write.place[1])))
        )
        if self._side.streams.observe(now, (write.place[1] for write in writes if not write.was_there), saving):
            patterns = {self._pattern(file.name) for file in self.contents if self._side.streams.has(file.name)}
            self._weights.forget(patterns)
            self._habits.forget(patterns.__contains__)
            self._save.forget(patterns.__contains__)
            self.candidate = self._going_on = None

    def _look_for_endless_series(self, now: float, writes: list[Write]) -> None:
        self.endless.observe(now, writes, self._side.is_open)
        if self.endless.find(now, lambda: self._weights.unproven_names):
            self._weights.forget(list(filter(self.endless.has, self._weights.patterns)))
            self._habits.forget(self.endless.has)
            self._save.forget(self.endless.has)
            if not self._weights.patterns:
                self._do_without(())
            self.candidate = self._going_on = None

    def _has_results_due(self, now: float) -> bool:
        is_busy = self._weights.are_unproven or self._weights.are_gone or now - self._proven_at < RESULTS_SECONDS
        return not is_busy and any(map(self._side.is_finished, self.endless.new_results))

    def _delete(self, host: str, listing: Listing) -> list[Place]:
        """Applies a host's deletions. Returns those of weights, and of files that the burst had written."""
        old, telling = self._samples[host].listing, []
        gone = [] if listing is old else [name for name in old if name not in listing]
        for name in (name for name in gone if not old[name].is_folder):
            is_state = names.is_state(name, old[name].size) and not self._side.is_output(name, self._pattern(name))
            if is_state or (host, name) in self._save.burst:
                telling.append((host, name))
            self._weights.note_deleted((host, name))
            self.contents.delete(host, name)
            self._save.remove((host, name))
            self._side.held_open.pop((host, name), None)
            self.endless.note_deleted((host, name))
        if folders := [name for name in gone if old[name].is_folder]:
            self.contents.delete_folders(folders, spared=self._save.burst)
        return telling

    def _without_side_files(self, now: float, writes: list[Write]) -> list[Write]:
        """Records the writes that are no part of a save, and returns the rest in their order."""
        self._side.note_writes([(write, self._kind_of(write.place[1])) for write in writes], self._weights.are_unproven)
        saving = {}
        for write in [*self._save.burst.values(), *self._side.take_closed(), *writes]:
            place, pattern = write.place, self._pattern(write.place[1])
            is_state = names.is_state(place[1], write.stamp.size)
            stays_open = self._side.stays_open(now, place, is_state) and not self._habits.has_proven(pattern)
            if stays_open or self._side.is_log(place, pattern) or self.endless.has(pattern):
                self._save.remove(place)
                self._weights.note_deleted(place)
                self.contents.write(*place, write.stamp, write.was_there)
                self._side.held_open.update({place: write} if stays_open else {})
            elif write is not self._save.burst.get(place):
                self._weights.patterns.update([pattern] * is_state)
                saving[place] = write
        return sorted(saving.values(), key=lambda write: (write.at, write.stamp.mtime_ns))

    def _may_go_on_after(self, writes: list[Write]) -> bool:
        """Whether these may be a status that is written between two of a save's weights. The next weights tell."""
        candidate, has_trained = self.candidate, bool(self._going_on and self._going_on.trained)
        if not candidate or not candidate.has_state or has_trained:
            return False
        are_small = not any(names.is_state(write.place[1], write.stamp.size) for write in writes)
        return are_small and (bool(candidate.verdict.doubt) or self._begins_next_save(writes))

    def _begins_next_save(self, writes: list[Write]) -> bool:
        """Whether these writes begin the next save, which proves that the candidate was whole."""
        candidate = self.candidate
        if not candidate or not writes or not self._save.is_repeated_by(writes[0], True, self._going_on):
            return False
        is_one_save = (
            self._save.is_apart or len(candidate.writes) == 1 or bool(self._going_on and self._going_on.trained)
        )
        has_paused = writes[0].at - candidate.written_at > 2 * candidate.seconds
        # A small file that comes again does not vouch for weights that earlier saves wrote and this one lacks.
        is_telling = (
            not candidate.verdict.doubt
            or not candidate.has_state
            or any(self._pattern(write.place[1]) in self._weights.patterns for write in writes)
        )
        is_alike = all(self._save.has_pattern(self._pattern(write.place[1])) for write in writes)
        return is_one_save and has_paused and is_telling and is_alike

    def _begin_next_save(self, write: Write) -> None:
        save = self._save
        self._first.note_next_save(save.burst.values())
        # A file that no save has had yet, and that comes just before this write, opens the next save.
        is_an_addition = save.proven and all(
            write.at - other.at < PIECE_SECONDS and not self._habits.knows(self._pattern(other.place[1]))
            for other in save.burst.values()
        )
        if save.state_names or (save.burst and not self._weights.patterns and not is_an_addition):
            self.missed_saves += any(not streams.item_of(name) for _, name in save.burst)
            self._habits.note_unproven(save.counts)
            self._save = CurrentSave(self._kind_of, is_apart=False)
            self.contents.last_save += 1
            return
        if save.proven:
            self._habits.learn(save.proven)
        # Small files that have come since the last proof may be the next save's first.
        self._save = CurrentSave(self._kind_of, save.burst.values(), save.is_apart)

    def _has_gone_on(self, candidate: Candidate, quiet: float, going_on: GoingOn) -> bool:
        is_usual = self._judge.is_usual(self._save)
        return candidate.is_proven_by(going_on, quiet, is_usual=is_usual, is_apart=self._save.is_apart)

    def _is_usual_and_apart(self) -> bool:
        return self._save.is_apart and self._judge.is_usual(self._save)

    def _is_one_of_a_rapid_series(self, now: float) -> bool:
        """Whether the burst is one closed file, of a job that saves with no pause. Such saves can't be mixed."""
        if len(self._save.burst) != 1 or not self.missed_saves or now - self._proven_at < LONE_FILE_SECONDS:
            return False
        [(place, write)] = self._save.burst.items()
        is_closed = bool(write.stamp.size) and not self._side.is_open(place)
        return is_closed and self._habits.is_all_of_every_save(self._pattern(place[1]))

    def _prove(self, candidate: Candidate) -> Candidate:
        self.endless.note_proof(candidate)
        self._first.note_proof(candidate.writes.values())
        candidate.standing = self._first.standing
        self._judge.note_proof(candidate.files)
        self._weights.note_proof(candidate.files)
        if candidate.writes:
            self._save.note_proof(candidate.habits[-1])
            self.contents.last_save += 1
        self._has_rotated, self.missed_saves = False, 0
        self._proven, self._proven_at = candidate, self._sampled_at or 0
        self.candidate = self._going_on = None
        return candidate

    def _revise(self) -> Candidate | None:
        """Returns the last proven candidate anew, if what the job has written since changes its standing."""
        standing = self._first.standing_after(self._save.burst.values())
        if not self._proven or self._proven.standing == standing:
            return None
        self._proven = replace(self._proven, standing=standing)
        return self._proven

    def _new_candidate(self) -> Candidate | None:
        verdict, save = self._judge.verdict(self._save, self._samples), self._save
        if verdict.doubt == Doubt.CUT:
            return None
        for (host, name), final_name in final_names(save.burst).items():
            self.contents.rename(host, name, final_name)
        files = self._side.sort_out(self.contents, self._kind_of)
        if self._weights.are_missing_from(files):
            return None
        # Such a job's notes say how much of that file is filled, and must not come back without it.
        if self._side.has_an_open_array and not any(names.is_state(file.name, file.size) for file in files):
            return None
        written_at, has_state = max(write.at for write in save.burst.values()), bool(save.state_names)
        habits = self._habits.including(save.shape)
        standing = "whole" if has_state else self._first.standing
        return Candidate(files, habits, verdict, dict(save.burst), written_at, save.seconds, has_state, standing)

    def _pattern(self, name: str) -> str:
        return self._kind_of(name).pattern
