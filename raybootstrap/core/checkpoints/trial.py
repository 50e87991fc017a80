"""One of a driver's trials, or the rest of its job: a tracker that sees those files alone, and what it has proven."""

from __future__ import annotations

import math
import re
from collections import deque
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names, trial_names
from raybootstrap.core.checkpoints.candidates import SIGNS_OF_TRAINING, Candidate
from raybootstrap.core.checkpoints.evaluations import Wait
from raybootstrap.core.checkpoints.going_on import GoingOn, Signs
from raybootstrap.core.checkpoints.habits import Verdict
from raybootstrap.core.checkpoints.kinds import LONGEST_SAVE_SECONDS
from raybootstrap.core.checkpoints.samples import Listing, Sample
from raybootstrap.core.checkpoints.saves import SaveTracker
from raybootstrap.core.checkpoints.snapshots import SavedFile, TrialRecord, file_id
from raybootstrap.core.checkpoints.weights import GONE_SECONDS

REMEMBERED_SAVES, RECORDED_SAVES = 16, 2

# Takes what each host holds, the files that are proven already, and what is known of their saves.
TrackerMaker = Callable[[Mapping[str, Listing], Sequence[SavedFile], TrialRecord], SaveTracker]


class Proof(NamedTuple):
    # Under their full names, unlike the candidate's.
    files: list[SavedFile]
    candidate: Candidate
    # When the trial had saved until then, with this save.
    saves: Sequence[float]
    # What the job has done since the saves that it waits for became overdue.
    going_on: GoingOn
    # For the files that an evaluation parts from its own.
    waits: list[Wait]
    # What the job has done since the proof, while it has such waits.
    evaluating: GoingOn


