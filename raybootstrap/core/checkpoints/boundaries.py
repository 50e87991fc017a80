"""Finds where one save ends and the next begins.

Weights that come again begin the next. A note, like `status.json`, may be written before, between and after a save's
weights, so it goes with the weights that it is close to.
"""

from __future__ import annotations

import math

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.candidates import SIGNS_OF_TRAINING, Candidate
from raybootstrap.core.checkpoints.first_save import FirstSave
from raybootstrap.core.checkpoints.going_on import GoingOn
from raybootstrap.core.checkpoints.habits import as_closing
from raybootstrap.core.checkpoints.kinds import PIECE_SECONDS
from raybootstrap.core.checkpoints.pauses import SHORT_FACTOR, TRAINING_SECONDS
from raybootstrap.core.checkpoints.samples import TIED_STEPS, Place, Write
from raybootstrap.core.checkpoints.snapshots import Standing, without
from raybootstrap.core.checkpoints.sorting import Sorter

# The pause after a save is more than so many times the longest within it.
APART_FACTOR = 2


class Boundaries:
    def __init__(self, files: Sorter, standing: Standing) -> None:
        self._files, self._save, self._weights, self._habits = files, files.save, files.weights, files.habits
        self._pauses = files.pauses
        self._put_off: dict[Place, Write] = {}
        has_saved = any(map(self._habits.has_proven, self._weights.patterns))
        self.first = FirstSave(files.kind_of, self._weights.include, standing, is_over=has_saved)
        # How many saves have been followed by another with no proof, since the last proof.
        self.missed_saves = 0

    def put_off_notes(self, candidate: Candidate | None, writes: list[Write], going_on: GoingOn | None) -> list[Write]:
        """Keeps notes that come long after the candidate's weights from disturbing its proof. Returns the rest."""
        if candidate and candidate.has_state and all(self._can_wait(write, candidate, going_on) for write in writes):
            self._put_off.update((write.place, write) for write in writes)
            return []
        due = {place: write for place, write in self._put_off.items() if self._files.is_current(write)}
        self._put_off = {}
        return [*due.values(), *writes]

    def take(self, now: float, writes: list[Write], going_on: GoingOn | None) -> None:
        """Adds each write to its save. `going_on` has what the ranks did since the burst stopped."""
        save, weights = self._save, self._weights
        for write in writes:
            if weights.are_outranked_by(write):
                self._start_over()
            # To part it from a piece that is not proven would leave that one so for good.
            if save.is_repeated_by(write, going_on) and not (weights.are_unproven and self._may_be_a_piece(write)):
                self._take_repeat(write, going_on)
            if weights.include(write):
                if not save.has_weights:
                    save.set_apart_notes(write.at)
                self._pauses.note_weights(
                    write,
                    is_first_of_save=not save.has_weights,
                    is_first_of_burst=not weights.are_unproven,
                    is_a_piece=self._files.pieces.are_continued_by(write),
                )
            self._files.add(write)
        if any(weights.include(write) for place, write in save.burst.items() if self._files.side.is_open(place)):
            self._pauses.note_busy(now)
        self.missed_saves = max(self.missed_saves, self._files.endless.count_rapid_saves(now))

    def is_ended_by(self, candidate: Candidate, writes: list[Write], going_on: GoingOn | None) -> bool:
        """Whether these writes begin the next save, which proves that the candidate was whole."""
        save, pauses = self._save, self._pauses
        if not writes or not save.is_repeated_by(writes[0], going_on):
            return False
        if self._files.pieces.lacking(self._files.samples, writes) or self._files.rounds.are_continued_by(writes):
            return False
        if candidate.has_state and self._has_begun_the_next(writes[0], going_on):
            return False
        is_one_save = save.is_apart or len(candidate.writes) == 1 or bool(going_on and going_on.trained)
        quiet = writes[0].at - candidate.written_at
        if candidate.has_state:
            has_paused = pauses.before(writes[0]) > APART_FACTOR * pauses.in_burst
        else:
            has_paused = quiet > APART_FACTOR * candidate.seconds
        is_alike = all(save.has_pattern(self._files.pattern(write.place[1])) for write in writes)
        if not (is_one_save and has_paused and is_alike and quiet > APART_FACTOR * candidate.note_lag):
            return False
        if not self._weights.patterns or any(map(self._weights.include, writes)):
            return True
        if not candidate.has_state:
            return not candidate.verdict.doubt or not pauses.is_short(quiet)
        # Until the job's pace is known, a close note may open the next save. Further weights withdraw a first save.
        may_open_the_next = not pauses.is_short(pauses.before(writes[0])) or pauses.is_first_save
        return may_open_the_next and not candidate.verdict.doubt and bool(save.state_names)

    def _may_be_a_piece(self, write: Write) -> bool:
        last = self._save.last_weights.get(write.place[0])
        return last is not None and self._files.pieces.may_be_continued_by(write, last)

    def _has_begun_the_next(self, repeat: Write, going_on: GoingOn | None) -> bool:
        """Whether the unproven weights came long after the proven ones and just before this, as a new EMA may."""
        is_near = SHORT_FACTOR * self._pauses.before(repeat) < self._pauses.before_burst
        return self._save.has_proven_weights and is_near and not _has_trained(going_on)

    def _can_wait(self, write: Write, candidate: Candidate, going_on: GoingOn | None) -> bool:
        if self._weights.include(write) or self._pauses.is_short(self._pauses.before(write)):
            return False
        closing = as_closing(self._files.pattern(write.place[1]))
        is_awaited = self._habits.has_proven(closing) and closing not in candidate.shape[-1]
        return self._save.is_repeated_by(write, going_on) and not is_awaited

    def _start_over(self) -> None:
        """Forgets the saves so far, which were only notes that came before the job's first weights."""
        self._weights.forget(list(filter(names.is_text, self._weights.patterns)))
        self._habits.forget_notes_alone()
        self._save.note_first_weights()
        self._pauses.start_over()
        self.first = FirstSave(self._files.kind_of, self._weights.include, "whole", is_over=False)
        self.missed_saves = 0

    def _take_repeat(self, write: Write, going_on: GoingOn | None) -> None:
        save, pauses = self._save, self._pauses
        # After a whole save, a best model and then this note may be the start of the next, so any pause counts.
        lag = max(pauses.before(write), pauses.in_save if save.has_proven_weights else 0)
        may_go_on = not save.has_proven_weights or pauses.is_short(lag)
        if save.has_weights and may_go_on and not self._weights.include(write):
            save.repeated_notes[write.place] = lag
            return
        self._begin_next_save(write, going_on)
        if names.is_checkpoint(write.place[1], write.stamp.size):
            self._files.endless.note_next_save()

    def _begin_next_save(self, write: Write, going_on: GoingOn | None) -> None:
        save = self._save
        has_begun, had_weights = self._has_begun_the_next(write, going_on), save.has_weights
        if not self._may_be_a_piece(write):
            self.first.note_next_save(() if has_begun else save.without_drafts)
        if self._opens_the_next(write, has_begun):
            opening = [note for note in save.late_notes.values() if self._is_of_the_next(note, write)]
            patterns = {self._files.pattern(note.place[1]) for note in opening}
            if shape := without(save.proven, patterns.__contains__):
                self._habits.learn(shape)
            save.begin([*opening, *save.burst.values()], save.is_apart)
        else:
            self._pass_over_save(write, going_on)
        if had_weights:
            self._pauses.note_next_save()

    def _is_of_the_next(self, note: Write, repeat: Write) -> bool:
        """Whether it came before these weights, and not after the last. Or each save would wait for the next's note."""
        lead = repeat.at - note.at
        lag = self._pauses.before(repeat) - lead
        saved_at = max((write.step for write in self._save.last_weights.values()), default=0)
        if not self._weights.include(repeat):
            return False
        if saved_at and saved_at + TIED_STEPS < note.step == repeat.step:
            return True
        if lag <= max(TRAINING_SECONDS, lead):
            return False
        return note.step > saved_at + TIED_STEPS if note.step and saved_at else lag > SHORT_FACTOR * lead

    def _pass_over_save(self, write: Write, going_on: GoingOn | None) -> None:
        """Ends a save that was never proven. The next takes over those of its latest writes that are rather its own."""
        save, pauses = self._save, self._pauses
        self.missed_saves += any(not streams.item_of(name) for _, name in save.burst)
        self._files.contents.last_save += 1
        # A burst with so long a pause may hold several saves, and says nothing of what one has.
        if pauses.in_burst <= TRAINING_SECONDS:
            self._habits.note_unproven(save.counts)
        notes = ((save.burst[place], lag) for place, lag in save.repeated_notes.items())
        opening = [note for note, lag in notes if write.at - note.at < max(lag, pauses.in_save)]
        began = math.inf if _has_trained(going_on) else pauses.split_burst(write)
        begun = [other for other in save.burst.values() if other.at >= began]
        least_pause = min(TRAINING_SECONDS, max(PIECE_SECONDS, SHORT_FACTOR * pauses.in_save))
        has_paused = save.has_weights and self._weights.include(write) and pauses.before(write) > least_pause
        save.begin([*opening, *begun], is_apart=bool(begun) or has_paused)

    def _opens_the_next(self, write: Write, has_begun: bool) -> bool:
        """Whether all that is unproven may be the next save's first files. If not, it is a save that was missed."""
        save = self._save
        if save.state_names:
            return has_begun
        if self._weights.patterns or not save.burst:
            return True
        # In a job that has only small files, one that no save has had yet may come just before this write.
        return bool(save.proven) and all(
            write.at - other.at < PIECE_SECONDS and not self._habits.knows(self._files.pattern(other.place[1]))
            for other in save.burst.values()
        )


def _has_trained(going_on: GoingOn | None) -> bool:
    return bool(going_on and going_on.trained >= SIGNS_OF_TRAINING and not going_on.is_saving)
