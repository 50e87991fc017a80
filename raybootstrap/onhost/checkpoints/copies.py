"""A host's store of manifests and copies: what it holds, and what it drops."""

from __future__ import annotations

import functools
import os
from typing import Any, Collection, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, order_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import disk_room
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store.snapshot_store import LEFT_BEHIND, is_unchanged
from raybootstrap.onhost.system.files import list_dir, make_private_dir, unshared_bytes
from raybootstrap.onhost.transfer import trees

Rows = Sequence[Sequence[Any]]


def files_of(rows: Rows) -> list[SavedFile]:
    return [SavedFile(*row) for row in rows]


@operation(300, is_long=True)
def held(session: Session, *, protected: Protected, files: Rows) -> list[str]:
    """Lists the ids of the files of which this host has a copy, or the original of one that was left where it lay."""
    folder = ProtectedFolder(session, protected)
    return [file.id for file in files_of(files) if path_of(folder, file, originals=False)]


@operation(300, is_long=True)
def can_supply(session: Session, *, protected: Protected, files: Rows, has_rebooted: bool) -> dict[str, list[str]]:
    """Lists the ids of the files that this host has as `copies`, and of the others that it has as `originals`."""
    folder = ProtectedFolder(session, protected)
    found: dict[str, list[str]] = {"copies": [], "originals": []}
    # Most hosts have none of a snapshot's files, which is quicker to see for a whole folder.
    has_copies, has_folder = folder.store.may_have_copies, functools.lru_cache(None)(folder.has_folder)
    for file in files_of(files):
        if has_copies and folder.store.copy_of(file):
            found["copies"].append(file.id)
        # Without a hash, nothing shows whether an original has outlasted a power cut.
        elif (file.sha256 or not has_rebooted) and has_folder(names.folder_name(file.name)):
            found["originals"] += [file.id] * is_unchanged(real_path(folder, file.name), file)
    return found


@operation(ENDLESS_SECONDS, is_long=True)
def verify(session: Session, *, protected: Protected, files: Rows) -> list[str]:
    """Reads this host's copies of these files, and lists those that are as they were saved."""
    store = ProtectedFolder(session, protected).store
    return [file.id for file in files_of(files) if (copy := store.copy_of(file)) and trees.digest(copy) == file.sha256]


@operation(300, is_long=True)
def add_manifest(
    session: Session, *, protected: Protected, snapshot: str, line: str, draft: str, is_last: bool
) -> None:
    ProtectedFolder(session, protected).store.add_manifest_line(snapshot, line, draft, is_last)


@operation(300, is_long=True)
def read_manifest(session: Session, *, protected: Protected, snapshot: str, offset: int) -> str:
    return ProtectedFolder(session, protected).store.manifest_line(snapshot, offset)


@operation(300, is_long=True)
def add_left_behind(session: Session, *, protected: Protected, manifest: dict[str, Any]) -> None:
    ProtectedFolder(session, protected).store.add_left_behind(Manifest.from_json(manifest))


@operation(ENDLESS_SECONDS, is_long=True)
def tidy(
    session: Session,
    *,
    protected: Protected,
    snapshots: list[str],
    up_to: list[int],
    tiers: list[list[str]],
    save_bytes: int,
    wanted: int,
) -> list[str]:
    """Deletes all but these snapshots and copies, and returns which of the copies had to go for room.

    The last tier goes first, to make room for `wanted` more bytes. The first goes only if the job's next save would
    not fit. A snapshot whose order is beyond `up_to` was made since the caller decided, and stays.
    """
    folder = ProtectedFolder(session, protected)
    store, dropped = folder.store, _tidy_shared_copies(folder, tiers[0], save_bytes)
    for snapshot in set(store.manifest_ids()).difference(snapshots):
        if order_of(snapshot) <= tuple(up_to):
            store.remove_manifest(snapshot)
    present = set(list_dir(store.copies))
    for identity in present.difference(*tiers):
        store.remove_copy(identity)
    for place, tier in reversed(list(enumerate(tiers)) if present else []):
        if place:
            is_short = disk_room.for_copies(folder, save_bytes) < wanted
        else:
            is_short = not disk_room.next_save_fits(folder, save_bytes)
        expendable = present.intersection(tier).difference(*tiers[:place]) if is_short else set()
        for identity in unshared_bytes(store.copies, expendable):
            store.remove_copy(identity)
            dropped.append(identity)
    return dropped


