"""In a restore: the snapshots that the hosts know of, as a user's changes to the job's files leave them."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Mapping, Sequence

from raybootstrap.core.checkpoints import amendments, resuming
from raybootstrap.core.checkpoints.amendments import Amendment
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, order_of
from raybootstrap.core.jobs.records import SafeSnapshot
from raybootstrap.onhost.checkpoints import user_changes, witnesses
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.surveying import Survey
from raybootstrap.onhost.checkpoints.witnesses import PastAttempt


class KnownSnapshots:
    """It changes nothing on any host. Its lists have the newest first."""

    def __init__(
        self, holders: Holders, surveys: Mapping[str, Survey], recorded: SafeSnapshot | None, since: tuple[int, ...]
    ) -> None:
        """`recorded` is the newest safe snapshot by the job's record."""
        self._holders, self._surveys = holders, surveys
        records = filter(None, (survey["ownership"] for survey in surveys.values()))
        # Snapshots from before this order are void.
        self.since = max([since, *(tuple(record["since"]) for record in records)])
        self.recorded = recorded if recorded and order_of(recorded.id) > self.since else None
        self.stored = [manifest for manifest in self._read() if manifest.order > self.since]
        # The same, with the user's edits of settings.
        self.edited = self.stored
        # The newest, if it was made here from a user's changes, and so no host has it yet.
        self.amended: Manifest | None = None
        # Files that stay the job's, though the user has changed them.
        self.disregarded: set[Place] = set()
        self.log_lines: list[str] = []

    def follow_the_user(
        self, order: tuple[int, ...], history: Sequence[PastAttempt], is_driver: bool, is_shared_cwd: bool
    ) -> str:
        """`order` is the attempt's. Returns why the job can't resume from what the user has left, if it can't."""
        is_shared = self._holders.is_on_shared_storage
        attempts = [manifest.order[:-1] for manifest in self.stored]
        attempts += [order_of(self.recorded.id)[:-1]] if self.recorded else []
        # On shared storage, even a host that has missed an attempt sees the same folder.
        attempts += [past.order for past in history if past.digest and not is_shared]
        last = witnesses.of_the_last_attempt(self._surveys, attempts)
        touched = {name for survey in last.values() for name in survey["changes"]["touched"]}
        edited = (user_changes.with_edits(manifest, self._surveys) for manifest in self.stored)
        self.edited = [user_changes.with_logs(one, self._surveys, touched, is_shared_cwd) for one in edited]
        # The user's version of a note is the one that counts.
        changed = touched.union(*(survey["changes"]["edits"] for survey in last.values()))
        self.edited = [_without_notes(manifest, changed) for manifest in self.edited]
        if not touched or not self.edited:
            return ""
        newest = (
            _by_one_host(self.edited[0], last)
            if is_shared
            else _by_last_hosts(self.edited[0], last, history, is_driver)
        )
        each = user_changes.amend(self._holders, newest, last)
        for amendment in each:
            self.log_lines += user_changes.in_words(amendment)
            self.disregarded.update(amendment.unproven, amendment.stale)
            self.disregarded.update((file.writer, file.name) for file in amendment.touched)
        if changing := [one for one in each if one.deleted or one.written or one.touched]:
            self._add(newest, changing, order)
        return next(filter(None, (user_changes.obstacle(amendment, last) for amendment in each)), "")

    def with_notes_back(self, manifest: Manifest, notes: Collection[str], available: Collection[str]) -> Manifest:
        """Gives these notes their stored roles again, so that a restore takes them back as it does the weights."""
        stored = (file for one in self.stored if notes and one.order == manifest.order for file in one.needed)
        needed = {file.id: file for file in stored if file.name in notes and file.id in available}
        return replace(manifest, files=[needed.get(file.id, file) for file in manifest.files]) if needed else manifest

    def _add(self, newest: Manifest, changing: Sequence[Amendment], order: tuple[int, ...]) -> None:
        if any(amendment.changes_the_weights for amendment in changing):
            self.since, self.recorded, self.stored, self.edited = order, None, [], []
        touched = [file for amendment in changing for file in amendment.touched]
        self.edited = [amendments.with_new_times(manifest, touched) for manifest in self.edited]
        self.amended = amendments.applied(newest, changing, (*order, 0))
        if self.amended.needed:
            self.stored, self.edited = [self.amended, *self.stored], [self.amended, *self.edited]

    def _read(self) -> list[Manifest]:
        found: dict[str, Manifest] = {}
        # Snapshots have many files in common, which then take memory only once.
        known: dict[SavedFile, SavedFile] = {}
        for host, survey in self._surveys.items():
            for snapshot in (snapshot for snapshot in survey["snapshots"] if snapshot not in found):
                if manifest := self._holders.read_manifest(host, snapshot):
                    found[snapshot] = replace(manifest, files=[known.setdefault(file, file) for file in manifest.files])
        return [found[snapshot] for snapshot in sorted(found, key=order_of, reverse=True)]


def _without_notes(manifest: Manifest, touched: Collection[str]) -> Manifest:
    notes = {name: note for name, note in manifest.notes.items() if name not in touched}
    return manifest if notes == manifest.notes else replace(manifest, notes=notes)


def _by_last_hosts(
    manifest: Manifest, last: Mapping[str, Survey], history: Sequence[PastAttempt], is_driver: bool
) -> Manifest:
    """Lists its files under the hosts that had their writers' ranks in the last attempt, which may not have saved."""
    orders = {tuple(record["order"]) for survey in last.values() if (record := survey["ownership"])}
    hosts = next((list(past.hosts) for past in history if past.order in orders), None)
    if not hosts or manifest.order[:-1] in orders:
        return manifest
    hosts = list(dict.fromkeys([*hosts, *last])) if is_driver else hosts
    return resuming.by_heirs(manifest, hosts, resuming.heirs(manifest.hosts, hosts, keeps_names=is_driver))


def _by_one_host(manifest: Manifest, last: Mapping[str, Survey]) -> Manifest:
    """On shared storage any host speaks for the writer, which may be away."""
    host = next(iter(last))
    hosts = manifest.hosts if host in manifest.hosts else [host, *manifest.hosts[1:]]
    return resuming.by_heirs(manifest, sorted(hosts, key=host.__ne__), dict.fromkeys(manifest.hosts, host))
