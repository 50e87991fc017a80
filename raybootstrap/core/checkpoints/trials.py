"""Finds a driver's trials, and gives each its own tracker.

Each folder that has a checkpoint gets one at once, so that it learns the folder's habits. But the whole job's tracker
goes on judging those files, until their names or their pace show the folders to be trials. They are then set apart.
"""

from __future__ import annotations

import itertools
import posixpath
from typing import Container, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import drivers, in_step, names, trial_names
from raybootstrap.core.checkpoints.pauses import TRAINING_SECONDS
from raybootstrap.core.checkpoints.samples import Listing, Sample
from raybootstrap.core.checkpoints.saves import SaveTracker
from raybootstrap.core.checkpoints.shares import Shares
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, TrialRecord
from raybootstrap.core.checkpoints.trial import Trial

# Any further ones are judged with the rest of the job.
MOST_TRIALS = 2000
# Keeps the last attempt's saves before anything that this one writes.
RESTART_SECONDS = 5


class Trials:
    """Other threads read it, so its collections are replaced whole."""

    def __init__(self, listings: Mapping[str, Listing], restored: Manifest, ranks: int, is_driver: bool) -> None:
        self._ranks, self._is_driver, self._listings = ranks, is_driver, dict(listings)
        records = {key: record for key, record in restored.trials.items() if key and is_driver}
        self.apart = {key for key, record in records.items() if record.has_its_own_pace}
        self.shares = Shares(set(records), self.apart, listings)
        files: dict[str, list[SavedFile]] = {key: [] for key in records}
        for file in restored.files if records else ():
            files.get(trial_names.owner(file.name, records), []).append(file)
        self.by_key = {
            key: Trial(key, self._new_tracker, self.shares.listings_of(key), files[key], record)
            for key, record in records.items()
        }
        rest = [file for file in restored.files if not self.key_of(file.name)] if self.apart else restored.files
        saves = restored.trials.get("", TrialRecord()).saves
        record = TrialRecord(restored.habits, restored.standing, restored.step_patterns, saves=saves)
        self.rest = Trial("", self._new_tracker, self.shares.listings_of(""), rest, record)

    @property
    def judges(self) -> list[Trial]:
        """Those whose proofs make the job's snapshots, the rest of the job first."""
        return [self.rest, *(trial for key, trial in self.by_key.items() if key in self.apart)]

    @property
    def records(self) -> dict[str, TrialRecord]:
        records = {key: trial.record._replace(has_its_own_pace=key in self.apart) for key, trial in self.by_key.items()}
        return {**records, "": TrialRecord(saves=self.rest.record.saves)} if self.apart else records

    def key_of(self, name: str) -> str:
        """Returns the key of the one that judges this file."""
        key = trial_names.owner(name, self.by_key) if self.apart else ""
        return key if key in self.apart else ""

    def judge_of(self, name: str) -> Trial:
        return self.by_key.get(self.key_of(name), self.rest)

    def add_host(self, host: str, listing: Listing) -> None:
        self._listings[host] = listing
        self.shares.take({host: Sample(listing)})
        for trial in (self.rest, *self.by_key.values()):
            trial.tracker.add_host(host, self.shares.listings_of(trial.key)[host])

    def start_clock(self, now: float) -> None:
        """Puts the saves of earlier attempts on this one's clock, as if it had gone on from the last at once."""
        trials = [self.rest, *self.by_key.values()]
        latest = max((time for trial in trials for time in trial.saves), default=now)
        for trial in trials:
            trial.move_clock(now - RESTART_SECONDS - latest)

    def take(self, samples: Mapping[str, Sample]) -> set[str]:
        """Adds any new trials, and returns the keys of those whose files have changed."""
        begun: dict[str, str] = {}
        for host, sample in samples.items() if self._is_driver else ():
            old = self._listings[host]
            for name, stamp in sample.listing.items() if sample.listing is not old else ():
                if old.get(name) != stamp and not stamp.is_folder and len(self.by_key) + len(begun) < MOST_TRIALS:
                    is_rewritten = name in old and stamp.mtime_ns - old[name].mtime_ns > TRAINING_SECONDS * 1e9
                    begun.setdefault(self._begun_by(name, stamp.size, is_rewritten), name)
        if begun := {key: name for key, name in begun.items() if key}:
            self._add(begun)
        self._listings.update((host, sample.listing) for host, sample in samples.items())
        return self.shares.take(samples)

    def set_apart_if_drifting(self, trial: Trial, active: Sequence[Trial]) -> bool:
        """Takes one that has just saved. Returns whether it, and all like it, have turned out to be trials."""

        def is_alike(other: Trial) -> bool:
            return any(map(names.is_state, other.record.patterns & trial.record.patterns))

        others = (other for other in active if other is not trial and in_step.have_run_together(trial, other))
        # The whole job's tracker can't prove their saves, or takes their numbers for steps.
        is_misjudged = self.rest.tracker.missed_saves > 1 or trial_names.may_be_a_step(trial.key)
        if not any(is_alike(other) and (is_misjudged or in_step.drift_apart(trial, other)) for other in others):
            return False
        self._set_apart(key for key, other in self.by_key.items() if is_alike(other))
        return True

    def _begun_by(self, name: str, size: int, is_rewritten: bool) -> str:
        """Returns the key of the trial that begins with this write, if one does."""
        key = trial_names.key_of(name)
        if not key or key in self.by_key or self.key_of(name):
            return ""
        if any(trial_names.are_siblings(key, other) for other in self.apart):
            return key
        if not (drivers.is_resumed_from(name, size) and names.is_named_as_save(name)):
            return ""
        if trial_names.may_be_a_step(key) and not is_rewritten and not names.run_and_step(name)[1]:
            outer = posixpath.join(names.folder_name(key), names.base_name(name))
            return self._begun_by(outer, size, False) if outer != name else ""
        return key

    def _add(self, first_names: Mapping[str, str]) -> None:
        """Takes the name of each one's first file. Its first save is compared with those of the latest like it."""
        keys, judges = {*self.by_key, *first_names}, self.judges[1:]
        self.shares = Shares(keys, self.apart, self._listings)
        new, apart = {}, []
        for key, name in first_names.items():
            pattern = names.kind_of(names.without_temporary_mark(trial_names.within(key, name)), self._ranks).pattern
            alike = [
                one.record for one in judges if trial_names.are_siblings(key, one.key) or pattern in one.record.patterns
            ]
            new[key] = self._from_the_rest(key, keys, _model_among(alike))
            apart += [key] * bool(alike)
        self.by_key = {**self.by_key, **new}
        named = list(filter(trial_names.is_named, keys))
        if apart := [*apart, *named * (len(named) > 1)]:
            self._set_apart(apart)

    def _set_apart(self, keys: Iterable[str]) -> None:
        """The rest gets a new tracker if it has had their weights, for which the old one would wait."""
        new, rest = set(keys) - self.apart, self.rest
        if not new:
            return
        moved = {
            rest.tracker.kind_of(file.name).pattern
            for file in itertools.chain(rest.files, rest.tracker.contents)
            if trial_names.owner(file.name, self.by_key) in new and names.is_state(file.name, file.size)
        }
        self.apart = self.apart | new
        self.shares = Shares(set(self.by_key), self.apart, self._listings)
        rest.leave_out(lambda name: bool(self.key_of(name)))
        if moved:
            habits = [shape for shape in rest.record.habits if all(map(moved.isdisjoint, shape))]
            record = TrialRecord(habits, "whole", rest.record.step_patterns)
            self.rest = self._from_the_rest("", self.by_key, record)

    def _from_the_rest(self, key: str, keys: Container[str], record: TrialRecord) -> Trial:
        """Makes a tracker for some of its files. What was written since their last proof is new to that one too."""
        proven = [file for file in self.rest.files if not key or trial_names.owner(file.name, keys) == key]
        present = {file.id: (file.writer, file.name) for file in self.rest.tracker.contents}
        unchanged = [file for file in proven if present.pop(file.id, None)]
        written = set(present.values())
        listings = {
            host: {name: share[name] for name in share if (host, trial_names.in_full(key, name)) not in written}
            for host, share in self.shares.listings_of(key).items()
        }
        trial = Trial(key, self._new_tracker, listings, unchanged, record)
        trial.files = proven
        return trial

    def _new_tracker(
        self, listings: Mapping[str, Listing], files: Sequence[SavedFile], record: TrialRecord
    ) -> SaveTracker:
        return SaveTracker(
            listings,
            files,
            record.habits,
            ranks=self._ranks,
            is_driver=self._is_driver,
            standing=record.standing,
            step_patterns=record.step_patterns,
        )


def _model_among(records: Sequence[TrialRecord]) -> TrialRecord:
    """Finds the latest whose saves are known to be whole, as a first save is if the trial before made the same."""
    for before, record in reversed(list(zip([TrialRecord(), *records], records))):
        if record.habits and (record.standing == "whole" or record.patterns == before.patterns):
            return TrialRecord(record.habits, "whole", record.step_patterns)
    return TrialRecord()
