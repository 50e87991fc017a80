"""Looks after one attempt's snapshots, and says when the job's work is not safe."""

from __future__ import annotations

import time
from typing import Callable, Collection, Sequence

from raybootstrap.core.checkpoints import drivers, names, note_reads, streams
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.job_tracker import JobTracker
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.jobs.records import FailureRecord, JobSpec, SafeSnapshot
from raybootstrap.onhost.checkpoints import claiming, copies, disk_room, elsewhere, joining, sampling
from raybootstrap.onhost.checkpoints.committing import Committer
from raybootstrap.onhost.checkpoints.copying import Copier
from raybootstrap.onhost.checkpoints.holders import Holders, Ledger
from raybootstrap.onhost.checkpoints.joining import Newcomer
from raybootstrap.onhost.checkpoints.restoring import Restored
from raybootstrap.onhost.checkpoints.watching import Watcher

# Copies are behind when so many saves have come and this long has passed with none safe, or after the longer time.
BEHIND_SAVES, BEHIND_SECONDS, LONG_BEHIND_SECONDS = 3, 30, 900
# The search for checkpoints elsewhere is repeated after this share of the attempt's time, within these limits.
SEARCH_SHARE, SEARCH_SECONDS = 0.1, (5, 120)
ROOM_CHECK_SECONDS, SHARED_ROOM_CHECK_SECONDS = 5, 60
SNAPSHOTS_BEHIND = "its snapshots have fallen behind, so a restart would set it back"


