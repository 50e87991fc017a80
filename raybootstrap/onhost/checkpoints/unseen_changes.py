"""Tells a user's changes from the job's own in a folder where no host could record what the job had left.

That is so on a host that was lost, and in a folder that such a host shares. Only the files' times can decide.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.ownership import Ownership
from raybootstrap.core.checkpoints.samples import Listing, Stamp, listing_of
from raybootstrap.core.checkpoints.save_names import with_parents
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.onhost.checkpoints.folder import ProtectedFolder
from raybootstrap.onhost.checkpoints.scanning import written_since
from raybootstrap.onhost.store.snapshot_store import SECOND_NS

# A job that was last seen on a host may have written there for so much longer.
UNSEEN_SECONDS = 150


def last_seen(folder: ProtectedFolder) -> float:
    return max(path.stat().st_mtime for path in folder.record_path.parent.glob("*.json"))


class UnseenChanges:
    def __init__(self, folder: ProtectedFolder, ownership: Ownership, now: Listing, is_restart: bool) -> None:
        self._folder, self._ownership, self._is_restart = folder, ownership, is_restart
        self._too_late = last_seen(folder) + UNSEEN_SECONDS
        self._changed = written_since(listing_of(ownership["before"]), now)
        self.written = {name: one for name, one in self._changed.items() if self._is_the_users(name, one)}

    @functools.cached_property
    def _newest(self) -> Manifest | None:
        return next(self._folder.store.manifests(), None)

    @functools.cached_property
    def _times(self) -> dict[str, int]:
        return {file.name: file.mtime_ns for file in (self._newest.files if self._newest else ())}

    @functools.cached_property
    def _stamps(self) -> set[tuple[int, int]]:
        return {(file.size, file.mtime_ns) for file in (self._newest.files if self._newest else ())}

    @functools.cached_property
    def _paths(self) -> set[str]:
        return {path for name in self._times for path in with_parents(name)}

    def written_at(self) -> dict[str, int]:
        """Guesses when the job wrote the files that the user has changed: with any newer weights beside them."""
        newer = {names.folder_name(name): time for name, time in self._unproven.items()} if self.written else {}
        folders = ((name, names.folder_name(name)) for name in self.written)
        return {name: newer[folder] for name, folder in folders if folder in newer}

    def deleted(self, host: str) -> list[str]:
        """Lists what is missing of the newest snapshot, unless the job may have deleted it."""
        folder, ownership, newest = self._folder, self._ownership, self._newest
        mark = folder.deletion_mark(ownership)
        if (
            self._is_restart
            or not newest
            or not mark.exists()
            or mark.stat().st_mtime >= folder.store.stored_at(newest.id)
        ):
            return []
        if self._may_have_made_way(newest):
            return []
        # A snapshot that the attempt resumed from may name other writers, whose files this host was given.
        has_all = ownership["is_shared"] or newest.order <= (*ownership["order"], 0)
        own = (file.name for file in newest.files if not file.has_its_own_pace and (has_all or file.writer == host))
        files = [name for name in own if not folder.stamp(name) and self._was_deleted_later(name)]
        parents = {str(parent) for name in files for parent in Path(name).parents}
        return [*files, *(parent for parent in sorted(parents) if not folder.stamp(parent))]

    def _may_have_made_way(self, newest: Manifest) -> bool:
        """A script may delete its only save as it begins the next, and be cut off before a host has seen that."""
        saved_at = max(self._times.values(), default=0)
        if not any(name not in self._times and time > saved_at for name, time in self._unproven.items()):
            return False
        older = (file.name for file in newest.files if file.role == "older")
        return newest.hazards.deletes_early or not any(map(self._folder.stamp, older))

    @functools.cached_property
    def _unproven(self) -> dict[str, int]:
        """Maps the weights that the job has written since its newest snapshot to their times."""
        own = ((name, stamp.mtime_ns) for name, stamp in self._changed.items() if name not in self.written)
        return {name: time for name, time in own if names.is_checkpoint(name) and time > self._times.get(name, 0)}

    def _is_the_users(self, name: str, stamp: Stamp) -> bool:
        mtime_ns = stamp.mtime_ns
        if mtime_ns > self._too_late * 1e9 or self._was_renamed_later(name, stamp):
            return True
        # `mv` and `cp -p` keep a time. On a local disk, though, a power cut may bring an older version back.
        if not self._ownership["is_shared"] or not names.is_checkpoint(name):
            return False
        is_as_given = list(self._ownership["given"].get(name, ()))[1:2] == [mtime_ns]
        return not is_as_given and 0 < mtime_ns < self._times.get(name, 0) - SECOND_NS

    def _was_renamed_later(self, name: str, stamp: Stamp) -> bool:
        """A rename keeps a file's time. It changes the ctime of what was renamed, which may be a folder above it."""
        if self._is_restart or name in self._times or (stamp.size, stamp.mtime_ns) not in self._stamps:
            return False
        renamed = next(path for path in with_parents(name) if path not in self._paths)
        return os.lstat(self._folder.path(renamed)).st_ctime > self._too_late

    def _was_deleted_later(self, name: str) -> bool:
        """Whether its folder has changed since even a host that was cut off could have deleted it."""
        parent = next(path for path in Path(self._folder.path(name)).parents if path.is_dir())
        return parent.stat().st_mtime > self._too_late
