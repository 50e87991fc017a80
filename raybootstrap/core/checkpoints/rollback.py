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


def without(manifest: Manifest, writer: str, deleted: Collection[str], order: tuple[int, ...]) -> Manifest | None:
    """Returns a snapshot of what is left, or None if only a part of that writer's share of a save was deleted.

    Other hosts' files go with their save, or with their folder.
    """
    kind_of = Kinds(len(manifest.hosts), manifest.habits).of

    def is_deleted(name: str) -> bool:
        return bool(name.strip("/")) and (name in deleted or is_deleted(names.folder_name(name)))

    def save_of(file: SavedFile) -> tuple[int, bool] | None:
        """A file like `last.ckpt` is a save by itself, beside the numbered one."""
        is_weights = names.is_state(file.name, file.size) and not names.is_best(file.name)
        return (file.save, bool(kind_of(file.name).steps)) if is_weights and not file.has_its_own_pace else None

    own = [file for file in manifest.files if file.writer == writer]
    gone = {save_of(file) for file in own if is_deleted(file.name)} - {None}
    if any(save_of(file) in gone and not is_deleted(file.name) for file in own):
        return None
    left = [file for file in manifest.files if not is_deleted(file.name) and save_of(file) not in gone]
    saved = with_roles([file for file in left if not file.has_its_own_pace], kind_of)
    weights = [file for file in saved if save_of(file)] or saved
    latest = max((file.mtime_ns / 1e9 for file in weights), default=manifest.saved)
    files = [*saved, *(file for file in left if file.has_its_own_pace)]
    return replace(manifest, order=order, saved=min(latest, manifest.saved), files=files, standing="whole")
