"""Follows a job's writes on all its hosts, and decides when a save is whole.

A burst is what was written since the last proof. Once it has stopped it is a candidate, which the hosts freeze at
once. A candidate is proven when the ranks have gone on, or when the job begins to write the same files again.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import names, pointers, streams
from raybootstrap.core.checkpoints.boundaries import Boundaries
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.contents import final_names
from raybootstrap.core.checkpoints.evaluations import Evaluations
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.habits import Doubt, Verdict
from raybootstrap.core.checkpoints.judging import Judge
from raybootstrap.core.checkpoints.samples import Listing, Place, Sample, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile, Shape, Standing
from raybootstrap.core.checkpoints.sorting import Sorter
from raybootstrap.core.checkpoints.step_table import WholeStep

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
        step_patterns: Iterable[str] = (),
    ) -> None:
        """`listings` has what each host holds as the attempt begins, in the order of the ranks."""
        self._needs_every_rank = not is_driver
        self._files = files = Sorter(listings, restored, habits, standing, ranks, self._needs_every_rank, step_patterns)
        self.contents, self.endless, self.kind_of = files.contents, files.endless, files.kind_of
        self.usual_count = files.habits.usual_count
        self._save, self._weights, self._side, self._habits = files.save, files.weights, files.side, files.habits
        # A restored first save is among the habits already, and may still be only a download.
        self._first_shapes = int(len(habits) == 1)
        self._boundaries = Boundaries(files, standing)
        self.evaluations = Evaluations(files.pattern, self._weights.patterns, is_driver)
        self._judge = Judge(self.contents, self._habits, self._weights, files.pattern)
        # The latest candidate that was proven, as it was last handed out, and when.
        self._proven: Candidate | None = None
        self._proven_at = -math.inf
        self._pointers: dict[Place, str] = {}
        self._has_rotated = self._has_deleted_last_save = False
        # Whether the job has gone on writing weights after it had deleted its last save.
        self.deletes_before_saving = False
        self.quiet_since = -math.inf
        self._going_on: GoingOn | None = None
        self.candidate: Candidate | None = None

    @property
    def missed_saves(self) -> int:
        return max(self._boundaries.missed_saves, self._files.gapless.doubtful_saves)

    @property
    def step_patterns(self) -> list[str]:
        return sorted(self._files.kinds.labelled)

    @property
    def is_in_a_save(self) -> bool:
        return bool(self._save.burst)

    @property
    def unproven(self) -> Iterable[Write]:
        return self._save.burst.values()

    @property
    def latest_writes(self) -> Sequence[Write]:
        return self._files.latest_writes

    @property
    def is_in_doubt(self) -> bool:
        """Whether the burst has stopped, and is unlike the job's saves."""
        if not self._going_on or self._going_on.is_saving:
            return False
        return not self.candidate or bool(self.candidate.verdict.doubt or self.candidate.note_lag)

    @property
    def has_a_checkpoint(self) -> bool:
        return self._weights.has_a_checkpoint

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
        why = self._judge.verdict(self._save, self._files.samples).why
        if not why and self._lacking_pieces:
            why = f"it has fewer files like {self._lacking_pieces} than earlier saves"
        return why or "its files keep changing, or the ranks have not been seen to go on"

    @property
    def _lacking_pieces(self) -> str:
        return self._files.pieces.lacking(self._files.samples) or self._files.rounds.lacking

    def files_with_roles(self) -> list[SavedFile]:
        return self._side.sort_out(self.contents, self.kind_of)

    def add_host(self, host: str, listing: Listing) -> None:
        """`listing` has what the host holds that this attempt did not write."""
        self._files.samples = {**self._files.samples, host: Sample(listing)}

    def observe(self, now: float, samples: Mapping[str, Sample], signs: Signs) -> list[Candidate]:
        """Takes one sample of each host. Returns the candidates that it proves, or whose standing it changes."""
        proven, has_changed = self._take(now, samples)
        self.endless.note_signs(signs)
        self._files.rounds.note_signs(now, signs.processes)
        self._files.gapless.note_signs(signs)
        if self._weights.are_gone_for_good(now, signs):
            self._files.do_without(self._weights.forget_deleted(self.contents))
            has_changed = True
        self._files.steps.is_needed |= bool(self._boundaries.missed_saves)
        if not proven and (whole := self._files.steps.newest_whole(now)):
            proven += self._prove_step(whole)
        if has_changed or self._files.is_writing:
            self.quiet_since, self._going_on = now, None
            if self._is_one_of_a_rapid_series(now) and (lone := self._new_candidate()) and not lone.verdict.doubt:
                proven.append(self._prove(lone))
        elif self._save.burst:
            if not self._going_on:
                self._going_on, self.candidate = GoingOn(self._needs_every_rank), self._new_candidate()
                if self.candidate:
                    self._save.note_stop()
            self._going_on.observe(signs)
            if self.candidate and self._has_gone_on(self.candidate, now - self.quiet_since, self._going_on):
                proven.append(self._prove(self.candidate))
        elif self._has_results_due(now):
            files = self.files_with_roles()
            habits = self._habits.including(self._save.proven) if self._save.proven else self._habits.shapes
            results = Candidate(files, [], habits, Verdict(), {}, now, 0, False, self._boundaries.first.standing)
            proven.append(self._prove(results))
        proven += filter(None, [self._revise()])
        return self._with_pointers(proven)

    def conclude(
        self, now: float, samples: Mapping[str, Sample], *, has_exited: bool, was_stopped: bool
    ) -> Candidate | None:
        """Judges what the ranks left behind. It counts only where it can't be a part or a mixture.

        `has_exited`: no signal caused the failure. `was_stopped`: each rank ended by itself when it was asked to.
        """
        was_quiet, earlier = bool(self._going_on), self.candidate
        is_finished = bool(earlier and was_quiet and not earlier.verdict.doubt and self._is_usual_and_apart())
        is_finished &= not self._lacking_pieces
        # What ranks write as they fail proves nothing of what came before.
        self.candidate = None
        _, has_changed = self._take(now, samples)
        # A launcher may exit by itself once it has killed its workers, and a handler may exit in the middle of a write.
        was_stopped &= not any(
            self._weights.include(write) and self._judge.has_shrunk(write) for write in self.unproven
        )
        # A failure closes a result that is half written, and a note must not come back without the results it lists.
        are_results_whole = all(was_stopped and self._side.is_finished(place) for place in self.endless.new_results)
        last = self._new_candidate() if self._save.burst and are_results_whole else None
        is_sure = last and (not last.verdict.doubt or (was_stopped and last.verdict.may_be_chance))
        if is_sure and (was_stopped or not self._lacking_pieces):
            # A script deletes its last save only when it trusts the next.
            is_numbered = all("#" in self._files.pattern(name) for name in self._save.state_names)
            is_trusted = self._has_rotated and is_numbered and self._is_usual_and_apart()
            is_lone_file = self._judge.is_lone_file(self._save, self._files.samples, has_exited)
            if was_stopped or is_trusted or is_lone_file or (is_finished and not has_changed):
                return last
        return earlier if is_finished else self._revise()

    def _take(self, now: float, samples: Mapping[str, Sample]) -> tuple[list[Candidate], bool]:
        """Applies the hosts' changes. Returns what they prove, and whether any was part of a save."""
        writes, has_deleted, has_found_side_files = self._files.take(now, samples)
        if has_found_side_files:
            self.candidate = self._going_on = None
        proven = []
        if self.candidate and self._boundaries.is_ended_by(self.candidate, writes, self._going_on):
            proven.append(self._prove(self.candidate))
        writes = self._boundaries.put_off_notes(self.candidate, writes, self._going_on)
        self._boundaries.take(now, writes, self._going_on)
        self.candidate = None if writes else self.candidate
        self._has_rotated |= has_deleted and bool(self._save.state_names)
        self._files.finish_sample(now, samples, has_deleted)
        self._follow_last_save(writes, has_deleted)
        return proven, bool(writes) or has_deleted

    def _follow_last_save(self, writes: list[Write], has_deleted: bool) -> None:
        was_deleted = self._has_deleted_last_save
        self._has_deleted_last_save |= has_deleted and self._weights.lack_the_last_save(self.contents)
        if self._has_deleted_last_save:
            has_written_since = was_deleted and any(map(self._weights.include, writes))
            self.deletes_before_saving |= has_written_since or self._files.is_writing

    def _has_results_due(self, now: float) -> bool:
        is_busy = self._weights.are_unproven or self._weights.are_gone or now - self._proven_at < RESULTS_SECONDS
        # With no regular checkpoint, a file that looked like a report may be all that the job resumes from.
        has_news = self._side.has_new_reports and not self._weights.has_a_checkpoint
        has_news |= self._side.has_lists_due(now - self._proven_at, len(self._habits.shapes) > self._first_shapes)
        return not is_busy and (has_news or any(map(self._side.is_finished, self.endless.new_results)))

    def _has_gone_on(self, candidate: Candidate, quiet: float, going_on: GoingOn) -> bool:
        if self._lacking_pieces:
            return False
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
        return is_closed and self._habits.is_all_of_every_save(self._files.pattern(place[1]))

    def _prove(self, candidate: Candidate, is_counted: bool = False) -> Candidate:
        """`is_counted`: the next save has begun, and this one got its number then."""
        self.endless.note_proof(candidate)
        self._side.note_proof()
        self._boundaries.first.note_proof(candidate.writes.values())
        candidate.standing = self._boundaries.first.standing
        self._judge.note_proof(candidate.files)
        self._weights.note_proof(candidate.files)
        if candidate.writes:
            self._save.note_proof(candidate.shape)
            self.contents.last_save += not is_counted
        self._has_rotated = self._has_deleted_last_save = False
        self._boundaries.missed_saves = 0
        self._files.steps.note_proof(candidate.writes.values())
        self._files.gapless.clear()
        self._files.rounds.note_proof()
        self._proven, self._proven_at = candidate, self._files.sampled_at or 0
        self.candidate = self._going_on = None
        return candidate

    def _prove_step(self, whole: WholeStep) -> list[Candidate]:
        """Proves a save by its files alone, while later ones are being written."""
        if self._side.has_an_open_array:
            return []
        left_out = {write.place for write in whole.others}
        kept = (file for file in self.contents if (file.writer, file.name) not in left_out)
        files, writes = self._side.sort_out(kept, self._files.kind_of), {write.place: write for write in whole.writes}
        shape = [dict(Counter(self._files.pattern(name) for _, name in writes))]
        written_at = max(write.at for write in whole.writes)
        self._boundaries.first.note_next_save(whole.writes)
        candidate = Candidate(files, shape, self._habits.including(shape), Verdict(), writes, written_at, 0, True)
        self._prove(candidate, is_counted=bool(whole.others))
        if whole.others:
            self._habits.learn(shape)
            self._save.begin(whole.others)
        for write in whole.others:
            self._weights.note_write(write)
        return [candidate]

    def _with_pointers(self, proven: list[Candidate]) -> list[Candidate]:
        """Brings the last of them into agreement with any file like `latest`, or adds one if that has moved."""
        texts = pointers.texts_in(self._files.samples)
        has_moved, self._pointers = texts != self._pointers, texts
        if not texts or not self._proven or not (proven or has_moved):
            return proven
        files = pointers.in_agreement_with_all(self._proven.files, self.contents, texts, self.kind_of)
        return proven if files is self._proven.files else [*proven[:-1], replace(self._proven, files=files)]

    def _revise(self) -> Candidate | None:
        """Returns the last proven candidate anew, if what the job has written since changes its standing."""
        standing = self._boundaries.first.standing_after(self._save.without_drafts)
        if not self._proven or self._proven.standing == standing:
            return None
        self._proven = replace(self._proven, standing=standing)
        return self._proven

    def _new_candidate(self) -> Candidate | None:
        verdict, save = self._judge.verdict(self._save, self._files.samples), self._save
        if verdict.doubt == Doubt.CUT or self._files.steps.is_ahead_in_part:
            return None
        for (host, name), final_name in final_names(save.burst).items():
            self.contents.rename(host, name, final_name)
        files = self.files_with_roles()
        if self._weights.are_missing_from(files):
            return None
        # Such a job's notes say how much of that file is filled, and must not come back without it.
        if self._side.has_an_open_array and not any(names.is_state(file.name, file.size) for file in files):
            return None
        written_at, has_state = max(write.at for write in save.burst.values()), bool(save.state_names)
        habits = self._habits.including(save.shape)
        standing = "whole" if has_state else self._boundaries.first.standing
        return Candidate(
            files,
            save.shape,
            habits,
            verdict,
            dict(save.burst),
            written_at,
            save.seconds,
            has_state,
            standing,
            max(save.repeated_notes.values(), default=0),
            save.step,
        )