def _tidy_shared_copies(folder: ProtectedFolder, needed: Collection[str], save_bytes: int) -> list[str]:
    """Keeps only the newest save, since a script may delete the others to stay within a quota.

    If the next save would not fit, that goes too, unless the job's folder has lost it. Returns the ids of those files.
    """
    shared = folder.store.shared_copies
    if not shared.folder:
        return []
    shared.keep_only(set(needed))
    if not shared.ids() or disk_room.fits_beside_the_job(folder, save_bytes):
        return []
    files = (file for manifest in folder.store.manifests() for file in manifest.needed)
    doubled = {file.id for file in files if is_unchanged(real_path(folder, file.name), file)}
    # What only we still have goes when the next save is whole.
    only_ours = {identity: size for identity, size in shared.own_bytes().items() if size and identity not in doubled}
    if disk_room.fits_beside_the_job(folder, save_bytes - sum(only_ours.values())):
        return []
    dropped = [identity for identity in shared.ids() if identity not in only_ours]
    shared.keep_only(only_ours)
    return dropped


@operation(300, is_long=True)
def kept(session: Session, *, protected: Protected, files: Rows) -> list[str]:
    """Lists the ids of the files of which this host has a copy or a link, whether or not the original is there."""
    store = ProtectedFolder(session, protected).store
    return [file.id for file in files_of(files) if store.copy_of(file)]


@operation(300, is_long=True)
def release_shared_copies(session: Session, *, protected: Protected) -> None:
    """Once an attempt has ended: keeps only what the newest whole save lacks in the job's own folder."""
    folder = ProtectedFolder(session, protected)
    store = folder.store
    lacking: set[str] = set()
    for manifest in store.manifests() if store.shared_copies.ids() else ():
        changed = [file for file in manifest.needed if not is_unchanged(real_path(folder, file.name), file)]
        lacking.update(file.id for file in changed)
        if all(file.target or store.copy_of(file) for file in changed):
            break
    store.shared_copies.keep_only(lacking)


@operation(ENDLESS_SECONDS, is_long=True)
def discard(session: Session, *, protected: Protected, ids: list[str]) -> None:
    store = ProtectedFolder(session, protected).store
    for identity in ids:
        store.remove_copy(identity)
        store.shared_copies.remove(identity)


@operation(ENDLESS_SECONDS, is_long=True)
def delete_all(session: Session, *, protected: Protected) -> None:
    folder = ProtectedFolder(session, protected)
    store = folder.store
    folder.claims.delete_journals()
    store.shared_copies.keep_only(())
    with ignoring(FileNotFoundError, because="a host that shares the home is deleting them too"):
        trees.remove(store.folder / "manifests")
        for name in set(list_dir(store.folder)) - {LEFT_BEHIND}:
            trees.remove(store.folder / name)


@operation(600, is_long=True)
def delete_snapshots(session: Session, *, protected: Protected, last: dict[str, Any] | None) -> None:
    """Keeps the records of whose the files are. `last` is a manifest with no files, to stay in place of all others."""
    store = ProtectedFolder(session, protected).store
    # A job that goes on in this one's place may soon make copies of its own.
    doomed = make_private_dir(store.folder / "deleted" / os.urandom(8).hex())
    for name in ("manifests", store.copies.name, "incoming"):
        with ignoring(FileNotFoundError, because="there are none, or a host that shares the home is deleting them"):
            (store.folder / name).rename(doomed / name)
    store.shared_copies.keep_only(())
    with ignoring(OSError, because="a later job then learns anew what a save is like"):
        if last:
            store.add_manifest(Manifest.from_json(last))
    trees.remove(doomed)


def path_of(folder: ProtectedFolder, file: SavedFile, originals: bool) -> str | None:
    """Finds this host's copy of a file, or else the unchanged original, if `originals` or it has no hash."""
    copy = folder.store.copy_of(file)
    if copy or not (originals or not file.sha256):
        return copy
    original = real_path(folder, file.name)
    return original if is_unchanged(original, file) else None


def real_path(folder: ProtectedFolder, name: str) -> str:
    """Returns a path whose last part is no link. Resolving every part would cost more than copying a small file."""
    path = folder.path(name)
    return os.path.realpath(path) if os.path.islink(path) else path
