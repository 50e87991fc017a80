"""Freezes each candidate on the hosts that wrote it, makes a snapshot of one that is proven, and drops old copies."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from typing import Callable, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import namesakes, news, own_work
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.job_tracker import JobTracker
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.findings import Failure
from raybootstrap.onhost.checkpoints import copies, freezing
from raybootstrap.onhost.checkpoints.freezing import Method
from raybootstrap.onhost.checkpoints.holders import Holders, Ledger, batches
from raybootstrap.onhost.checkpoints.methods import Methods
from raybootstrap.onhost.checkpoints.note_versions import NoteVersions

# Files that are not weights make a snapshot at most once in this share of the attempt's time, up to a limit.
SMALL_FILES_SHARE, SMALL_FILES_SECONDS = 0.05, 60
RETRY_SECONDS, RETRY_FACTOR = 60, 4


class Committer:
    def __init__(
        self,
        holders: Holders,
        ledger: Ledger,
        order: tuple[int, ...],
        ranks: int,
        clock: Callable[[], float],
        tracker: JobTracker,
    ) -> None:
        """`order` is the attempt's part of each manifest's order."""
        self._holders, self._ledger, self._order, self._clock = holders, ledger, order, clock
        self._lock, self._count = threading.Lock(), 0
        self._started = self._committed_at = clock()
        # By id, for the files of the latest candidates and snapshots.
        self._frozen = {file.id: file for file in (ledger.current.files if ledger.current else ())}
        self._methods = Methods(holders, ledger, tracker, ranks)
        self._note_versions = NoteVersions(tracker.notes)
        # The latest candidate that is proven and not yet committed, and the latest that is not proven.
        self._due: tuple[Candidate | None, Candidate | None] = (None, None)
        self._tried: Candidate | None = None
        # The ids of the files that the job changed before they were frozen, in the last save that was dropped for it.
        self._spoiled: set[str] = set()
        self._is_finished = False
        # A file of the newest snapshot that the next save replaces, and for whose copy there was no room.
        self.exposed_name = ""
        self._retry_at, self._retry_seconds = math.inf, float(RETRY_SECONDS)
        self._tracker = tracker

    @property
    def uncommitted(self) -> Candidate | None:
        return self._due[0]

    def offer(self, proven: Sequence[Candidate], candidate: Candidate | None) -> None:
        with self._lock:
            self._due = (proven[-1] if proven else self._due[0], candidate)

    def step(self) -> None:
        """Does what is due. It raises Failure, and may then be called again."""
        proven, candidate = (None, None) if self._is_finished else self._due
        if proven and self._is_worth_it(proven):
            self._commit(proven)
        if candidate and candidate is not self._tried and self._is_worth_it(candidate):
            self._freeze(candidate.files, leaves=False)
            self._tried, self._ledger.must_tidy = candidate, True
        self._note_meeting()
        if not self._is_finished:
            self._take_late_logs()
        if self._ledger.must_tidy:
            self._tidy()
        if self._clock() >= self._retry_at and not self._is_finished and not self._tracker.is_in_a_save:
            self._copy_exposed()

    def finish(self, last: Candidate | None) -> None:
        """Commits what is left. Files that are not frozen yet stay where they lie, which takes no time."""
        with self._lock:
            self._is_finished, uncommitted = True, self._due[0]
        for candidate in filter(None, [uncommitted, last]):
            files = self._freeze(self._without_spoiled_trials(candidate), leaves=True)
            self._publish_candidate(candidate, files, self._next_order())
        self._take_late_logs()

    def freeze_restored(self) -> None:
        """Freezes what has no copy yet, before the job can write over it."""
        if not (current := self._ledger.current):
            return
        counts = self._ledger.count_holders(current.needed)
        self._freeze_again(current, [file for file in current.needed if not (file.sha256 and counts[file.id])])
        self._note_exposed(retry_from_now=True)

    def _note_meeting(self) -> None:
        current, unmet_since_ns = self._ledger.current, self._tracker.meetings.unmet_since_ns
        if current and current.unmet_since_ns not in (0, unmet_since_ns) and not self._is_finished:
            self._publish(own_work.after_a_meeting(current, unmet_since_ns))

    def _take_late_logs(self) -> None:
        """A log holds no snapshot up, so the row that follows an evaluation joins it later."""
        current = self._ledger.current
        if not current or (late := self._note_versions.late_logs(current)) is None:
            return
        try:
            self._add_late_logs(current, late)
        except Failure:
            self._note_versions.look_again()
            raise

    def _add_late_logs(self, current: Manifest, late: Sequence[SavedFile]) -> None:
        fresh = {(file.writer, file.name): file for file in self._freeze(late, leaves=False) or ()}
        files = [*(file for file in current.files if (file.writer, file.name) not in fresh), *fresh.values()]
        manifest = self._note_versions.settled(replace(current, files=files), current)
        if manifest != current:
            self._publish(manifest)

    def _copy_exposed(self) -> None:
        """Tries again to copy what had no room. Each try may fill a quota for a moment, so they become rare."""
        self._retry_at, self._retry_seconds = self._clock() + self._retry_seconds, RETRY_FACTOR * self._retry_seconds
        if current := self._ledger.current:
            self._freeze_again(current, self._methods.exposed())
        self._note_exposed()

    def _note_exposed(self, retry_from_now: bool = False) -> None:
        if retry_from_now:
            self._retry_at, self._retry_seconds = self._clock() + RETRY_SECONDS, RETRY_FACTOR * RETRY_SECONDS
        self.exposed_name = next((file.name for file in self._methods.exposed()), "")
        self._retry_at = self._retry_at if self.exposed_name else math.inf

    def _freeze_again(self, current: Manifest, exposed: Sequence[SavedFile]) -> None:
        for file in exposed:
            self._frozen.pop(file.id, None)
        self._freeze(exposed, leaves=False)
        files = [_as_kept(file, self._frozen.setdefault(file.id, file)) for file in current.files]
        if exposed:
            # Other hosts no longer hold a file just by seeing it on shared storage.
            ids = {file.id for file in exposed}
            self._ledger.refresh([file for file in files if file.id in ids and file.sha256], self._holders.answering)
            self._publish(replace(current, files=files))

    def _commit(self, candidate: Candidate) -> None:
        files = self._freeze(self._without_spoiled_trials(candidate), leaves=False)
        with self._lock:
            if self._is_finished:
                # It was committed meanwhile. A second time would put it after the attempt's last save.
                return
            self._due = (None if self._due[0] is candidate else self._due[0], self._due[1])
            order = self._next_order()
        if files is None:
            self._spoiled = {file.id for file in candidate.files if file.role == "save" and not file.target}
            self._spoiled.difference_update(self._frozen)
        self._methods.note_replaced(files or ())
        self._publish_candidate(candidate, files, order)
        self._note_exposed(retry_from_now=True)

    def _without_spoiled_trials(self, candidate: Candidate) -> list[SavedFile]:
        """A trial whose save could not be frozen keeps the one before, so that it does not hold up the others."""
        spoiled = {self._tracker.trial_of(file.name) for file in candidate.files if file.id in self._spoiled}
        if not spoiled or not any(record.has_its_own_pace for record in candidate.trials.values()):
            return candidate.files
        earlier = self._ledger.current.files if self._ledger.current else []
        return [
            *(file for file in candidate.files if self._tracker.trial_of(file.name) not in spoiled),
            *(file for file in earlier if self._tracker.trial_of(file.name) in spoiled),
        ]

    def _next_order(self) -> tuple[int, ...]:
        self._count += 1
        return (*self._order, self._count)

    def _publish_candidate(self, candidate: Candidate, files: list[SavedFile] | None, order: tuple[int, ...]) -> None:
        if files is not None:
            current, saved = self._ledger.current, time.time() - (self._clock() - candidate.written_at)
            saved = current.saved if current and not news.has_further_work(candidate, files, current) else saved
            manifest = Manifest(order, saved, self._holders.ranks, files, candidate.habits, candidate.standing)
            manifest = replace(manifest, hazards=self._methods.hazards, step_patterns=self._tracker.step_patterns)
            own_names = namesakes.saved_together(candidate.shape, files, current.own_names if current else ())
            manifest = replace(manifest, trials=candidate.trials, own_names=own_names)
            manifest, meetings = self._note_versions.settled(manifest, current), self._tracker.meetings
            self._publish(
                replace(manifest, unmet_since_ns=meetings.unmet_since_ns, has_collectives=meetings.has_collectives)
            )
            self._committed_at = self._clock()

    def _is_worth_it(self, candidate: Candidate) -> bool:
        spacing = min(SMALL_FILES_SECONDS, SMALL_FILES_SHARE * (self._clock() - self._started))
        return news.is_urgent(candidate, self._ledger.current) or self._clock() - self._committed_at >= spacing

    def _freeze(self, files: Sequence[SavedFile], leaves: bool) -> list[SavedFile] | None:
        """Freezes the files, and returns them as kept. None if the job has changed one that a restart needs."""
        due = [file for file in files if file.id not in self._frozen and not file.target]
        methods = self._methods.choose(due, leaves)
        by_writer: dict[str, list[SavedFile]] = {}
        # A report moves on while large files are copied, so it goes first.
        for file in sorted(due, key=lambda file: file.role != "report"):
            by_writer.setdefault(file.writer, []).append(file)
        writers = [host for host in self._holders.answering if host in by_writer]
        answers = self._holders.hosts.each(writers, lambda host: self._freeze_on(host, by_writer[host], methods))
        for kept in answers.or_raise().values():
            self._frozen.update((file.id, file) for file in kept)
        lacking = [file for file in due if file.id not in self._frozen]
        # A report that was deleted is no loss. Nor may one on a lost host hold up a driver, which goes on without it.
        away = [file for file in lacking if file.role == "report" and file.writer not in writers]
        if any(file.role == "save" for file in lacking) or (away and leaves):
            return None
        logs = [
            file
            for file in lacking
            if file.role == "log" or (file.role == "report" and file.size > freezing.NOTE_BYTES)
        ]
        kept = [
            _as_kept(file, self._frozen.get(file.id, file)) for file in files if file.target or file.id in self._frozen
        ]
        return [*kept, *self._earlier_versions([*away, *logs])]

    def _earlier_versions(self, files: Iterable[SavedFile]) -> list[SavedFile]:
        """Returns what the current snapshot has of these files, as logs."""
        logs, current = {(file.writer, file.name) for file in files}, self._ledger.current
        earlier = current.files if current and logs else ()
        return [file._replace(role="log") for file in earlier if (file.writer, file.name) in logs]

    def _freeze_on(self, host: str, files: Sequence[SavedFile], methods: Mapping[str, Method]) -> list[SavedFile]:
        """Returns those of the host's files that the job has not changed, as they are kept."""
        holders, kept = self._holders, []
        # The first save has to leave room for the second.
        save_bytes = max(self._ledger.save_bytes(host), sum(file.size for file in files))
        for batch in batches(files):
            by_method: dict[Method, list[SavedFile]] = {}
            for file in batch:
                by_method.setdefault(methods[file.id], []).append(file)
            sources = {file.id: source for file in batch if (source := self._tracker.source_of(file))}
            frozen = holders.hosts.call(
                host,
                freezing.freeze,
                protected=holders.protected,
                files=by_method,
                sources=sources,
                save_bytes=save_bytes,
                is_over_quota=holders.is_over_quota,
            )
            for file in (file for file in batch if file.id in frozen):
                size, mtime_ns, sha256 = frozen[file.id]
                # Any other has not changed, and keeps its own numbers, which then take memory only once.
                changes = {"size": size, "mtime_ns": mtime_ns} if file.has_its_own_pace else {}
                kept.append(file._replace(sha256=sha256, **changes))
        return kept

    def _publish(self, manifest: Manifest) -> None:
        holders, ledger = self._holders, self._ledger
        told = holders.hosts.each(holders.answering, lambda host: holders.send_manifest(host, manifest))
        if not told.values:
            told.or_raise()
        counts = ledger.count_holders(manifest.files)
        ledger.refresh([file for file in manifest.files if counts[file.id] < 2], told.values)
        with ledger.lock:
            if not ledger.current or ledger.current.order <= manifest.order:
                ledger.current, ledger.told = manifest, set(told.values)
        self._ledger.must_tidy = True

    def _tidy(self) -> None:
        holders, ledger, self._ledger.must_tidy = self._holders, self._ledger, False
        manifests, tiers = ledger.tiers()
        tiers[0] += (file.id for candidate in self._due if candidate for file in candidate.files if file.is_needed)
        tiers[-1] += (file.id for candidate in self._due if candidate for file in candidate.files if not file.is_needed)
        kept = {identity for tier in tiers for identity in tier}
        self._frozen = {identity: file for identity, file in self._frozen.items() if identity in kept}

        def ask(host: str) -> list[str]:
            return holders.hosts.call(
                host,
                copies.tidy,
                protected=holders.protected,
                snapshots=[manifest.id for manifest in manifests],
                up_to=list(max([self._order, *(manifest.order for manifest in manifests)])),
                tiers=tiers,
                save_bytes=ledger.save_bytes(host),
                wanted=ledger.wanted_room.get(host, 0),
            )

        outcomes = holders.hosts.each(holders.answering, ask)
        # A file that was left where it lay is gone once the job has written over it.
        doubtful = {file.id: file for manifest in manifests for file in manifest.needed if not file.sha256}
        # One that has been copied since counts only by its copies.
        doubtful.update(
            (file.id, file) for file in (ledger.current.needed if ledger.current else ()) if file.id in doubtful
        )
        dropped = {identity for ids in outcomes.values.values() for identity in ids}
        doubtful.update({file.id: file for manifest in manifests for file in manifest.files if file.id in dropped})
        ledger.refresh(list(doubtful.values()), outcomes.values)
        for identity in dropped.intersection(tiers[0]):
            self._frozen.pop(identity, None)
            self._retry_at = min(self._retry_at, self._clock())
        self._ledger.must_tidy |= bool(outcomes.failures)
        outcomes.or_raise()


def _as_kept(file: SavedFile, frozen: SavedFile) -> SavedFile:
    """Returns the frozen file under its present role, name and save, which may differ from an earlier candidate's."""
    if (frozen.role, frozen.name, frozen.save) == (file.role, file.name, file.save):
        return frozen
    return frozen._replace(role=file.role, name=file.name, save=file.save)
