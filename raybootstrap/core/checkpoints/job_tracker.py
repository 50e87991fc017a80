"""Follows all of a job's saves. Most jobs have one series of them, and one tracker.

A driver may run trials, each of which saves at its own pace. Its snapshots then have the last whole save of each.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Mapping, Sequence

from raybootstrap.core.checkpoints import in_step, last_writes, trial_names
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.epoch_notes import EpochNotes
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.habits import Verdict
from raybootstrap.core.checkpoints.own_work import Meetings
from raybootstrap.core.checkpoints.samples import Listing, Sample
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.checkpoints.trial import Trial
from raybootstrap.core.checkpoints.trials import Trials

# Trials whose first saves are further apart have come one after another, and are no parts of one first save.
FIRST_SECONDS = 60


class JobTracker:
    def __init__(self, listings: Mapping[str, Listing], restored: Manifest | None, ranks: int, launcher: str) -> None:
        """`listings` has what each host holds as the attempt begins, in the order of the ranks."""
        self._make_trials = partial(Trials, listings, restored or Manifest((), 0, [], []), ranks, launcher == "ray")
        # A driver has no ranks, and MPI's meet unseen.
        hosts = [] if launcher in ("ray", "mpi") else list(listings)
        self.meetings = Meetings(hosts, restored.unmet_since_ns if restored else 0)
        self.notes = EpochNotes(restored)
        # The judges that may still be at work. A sweep may have very many that have ended.
        self._active: list[Trial] = []
        # What may soon be in a snapshot, and the candidates that it is made of.
        self.candidate: Candidate | None = None
        self._in_candidate: list[Candidate] = []

    @cached_property
    def _trials(self) -> Trials:
        """Made at the first sample, so that the ranks can start while the names of a large snapshot are parsed."""
        trials = self._make_trials()
        # It holds the first listings, which later ones replace.
        del self._make_trials
        return trials

    @property
    def is_in_a_save(self) -> bool:
        return any(trial.tracker.is_in_a_save or trial.waiting for trial in self._active)

    @property
    def quiet_since(self) -> float:
        return max(trial.tracker.quiet_since for trial in self._active)

    @property
    def save_count(self) -> int:
        return max(trial.save_count for trial in self._trials.judges)

    @property
    def missed_saves(self) -> int:
        return self._furthest_behind.tracker.missed_saves

    @property
    def why_unproven(self) -> str:
        trial = self._furthest_behind
        why = trial_names.in_full(trial.key, trial.tracker.why_unproven)
        return f"in {trial.key.replace(trial_names.MARK, '')}, {why}" if trial.key else why

    @property
    def trial_has_missed_saves_since(self) -> float:
        """The other trials' snapshots go on meanwhile, so their age says nothing of this."""
        trial = self._furthest_behind
        return trial.missing_saves_since if self._trials.apart and trial.tracker.has_unproven_weights else math.inf

    @property
    def has_unproven_work(self) -> bool:
        return any(trial.tracker.has_unproven_work for trial in self._active)

    @property
    def has_unproven_weights(self) -> bool:
        return any(trial.tracker.has_unproven_weights for trial in self._active)

    @property
    def deletes_before_saving(self) -> bool:
        return any(trial.tracker.deletes_before_saving for trial in self._active)

    @property
    def step_patterns(self) -> list[str]:
        return self._trials.rest.tracker.step_patterns

    def needs_counts(self, now: float) -> bool:
        """Whether `meetings` or `notes` needs signs, though no save may be under way."""
        if self.notes.awaits_a_step:
            return True
        return bool(self._active) and self.meetings.needs_counts(now) and not self._trials.rest.tracker.has_a_checkpoint

    def trial_of(self, name: str) -> str:
        return self._trials.key_of(name)

    def name_as_judged(self, name: str) -> str:
        return trial_names.within(self.trial_of(name), name)

    def is_written_once(self, name: str) -> bool:
        return self._trials.judge_of(name).tracker.endless.is_written_once(self.name_as_judged(name))

    def source_of(self, file: SavedFile) -> str | None:
        """Says where a file lies on its host, if that is not its name."""
        trial = self._trials.judge_of(file.name)
        return (trial.sources if trial.key else trial.tracker.contents.sources).get(file.id)

    def add_host(self, host: str, listing: Listing) -> None:
        """`listing` has what the host holds that this attempt did not write."""
        self._trials.add_host(host, listing)

    def observe(self, now: float, samples: Mapping[str, Sample], signs: Signs) -> list[Candidate]:
        """Takes one sample of each host. Returns the candidates that it proves, or whose standing it changes."""
        trials = self._trials
        if not self._active:
            trials.start_clock(now)
        changed = trials.take(samples)
        last_save = max(trial.tracker.contents.last_save for trial in trials.judges)
        active = [trial for trial in trials.by_key.values() if trial.key in changed or trial.is_active(now)]
        for trial in (trials.rest, *active):
            trial.observe(now, trials.shares.samples_of(trial.key), signs, trial.key in changed, last_save)
        self.notes.observe(now, samples, trials.rest.tracker.latest_writes)
        if trials.rest.tracker.quiet_since == now:
            self.meetings.note_writes(trials.rest.tracker.unproven)
        # Only a trial that is set apart makes snapshots. The others just learn their habits.
        alone = [trial for trial in active if trial.key not in trials.apart and trial.waiting]
        for trial in alone:
            trial.release(trial.waiting[-1])
        released = [] if trials.apart else self._release(now, signs)
        has_found_trials = any(trials.set_apart_if_drifting(trial, active) for trial in alone)
        self._active = [trials.rest, *(trial for trial in active if trial.key in trials.apart)]
        saved_at = max((trial.saves[-1] for trial in active if trial.saves), default=-math.inf)
        have_deleted = [
            trial.forget_deleted(now, trials.shares.listings_of(trial.key), saved_at)
            for trial in (trials.rest, *active)
            if trial.key or trials.apart
        ]
        self._take_last_writes(now, active)
        released += self._release(now, signs)
        self._gather_candidates()
        if not trials.apart:
            return [replace(one, trials=trials.records) for one in released]
        return [self._joined(now, released)] if released or has_found_trials or any(have_deleted) else []

    def conclude(
        self, now: float, samples: Mapping[str, Sample], *, has_exited: bool, was_stopped: bool
    ) -> Candidate | None:
        """Judges what the job has left behind."""
        trials = self._trials
        keys = {*trials.take(samples), *(trial.key for trial in self._active)}
        for trial in (trial for trial in trials.judges if trial.key in keys):
            share = trials.shares.samples_of(trial.key)
            last = trial.tracker.conclude(now, share, has_exited=has_exited, was_stopped=was_stopped)
            trial.note_proofs([last] if last else [])
            if has_exited or was_stopped:
                trial.note_exit(now, last if was_stopped else None)
                if trial is trials.rest:
                    self.notes.note_exit(now, last if was_stopped else None)
        self.notes.observe(now, samples, trials.rest.tracker.latest_writes)
        self.meetings.note_writes(trials.rest.tracker.unproven)
        if not (released := self._release(now, Signs())):
            return None
        return self._joined(now, released) if trials.apart else replace(released[-1], trials=trials.records)

    @property
    def _furthest_behind(self) -> Trial:
        return max(
            self._active or self._trials.judges,
            key=lambda trial: (trial.tracker.missed_saves, trial.tracker.has_unproven_work),
        )

    def _take_last_writes(self, now: float, active: Sequence[Trial]) -> None:
        trials = self._trials
        for trial in active:
            last_writes.note_drivers_lists(now, trial, trials.rest)
        for trial in self._active:
            if last_writes.has_ended(now, trial, trials.shares.samples_of(trial.key)):
                trial.take_as_it_is(trials.shares.listings_of(trial.key))

    def _release(self, now: float, signs: Signs) -> list[Candidate]:
        """The rest of the job comes last, since it waits for the trials."""
        released, judges = [], self._trials.judges
        for trial in (trial for trial in reversed(judges) if trial.waiting):
            others = [other for other in judges if other is not trial]
            for proof in trial.whole_proofs(now, self._trials.shares.samples_of(trial.key)):
                if not others or not in_step.must_wait(now, signs, trial, proof, others):
                    trial.release(proof)
                    released.append(proof.candidate)
                    break
        return released

    def _joined(self, now: float, released: Sequence[Candidate]) -> Candidate:
        judges = self._trials.judges
        records = [trial.record for trial in judges if trial.has_weights]
        times = [time for record in records for time in record.saves] or [0]
        is_first = {record.standing for record in records} == {"first"} and max(times) - min(times) < FIRST_SECONDS
        return Candidate(
            files=[file for trial in judges for file in trial.with_newest_logs()],
            shape=[],
            habits=list(self._trials.rest.record.habits),
            verdict=Verdict(),
            writes={place: write for candidate in released for place, write in candidate.writes.items()},
            written_at=max((candidate.written_at for candidate in released), default=now),
            seconds=0,
            has_state=any(candidate.has_state for candidate in released),
            standing="first" if is_first else "whole",
            trials=self._trials.records,
        )

    def _gather_candidates(self) -> None:
        unproven = [(trial, candidate) for trial in self._active if (candidate := trial.tracker.candidate)]
        waiting = [proof for trial in self._active for proof in trial.waiting]
        parts = [*(candidate for _, candidate in unproven), *(proof.candidate for proof in waiting)]
        if list(map(id, parts)) != list(map(id, self._in_candidate)):
            files = {file.id: file for trial, candidate in unproven for file in trial.in_full(candidate.files)}
            files.update((file.id, file) for proof in waiting for file in proof.files)
            self.candidate = replace(parts[0], files=list(files.values())) if parts else None
            self._in_candidate = parts