class Guard:
    """Holds one attempt's watcher, committer and copier.

    Each `step` is called again and again, on a thread of its own. Each may raise Failure.
    """

    def __init__(
        self,
        holders: Holders,
        spec: JobSpec,
        order: tuple[int, ...],
        restored: Restored,
        safe: SafeSnapshot | None,
        signs: Callable[[], Signs],
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._holders, self._spec, self._clock, manifest = holders, spec, clock, restored.manifest
        self.order = order
        ranks = sum(slot["processes"] for slot in spec.slots if slot["host"] in holders.ranks)
        tracker = JobTracker(
            {host: restored.listings[host] for host in holders.writers}, manifest, ranks, spec.launcher
        )
        self.ledger = Ledger(holders, restored.whole, manifest, safe)
        self.watcher = Watcher(holders, tracker, restored.listings, signs, clock, needs_every_host=not spec.is_driver)
        self.committer = Committer(holders, self.ledger, order, ranks, clock, tracker)
        self.copier = Copier(holders, self.ledger, say, clock)
        for host, ids in restored.copies.items():
            self.ledger.note_held(host, ids)
        # The restore may have moved a file that was left where it lay, or found a copy spoiled.
        known = set().union(*restored.copies.values())
        files = (file for found in restored.whole for file in found.files)
        unknown = {file.id: file for file in files if not file.sha256 or file.id not in known}
        self.ledger.refresh(list(unknown.values()), holders.answering)
        self.committer.freeze_restored()
        self._started = self._searched_at = self._room_checked_at = self._shared_checked_at = clock()
        self._found_elsewhere: set[tuple[str, str]] = set()
        # Since when, and since which save, the job has had work that is on one host only.
        self._unsafe_since: tuple[float, int] | None = None
        self._last_safe = safe
        self._elsewhere = self._behind = self._trial_behind = self._contested = ""
        self.last_trouble = ""
        self._first_save = manifest if manifest and manifest.may_lack_a_note else None
        # Why the attempt must begin again, if the script has resumed from a note of another save.
        self.misread: FailureRecord | None = None
        # Whether the job goes on saving weights, and no snapshot can be taken of them.
        self.has_missed_saves = False
        # Whether Ray Train or Ray Tune has stored a checkpoint, so that the workers' own files are only drafts.
        self.has_reported_to_ray = False
        # The job's folder on each host that has joined since the attempt began.
        self.joined: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        warnings = (self._contested, self._elsewhere, self._behind or self._trial_behind, self._no_room)
        return [warning for warning in warnings if warning]

    @property
    def _no_room(self) -> str:
        """With no second host to copy to, only a copy keeps a file that the job writes over or deletes early."""
        name = self.committer.exposed_name
        why = f"no disk has room for a copy of {name}, which its next save replaces. Free some space"
        return name and f"its copies have fallen behind, so a save that is cut short would set it back: {why}"

    def watch_step(self) -> None:
        if self.misread:
            # A script that is ended halfway through its resume may save weights that it has not loaded yet.
            return
        try:
            proven = self.watcher.step()
        finally:
            self._behind = self._why_behind()
        self._note_trials_behind()
        self.misread = self.misread or self._find_misread()
        doubt = next(filter(None, (report["contested"] for report in self.watcher.reports.values())), "")
        self._contested = doubt and (self._contested or f"it may not be able to resume, since {doubt}")
        self.has_missed_saves |= any(report["has_unclaimed_weights"] for report in self.watcher.reports.values())
        self.committer.offer(proven, self.watcher.tracker.candidate)
        self._check_room()

    def stranded_on(self, away: Collection[str]) -> list[SavedFile]:
        """Lists the newest snapshot's files that are in the job's folder only on these hosts."""
        current, holders = self.ledger.current, self._holders
        writers = {host for host in away if all(member in away for member in holders.group_of(host))}
        if not current or not writers or holders.is_on_shared_storage:
            return []
        files = drivers.to_restore(current.files, current)
        replicas = {(file.name, file.sha256) for file in files if file.writer not in writers}
        return [file for file in files if file.writer in writers and (file.name, file.sha256) not in replicas]

    def prepare_host(self, host: str) -> Newcomer:
        newest = self.ledger.current.files if self.ledger.current else []
        return joining.prepare(self._holders, host, self.order, self._clock() - self._started, newest)

    def add_host(self, newcomer: Newcomer) -> None:
        """Adds a host, between two of the watcher's steps. Other threads read the lists, so each is replaced whole."""
        holders, host = self._holders, newcomer.host
        self.ledger.add_host(host)
        self.watcher.add_host(host, newcomer.listing)
        if newcomer.writer == host:
            self.watcher.tracker.add_host(host, newcomer.listing)
        holders.add_to_group(host, newcomer.writer)
        holders.others = [other for other in holders.others if other != host]
        holders.ranks, holders.is_alone = [*holders.ranks, host], False
        self.joined = {**self.joined, host: newcomer.folder}
        self.copier.look_again()

    def add_holder(self, host: str) -> None:
        """Takes in a host that has come back, to keep copies. Raises Failure."""
        holders, current = self._holders, self.ledger.current
        writer = joining.prepare_holder(holders, host, self.order)
        if current:
            holders.send_manifest(host, current)
        self.ledger.add_host(host)
        self.ledger.refresh(current.files if current else [], [host])
        holders.add_to_group(host, writer)
        holders.others, holders.is_alone = [*holders.others, host], False
        self.copier.look_again()

    def presence_step(self) -> None:
        """Tells hosts that share the folder, and have no rank, that what changes there is still the job's doing."""
        holders = self._holders
        sharing = {host for writer in holders.writers for host in holders.group_of(writer)}
        idle = [host for host in holders.answering if host in sharing and host not in holders.ranks]
        with self.ledger.lock:
            current, told = self.ledger.current, set(self.ledger.told)

        def tell(host: str) -> None:
            # One that was away would otherwise go back to an earlier snapshot, and set the later saves aside.
            if current and host not in told:
                holders.send_manifest(host, current)
            holders.hosts.call(host, sampling.note_presence, protected=holders.protected)

        reached = holders.hosts.each(idle, tell).values
        with self.ledger.lock:
            self.ledger.told = {*self.ledger.told, *(reached if current is self.ledger.current else ())}

    def search_step(self) -> None:
        """Warns of checkpoints that the job writes outside the protected folder.

        A file counts once it has been seen twice, since one that is staged for an upload soon goes.
        """
        now, holders, current = self._clock(), self._holders, self.ledger.current
        if current and _has_work(current):
            self._elsewhere = ""
            return
        pause = max(SEARCH_SECONDS[0], min(SEARCH_SECONDS[1], SEARCH_SHARE * (now - self._started)))
        if holders.is_alone or self._elsewhere or now - self._searched_at < pause:
            return
        self._searched_at, answering = now, holders.answering
        found = holders.hosts.call_each(
            [host for host in holders.ranks if host in answering],
            elsewhere.find,
            protected=holders.protected,
            mentioned=list(self._spec.command),
            since_seconds=now - self._started,
        ).values
        places = {(host, path) for host in found for path in found[host]}
        if self.has_reported_to_ray:
            places = {(host, path) for host, path in places if not elsewhere.RAYS_RUN_DIR.search(path)}
        earlier, self._found_elsewhere = self._found_elsewhere, places
        for host in {host for host, _ in earlier & self._found_elsewhere}:
            files = {path: inode for path, inode in found[host].items() if (host, path) in earlier & places}
            witness = next((other for other in answering if other != host), None)
            if witness and (local := set(files).difference(holders.hosts.call(witness, elsewhere.sees, files=files))):
                self._elsewhere = (
                    f"nothing of its work is protected: it writes {min(local)} to the disk of {host} alone. "
                    "Save in the job's folder or to shared storage, or name the place with --checkpoints"
                )

    def finish(self, has_exited: bool, was_stopped: bool, lost: Sequence[str], trusts_the_rest: bool = True) -> None:
        """Once the ranks have gone: commits what is proven, with no copying, so that a stop is not held up."""
        last = None if lost or self.misread or not trusts_the_rest else self.watcher.conclude(has_exited, was_stopped)
        self.committer.finish(last)
        holders, quiet = self._holders, self._quiet_hosts(lost)
        if not lost:
            sharing = filter(holders.is_shared, holders.writers)
            holders.hosts.call_each(list(sharing), copies.release_shared_copies, protected=holders.protected)
        sharers = {member for host in quiet for member in holders.group_of(host)}.intersection(holders.answering)
        noted = holders.hosts.call_each(
            sorted({*quiet, *sharers}), sampling.note_end, protected=holders.protected
        ).values
        if holders.protected["is_borrowed"] and set(holders.ranks) <= set(noted):
            # Every host has now read them, and the job may not run again.
            holders.hosts.call_each(holders.writers, claiming.delete_journals, protected=holders.protected)

    def _quiet_hosts(self, lost: Sequence[str]) -> list[str]:
        """A driver's actor may still be writing, and so may a host that is cut off, to a folder that it shares."""
        holders = self._holders
        ended = {host for host in holders.ranks if host not in lost}
        if self._spec.is_driver:
            answers = holders.hosts.call_each(
                ended.intersection(holders.answering), sampling.await_end, protected=holders.protected
            )
            ended = {host for host, has_ended in answers.values.items() if has_ended}
        still_writing = set(holders.ranks) - ended
        return [host for host in holders.ranks if still_writing.isdisjoint(holders.group_of(host))]

    def _find_misread(self) -> FailureRecord | None:
        reads = [report["notes"] for report in self.watcher.reports.values()]
        read = {name for one in reads for name in one["read"] if not self.watcher.tracker.notes.has_trained}
        looked_for = {name for one in reads for name in one["looked_for"]}
        return note_reads.as_failure(read, looked_for, self._first_save, self.ledger.current)

    def _check_room(self) -> None:
        """Has copies dropped if a disk is short of room, so that they give way between saves too."""
        if self._clock() - self._room_checked_at < ROOM_CHECK_SECONDS or not self.ledger.current:
            return
        self._room_checked_at = self._clock()
        is_short = any(
            disk_room.is_short(report["free_bytes"], report["disk_bytes"], self.ledger.save_bytes(host))
            for host, report in self.watcher.reports.items()
        )
        # The reports are of the homes. To ask a shared disk for its room is slow, and misleads during a save.
        is_due = self._holders.is_on_shared_storage and not self.watcher.tracker.is_in_a_save
        if is_due and self._room_checked_at - self._shared_checked_at >= SHARED_ROOM_CHECK_SECONDS:
            self._shared_checked_at, self.ledger.must_tidy = self._room_checked_at, True
        if is_short or self.ledger.wanted_room:
            self.ledger.must_tidy = True
            self.copier.look_again()

    def _note_trials_behind(self) -> None:
        tracker = self.watcher.tracker
        is_behind = self._clock() - tracker.trial_has_missed_saves_since > BEHIND_SECONDS
        self.has_missed_saves |= is_behind
        if not is_behind or tracker.missed_saves < BEHIND_SAVES:
            self._trial_behind = ""
        elif not self._trial_behind:
            self._trial_behind = f"{SNAPSHOTS_BEHIND}: {tracker.why_unproven}"

    def _why_behind(self) -> str:
        ledger, tracker, now = self.ledger, self.watcher.tracker, self._clock()
        is_copied = not ledger.current or bool(ledger.safe and ledger.safe.saved >= ledger.current.saved)
        is_safe = is_copied and not tracker.has_unproven_work and not self.committer.uncommitted
        if self._unsafe_since and ledger.safe != self._last_safe and is_copied:
            # A job whose saves follow each other with no pause always has one that is not safe yet.
            has_kept_up = tracker.save_count - self._unsafe_since[1] <= 1
            self._behind = "" if has_kept_up else self._behind
        if is_safe or ledger.safe != self._last_safe or not self._unsafe_since:
            self._unsafe_since, self._last_safe = None if is_safe else (now, tracker.save_count), ledger.safe
        if not self._unsafe_since:
            self.has_missed_saves = False
            return ""
        seconds, saves = now - self._unsafe_since[0], tracker.save_count - self._unsafe_since[1]
        # One missed save is too few for a warning, and enough that a restart must not pass over it in silence.
        has_missed_one = tracker.missed_saves > 0 and seconds > BEHIND_SECONDS
        self.has_missed_saves = has_missed_one and (self.has_missed_saves or tracker.has_unproven_weights)
        misses_saves = has_missed_one and tracker.missed_saves >= BEHIND_SAVES
        if self._holders.is_alone or self._holders.is_on_shared_storage:
            if not misses_saves or self._behind:
                return self._behind if misses_saves else ""
            return f"{SNAPSHOTS_BEHIND}: {tracker.why_unproven}"
        is_late = seconds > LONG_BEHIND_SECONDS or (saves >= BEHIND_SAVES and seconds > BEHIND_SECONDS)
        if self._behind or not (is_late or self.copier.lacks_room):
            return self._behind
        why = tracker.why_unproven if is_copied else self.copier.trouble or "it saves faster than they are made"
        return f"its copies have fallen behind, so the loss of a host would set it back: {self.last_trouble or why}"


def _has_work(manifest: Manifest) -> bool:
    """Whether it has what looks like the job's weights, and not only samples or a download in a hidden folder."""
    weights = (file.name for file in manifest.needed if names.is_state(file.name, file.size))
    has_saved_again = len(manifest.habits) > 1
    return any(
        has_saved_again or "/." not in f"/{name}" or names.SAVE_WORD.search(name)
        for name in weights
        if not streams.item_of(name)
    )
