"""Finds a driver's trials, and gives each its own tracker.

Each folder that has a checkpoint gets one at once, so that it learns the folder's habits. But the whole job's tracker
goes on judging those files, until their names or their pace show the folders to be trials. They are then set apart.
"""

from __future__ import annotations

import itertools
from typing import Callable, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import drivers, in_step, names, trial_names
from raybootstrap.core.checkpoints.samples import Listing, Sample
from raybootstrap.core.checkpoints.saves import SaveTracker
from raybootstrap.core.checkpoints.shares import Shares
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, TrialRecord
from raybootstrap.core.checkpoints.trial import Trial

# Any further ones are judged with the rest of the job.
MOST_TRIALS = 2000


class Trials:
    """Other threads read it, so its collections are replaced whole."""

    def __init__(self, listings: Mapping[str, Listing], restored: Manifest, ranks: int, is_driver: bool) -> None:
        self._ranks, self._is_driver, self._listings = ranks, is_driver, dict(listings)
        records = restored.trials if is_driver else {}
        self.apart = {key for key, record in records.items() if record.has_its_own_pace}
        self.shares = Shares(set(records), self.apart, listings)
        files: dict[str, list[SavedFile]] = {key: [] for key in records}
        for file in restored.files if records else ():
            files.get(trial_names.owner(file.name, records), []).append(file)
        self.by_key = {key: self._new(key, files[key], records[key], self.shares.listings_of(key)) for key in records}
        rest = [file for file in restored.files if not self.key_of(file.name)] if self.apart else restored.files
        record = TrialRecord(restored.habits, restored.standing, restored.step_patterns)
        self.rest = self._new("", rest, record, self.shares.listings_of(""))

    @property
    def judges(self) -> list[Trial]:
        """Those whose proofs make the job's snapshots, the rest of the job first."""
        return [self.rest, *(trial for key, trial in self.by_key.items() if key in self.apart)]

    @property
    def records(self) -> dict[str, TrialRecord]:
        return {key: trial.record._replace(has_its_own_pace=key in self.apart) for key, trial in self.by_key.items()}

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

    def take(self, samples: Mapping[str, Sample]) -> set[str]:
        """Adds any new trials, and returns the keys of those whose files have changed."""
        for host, sample in samples.items() if self._is_driver else ():
            old = self._listings[host]
            for name, stamp in sample.listing.items() if sample.listing is not old else ():
                if old.get(name) != stamp and not stamp.is_folder and self._begins_one(name, stamp.size):
                    self._add(name)
        self._listings.update((host, sample.listing) for host, sample in samples.items())
        return self.shares.take(samples)

    def set_apart_if_drifting(self, trial: Trial, active: Sequence[Trial]) -> bool:
        """Takes one that has just saved. Returns whether it, and all like it, have turned out to be trials."""

        def is_alike(other: Trial) -> bool:
            return any(map(names.is_state, other.record.patterns & trial.record.patterns))

        others = (other for other in active if other is not trial and in_step.have_run_together(trial, other))
        is_stuck = self.rest.tracker.missed_saves > 1
        if not any(is_alike(other) and (is_stuck or in_step.drift_apart(trial, other)) for other in others):
            return False
        self._set_apart(key for key, other in self.by_key.items() if is_alike(other))
        return True

    def _begins_one(self, name: str, size: int) -> bool:
        key = trial_names.key_of(name)
        if not key or key in self.by_key or self.key_of(name) or len(self.by_key) >= MOST_TRIALS:
            return False
        is_a_checkpoint = drivers.is_resumed_from(name, size) and names.is_named_as_save(name)
        return is_a_checkpoint or any(trial_names.are_siblings(key, other) for other in self.apart)

    def _add(self, name: str) -> None:
        """A trial's first save is compared with those of the latest one like it."""
        key = trial_names.key_of(name)
        pattern = names.kind_of(names.without_temporary_mark(trial_names.within(key, name)), self._ranks).pattern
        alike = [
            trial.record
            for trial in self.judges[1:]
            if trial_names.are_siblings(key, trial.key) or pattern in trial.record.patterns
        ]
        record = next((one for one in reversed(alike) if one.habits and one.standing == "whole"), TrialRecord())
        keys = {*self.by_key, key}
        self.shares = Shares(keys, self.apart, self._listings)
        trial = self._from_the_rest(key, lambda name: trial_names.owner(name, keys) == key, record)
        self.by_key = {**self.by_key, key: trial}
        named = list(filter(trial_names.is_named, keys)) if trial_names.is_named(key) else []
        if len(named) > 1 or alike:
            self._set_apart([key, *named])

    def _set_apart(self, keys: Iterable[str]) -> None:
        """The rest gets a new tracker if it has had their weights, for which the old one would wait."""
        new, rest = set(keys) - self.apart, self.rest
        moved = {
            rest.tracker.pattern(file.name)
            for file in itertools.chain(rest.files, rest.tracker.contents)
            if trial_names.owner(file.name, self.by_key) in new and names.is_state(file.name, file.size)
        }
        self.apart = self.apart | new
        self.shares = Shares(set(self.by_key), self.apart, self._listings)
        rest.leave_out(lambda name: bool(self.key_of(name)))
        if moved:
            habits = [shape for shape in rest.record.habits if all(map(moved.isdisjoint, shape))]
            record = TrialRecord(habits, "whole", rest.record.step_patterns)
            self.rest = self._from_the_rest("", lambda name: not self.key_of(name), record)

    def _from_the_rest(self, key: str, belongs: Callable[[str], bool], record: TrialRecord) -> Trial:
        """Makes a tracker for some of its files. What was written since their last proof is new to that one too."""
        proven = [file for file in self.rest.files if belongs(file.name)]
        present = {file.id: (file.writer, file.name) for file in self.rest.tracker.contents}
        unchanged = [file for file in proven if present.pop(file.id, None)]
        written = set(present.values())
        listings = {
            host: {name: share[name] for name in share if (host, trial_names.in_full(key, name)) not in written}
            for host, share in self.shares.listings_of(key).items()
        }
        trial = self._new(key, unchanged, record, listings)
        trial.files = proven
        return trial

    def _new(self, key: str, files: list[SavedFile], record: TrialRecord, listings: Mapping[str, Listing]) -> Trial:
        tracker = SaveTracker(
            listings,
            [file._replace(name=trial_names.within(key, file.name)) for file in files] if key else files,
            record.habits,
            ranks=self._ranks,
            is_driver=self._is_driver,
            standing=record.standing,
            step_patterns=record.step_patterns,
        )
        return Trial(key, tracker, files, record)