class Trial:
    def __init__(
        self, key: str, make: TrackerMaker, listings: Mapping[str, Listing], files: list[SavedFile], record: TrialRecord
    ) -> None:
        """`files` are proven, and have their full names."""
        self.key, self._make, self.record = key, make, record
        self._start_tracker(listings, files)
        # What the job's next snapshot has of it, and the proofs that wait for other trials, or for an evaluation.
        self.files = list(files)
        self.waiting: list[Proof] = []
        # When each of its saves was first written to its end.
        self.saves: deque[float] = deque(record.saves, maxlen=REMEMBERED_SAVES)
        self._kinds_in_save: set[str] = set()
        self.save_count = 0
        self.changed_at = -math.inf
        # When it had last written, as a list of the driver's followed.
        self.listed_as_of: float | None = None
        self.missing_saves_since = self._deleted_at = math.inf
        self._logs: list[SavedFile] | None = None
        # Where a file lies on its host, by id, if that is not its name.
        self.sources: dict[str, str] = {}

    @property
    def unproven_since(self) -> float:
        return min((write.at for write in self.tracker.unproven), default=math.inf)

    @property
    def unreleased_since(self) -> float:
        writes = (write for proof in self.waiting for write in proof.candidate.writes.values())
        return min([self.unproven_since, *(write.at for write in writes)])

    def waits_for_an_evaluation(self, written_by: float) -> bool:
        return any(wait.since.at <= written_by for proof in self.waiting for wait in proof.waits)

    @property
    def has_weights(self) -> bool:
        return any(file.role == "save" and names.is_state(file.name, file.size) for file in self.files)

    def is_active(self, now: float) -> bool:
        return bool(self.waiting) or self._deleted_at < now or now - self.changed_at < LONGEST_SAVE_SECONDS

    def move_clock(self, seconds: float) -> None:
        self.saves = deque((time + seconds for time in self.saves), maxlen=REMEMBERED_SAVES)
        self.record = self.record._replace(saves=list(self.saves))

    def observe(
        self, now: float, samples: Mapping[str, Sample], signs: Signs, has_changed: bool, last_save: int
    ) -> None:
        """Saves are numbered across trials, so that the latest of all is known. `last_save` is the number of that."""
        contents = self.tracker.contents
        if not self.tracker.is_in_a_save:
            contents.last_save = max(contents.last_save, last_save)
        before = contents.last_save
        proven = self.tracker.observe(now, samples, signs)
        self.save_count += contents.last_save - before
        self.missing_saves_since = min(self.missing_saves_since, now) if self.tracker.missed_saves else math.inf
        if has_changed:
            self.changed_at, self._logs = now, None
        self.note_proofs(proven)
        for proof in (proof for proof in self.waiting if proof.waits):
            proof.evaluating.observe(signs)

    def note_proofs(self, proven: Iterable[Candidate]) -> None:
        for candidate in proven:
            self._note_save(candidate)
            waits = self.tracker.evaluations.waits_of(candidate, self._within(self.files))
            files = self.in_full(candidate.files)
            proof = Proof(files, candidate, list(self.saves), GoingOn(False), waits, GoingOn(False))
            # The oldest stays, or a steady stream of later ones could keep them all waiting.
            self.waiting = [*self.waiting[:1], proof]

    def note_exit(self, now: float, made_at_stop: Candidate | None) -> None:
        """The script has ended by itself. What it wrote in order to end has no other half to come."""
        has_evaluated = any(proof.evaluating.trained >= SIGNS_OF_TRAINING for proof in self.waiting)
        for proof in self.waiting:
            proof.waits[:] = [
                wait
                for wait in proof.waits
                if not (made_at_stop and wait.since in made_at_stop.writes.values())
                and (has_evaluated or not wait.may_be_before_an_exit(now))
            ]

    def whole_proofs(self, now: float, samples: Mapping[str, Sample]) -> Iterator[Proof]:
        """Yields those that wait for no evaluation, the latest first."""
        later = list(self.tracker.unproven) if any(proof.waits for proof in self.waiting) else []
        for proof in reversed(self.waiting):
            since = [(self.tracker.kind_of(write.place[1]).pattern, write) for write in later if proof.waits]
            if all(wait.is_over(now, samples, since) for wait in proof.waits):
                yield proof
            later += proof.candidate.writes.values()

    def take_as_it_is(self, listings: Mapping[str, Listing]) -> None:
        """For one that has ended. Its last writes need not be like a save, and no later save may be judged by them."""
        writes = {write.place: write for write in self.tracker.unproven}
        files, written_at = self.tracker.files_with_roles(), self.tracker.quiet_since
        self.note_proofs([Candidate(files, [], list(self.record.habits), Verdict(), writes, written_at, 0, True)])
        self._start_tracker(listings, self.waiting[-1].files)

    def release(self, proof: Proof) -> None:
        """Makes it a part of the job's next snapshot. A first save that has turned out to be cut is left out."""
        self.waiting = [] if proof is self.waiting[-1] else self.waiting[1:]
        is_cut = proof.candidate.standing == "part"
        self.files = [file for file in proof.files if not (is_cut and file.role in ("save", "older"))]
        habits, standing = ([], "whole") if is_cut else (proof.candidate.habits, proof.candidate.standing)
        self.record = TrialRecord(habits, standing, self.tracker.step_patterns, saves=proof.saves[-RECORDED_SAVES:])
        self._deleted_at = math.inf

    def leave_out(self, is_left_out: Callable[[str], bool]) -> None:
        for files in (self.files, *(proof.files for proof in self.waiting)):
            files[:] = [file for file in files if not is_left_out(file.name)]

    def forget_deleted(self, now: float, listings: Mapping[str, Listing], job_saved_at: float) -> bool:
        """Drops deleted files once other trials have saved on. One that has kept its folder may only be making room."""
        is_due = job_saved_at > self._deleted_at and not self.waiting and not self.tracker.is_in_a_save
        is_due = is_due and now - self._deleted_at >= GONE_SECONDS * (2 if self._has_its_folder(listings) else 1)
        if not is_due and (self.changed_at != now or self._deleted_at < now):
            return False
        left = {(file.writer, trial_names.in_full(self.key, file.name)) for file in self.tracker.contents}
        kept = [file for file in self.files if (file.writer, file.name) in left]
        has_deleted = len(kept) < len(self.files)
        self._deleted_at = now if has_deleted and not is_due else math.inf
        self.files = kept if is_due else self.files
        return is_due and has_deleted

    def with_newest_logs(self) -> list[SavedFile]:
        """Its logs go with every trial's save, since it may go on writing them after its own last."""
        if self._logs is None:
            self._logs = self.in_full(file._replace(role="log") for file in self.tracker.contents if _is_log(file))
        kept = [file for file in self.files if file.role != "log" or not _is_log(file)]
        places = {(file.writer, file.name) for file in kept}
        return [*kept, *(file for file in self._logs if (file.writer, file.name) not in places)]

    def in_full(self, files: Iterable[SavedFile]) -> list[SavedFile]:
        return [self._in_full(file) for file in files] if self.key else list(files)

    def _has_its_folder(self, listings: Mapping[str, Listing]) -> bool:
        return bool(self.key) and any(listings.get(file.writer) for file in self.files)

    def _start_tracker(self, listings: Mapping[str, Listing], files: list[SavedFile]) -> None:
        self.tracker = self._make(listings, self._within(files), self.record)
        self._given = {file.id for file in files} if self.key else set()

    def _within(self, files: list[SavedFile]) -> list[SavedFile]:
        return [file._replace(name=trial_names.within(self.key, file.name)) for file in files] if self.key else files

    def _in_full(self, file: SavedFile) -> SavedFile:
        name = trial_names.in_full(self.key, file.name)
        if file.id in self._given:
            return file._replace(name=name)
        identity = file_id(file.writer, name + file.target, file.size, file.mtime_ns)
        if source := self.tracker.contents.sources.get(file.id):
            self.sources[identity] = trial_names.in_full(self.key, source)
        return file._replace(name=name, id=identity)

    def _note_save(self, candidate: Candidate) -> None:
        """One save may be proven in several bursts. The next begins when a kind of file comes again."""
        written = ((name, write.stamp.size) for (_, name), write in candidate.writes.items())
        # The rest of a driver's job may be notes alone.
        kinds = {re.sub(r"[\d.]+", "", name) for name, size in written if not self.key or names.is_state(name, size)}
        is_revised = bool(self.saves) and candidate.written_at <= self.saves[-1]
        if kinds and not is_revised and (not self._kinds_in_save or kinds & self._kinds_in_save):
            self.saves.append(candidate.written_at)
            self._kinds_in_save = set()
        self._kinds_in_save |= kinds


def _is_log(file: SavedFile) -> bool:
    return names.is_log(file.name)
