"""The hosts that take part in a job's snapshots, as its controller sees them, and what each of them holds."""

from __future__ import annotations

import os
import threading
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any, Callable, Collection, Iterable, Iterator, Sequence

from raybootstrap.core.checkpoints import resuming
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.jobs.records import SafeSnapshot
from raybootstrap.onhost.checkpoints import copies
from raybootstrap.onhost.checkpoints.folder import Protected
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.store import snapshot_store

KEPT_SNAPSHOTS = 2
# No call names more files than this, which bounds the memory that it takes at both ends.
FILES_A_CALL = 5000


def batches(files: Sequence[SavedFile]) -> Iterator[list[SavedFile]]:
    return (list(files[start : start + FILES_A_CALL]) for start in range(0, len(files), FILES_A_CALL))


@dataclass
class Holders:
    hosts: Hosts
    protected: Protected
    # The attempt's hosts in the order of their ranks, and others that have copies or may take some.
    ranks: list[str]
    others: list[str]
    silent: Callable[[], Collection[str]] = tuple
    # Whether the cluster has one host, where a snapshot only guards against a cut save.
    is_alone: bool = False
    # The hosts that share the protected folder. Each group begins with the one that acts for it.
    groups: Sequence[list[str]] = ()
    # Whether the attempt began with one host that answered, and that has the folder on a network's file system.
    is_on_remote_disk: bool = False
    # Whether an earlier attempt has run out of room, so that nothing of ours should stay on a shared disk.
    is_over_quota: bool = False

    @property
    def answering(self) -> list[str]:
        silent = self.silent()
        return [host for host in [*self.ranks, *self.others] if host not in silent]

    @property
    def writers(self) -> list[str]:
        return [group[0] for group in self.groups if group[0] in self.ranks]

    def select(
        self, host: str, operation: Callable[..., list[str]], files: Sequence[SavedFile], **options: Any
    ) -> set[str]:
        """Calls an operation that takes files and returns some of their ids, in batches."""
        selected: set[str] = set()
        for batch in batches(files):
            answer = set(self.hosts.call(host, operation, protected=self.protected, files=batch, **options))
            # The files' own ids are kept, since the answer's would take as much memory again.
            selected.update(file.id for file in batch if file.id in answer)
        return selected

    def send_manifest(self, host: str, manifest: Manifest) -> None:
        draft = os.urandom(8).hex()
        for line, is_last in snapshot_store.to_lines(manifest):
            self.hosts.call(
                host,
                copies.add_manifest,
                protected=self.protected,
                snapshot=manifest.id,
                line=line,
                draft=draft,
                is_last=is_last,
            )

    def read_manifest(self, host: str, snapshot: str) -> Manifest | None:
        def lines() -> Iterator[str]:
            offset = 0
            while line := self.hosts.call(
                host, copies.read_manifest, protected=self.protected, snapshot=snapshot, offset=offset
            ):
                offset += len(line)
                yield line

        return snapshot_store.from_lines(lines())

    def group_of(self, host: str) -> list[str]:
        return next((group for group in self.groups if host in group), [host])

    def add_to_group(self, host: str, writer: str) -> None:
        """`writer` is the host itself if it shares its folder with no other."""
        others = filter(None, ([member for member in group if member != host] for group in self.groups))
        groups = [[*group, host] if writer in group else group for group in others]
        self.groups = [*groups, [host]] if writer == host else groups

    def is_shared(self, host: str) -> bool:
        return self.is_on_remote_disk or len(self.group_of(host)) > 1

    @property
    def is_on_shared_storage(self) -> bool:
        return len(self.writers) == 1 and self.is_shared(self.writers[0])


