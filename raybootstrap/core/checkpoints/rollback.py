"""A user goes back to an earlier save by deleting the newest on the host that wrote it. The other hosts follow."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.kinds import Kinds
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


def main_file(manifest: Manifest) -> SavedFile | None:
    """Returns the largest weights of its latest save."""
    weights = (file for file in manifest.saved_files if names.is_state(file.name, file.size))
    return max(weights, key=lambda file: (file.save, file.size), default=None)


def without(manifest: Manifest, deleted: Collection[str], order: tuple[int, ...]) -> Manifest:
    """Returns a snapshot of what is left. Other hosts' files go with a folder that was deleted."""

    def is_deleted(name: str) -> bool:
        return bool(name.strip("/")) and (name in deleted or is_deleted(names.folder_name(name)))

    left = [file for file in manifest.files if not is_deleted(file.name)]
    saved = with_roles(
        [file for file in left if not file.has_its_own_pace], Kinds(len(manifest.hosts), manifest.habits).of
    )
    latest = max((file.mtime_ns / 1e9 for file in saved), default=manifest.saved)
    files = [*saved, *(file for file in left if file.has_its_own_pace)]
    return replace(manifest, order=order, saved=min(latest, manifest.saved), files=files, standing="whole")