class Ledger:
    """The snapshots that are kept, and where their files are. Several threads use it."""

    def __init__(
        self, holders: Holders, earlier: Sequence[Manifest], current: Manifest | None, safe: SafeSnapshot | None
    ) -> None:
        """`earlier` are the whole snapshots that the attempt found, the oldest first."""
        self._holders, self.lock = holders, threading.RLock()
        self._held: dict[str, set[str]] = {host: set() for host in [*holders.ranks, *holders.others]}
        # Whether the hosts may have copies that are no longer needed, or that must make room.
        self.must_tidy = True
        # The latest that have been on two hosts, the oldest first.
        self._kept: list[Manifest] = []
        for manifest in earlier:
            self._keep(manifest)
        self.current, self.safe = current, safe
        self.being_copied: Manifest | None = None
        # The hosts that have the current snapshot's manifest.
        self.told: Collection[str] = ()
        # By host: how many bytes of copies found no room there.
        self.wanted_room: dict[str, int] = {}
        # `save_bytes` is asked for every host, and goes through a snapshot's files only once.
        self._latest_saves: tuple[Manifest | None, dict[str, tuple[int, int]]] = (None, {})

    def count_holders(self, files: Iterable[SavedFile]) -> Counter[str]:
        """Maps the id of each of these files to the number of hosts that hold it."""
        return Counter(chain.from_iterable(self._held_of(files).values()))

    def by_holder(self, files: Sequence[SavedFile]) -> dict[str, list[SavedFile]]:
        """Lists each file under one host that holds it, if any does."""
        holder = {identity: host for host, ids in self._held_of(files).items() for identity in ids}
        grouped: dict[str, list[SavedFile]] = {}
        for file in (file for file in files if file.id in holder):
            grouped.setdefault(holder[file.id], []).append(file)
        return grouped

    def add_host(self, host: str) -> None:
        with self.lock:
            self._held = {host: set(), **self._held}

    def note_held(self, host: str, ids: Iterable[str]) -> None:
        with self.lock:
            self._held[host].update(ids)

    def note_dropped(self, host: str, ids: Iterable[str]) -> None:
        with self.lock:
            self._held[host].difference_update(ids)
            if self._kept and self.safe and self.safe.id == self._kept[-1].id and not self._copies_of(self._kept[-1]):
                self.safe = None

    def refresh(self, files: Sequence[SavedFile], hosts: Iterable[str]) -> None:
        """Asks these hosts which of the files they hold. One that does not answer is taken at its last word."""
        holders = self._holders
        answers = holders.hosts.each(hosts if files else (), lambda host: holders.select(host, copies.held, files))
        for host, ids in answers.values.items():
            self.note_held(host, ids)
        # Only now, or a file that has only moved would seem to be lost.
        for host, ids in answers.values.items():
            self.note_dropped(host, [file.id for file in files if file.id not in ids])

    def is_safe(self, manifest: Manifest) -> bool:
        return self._copies_of(manifest) >= (1 if self._holders.is_alone else 2)

    def check(self, manifest: Manifest) -> bool:
        """Notes it if the snapshot is now on enough hosts. Returns whether that is news."""
        with self.lock:
            if not self.is_safe(manifest) or (self._kept and manifest.order < self._kept[-1].order):
                return False
            is_new = not self._kept or self._kept[-1].saved != manifest.saved
            self._keep(manifest)
            if resuming.has_only_settings(manifest):
                self.safe = None
                return False
            if manifest.standing == "part":
                self.safe = None
            elif not self._holders.is_alone:
                hosts = sorted(host for host, ids in self._held_of(manifest.needed).items() if ids)
                self.safe = SafeSnapshot(manifest.id, manifest.saved, manifest.size, hosts, resuming.headline(manifest))
            return is_new

    def tiers(self) -> tuple[list[Manifest], list[list[str]]]:
        """Returns the snapshots to keep, and their files' ids from the most needed to the least."""
        with self.lock:
            newest = [manifest for manifest in (self.current, self.being_copied, *self._kept[-1:]) if manifest]
            first = {file.id for manifest in newest for file in manifest.needed}
            earlier = ((file, manifest.notes) for manifest in self._kept[:-1] for file in manifest.files)
            fallback = {file.id for file, notes in earlier if file.is_needed or file.name in notes}
            rest = {file.id for manifest in newest for file in manifest.files}
            for ids in self._held.values():
                ids &= first | fallback | rest
            return [*newest, *self._kept[:-1]], [list(first), list(fallback - first), list(rest - first - fallback)]

    def save_bytes(self, host: str) -> int:
        """Says how much the job writes to that host's disk for one save."""
        current, (measured, latest) = self.current, self._latest_saves
        if measured is not current:
            latest = _latest_save_by_writer(current.needed if current else [])
            self._latest_saves = (current, latest)
        saves = [latest[writer] for writer in self._holders.group_of(host) if writer in latest]
        newest = max((save for save, _ in saves), default=0)
        return sum(size for save, size in saves if save == newest)

    def _held_of(self, files: Iterable[SavedFile]) -> dict[str, set[str]]:
        """Maps each host to the ids of those of the files that it holds."""
        wanted = {file.id for file in files}
        with self.lock:
            return {host: ids & wanted for host, ids in self._held.items()}

    def _copies_of(self, manifest: Manifest) -> int:
        """Counts the hosts that have its rarest file. A link needs none, since the manifest has it."""
        files = [file for file in manifest.needed if not file.target]
        counts = self.count_holders(files)
        return min((counts[file.id] for file in files), default=2)

    def _keep(self, manifest: Manifest) -> None:
        # One that only adds small files to a save takes that save's place.
        earlier = [kept for kept in self._kept if kept.saved != manifest.saved]
        self.must_tidy |= all(kept is not manifest for kept in self._kept)
        self._kept = [*earlier, manifest][-KEPT_SNAPSHOTS:]


def _latest_save_by_writer(files: Iterable[SavedFile]) -> dict[str, tuple[int, int]]:
    """Maps each writer to the number of its latest save, and its bytes of that."""
    latest: dict[str, tuple[int, int]] = {}
    for file in files:
        save, size = latest.get(file.writer, (file.save, 0))
        if file.save >= save:
            latest[file.writer] = (file.save, file.size + (size if file.save == save else 0))
    return latest
