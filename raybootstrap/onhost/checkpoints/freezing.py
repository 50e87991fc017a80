"""A host's part in a commit: it keeps the job's files as they are, by a copy or a hard link."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from time import sleep
from typing import Any, Literal, Mapping

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.onhost.checkpoints import disk_room, intake, signs
from raybootstrap.onhost.checkpoints.copies import Rows, files_of, real_path
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store.shared_links import SharedLinks
from raybootstrap.onhost.store.snapshot_store import is_unchanged
from raybootstrap.onhost.system.files import list_dir
from raybootstrap.onhost.system.priority import give_way
from raybootstrap.onhost.transfer import trees
from raybootstrap.onhost.transfer.local_copy import copy_file

# `link` falls back to a copy. `share` is a link on shared storage, which is not read for a hash.
Method = Literal["copy", "link", "share", "share-or-copy", "leave"]
NOTE_BYTES, NOTE_TRIES, NOTE_RETRY_SECONDS = 1 << 20, 4, 0.01


@operation(ENDLESS_SECONDS, is_long=True)
def freeze(
    session: Session, *, protected: Protected, files: Mapping[Method, Rows], sources: dict[str, str], save_bytes: int
) -> dict[str, Any]:
    """Keeps this host's files as they are now, so that the job can't change them.

    Maps each file's id to its size, time and hash. A file that was left where it lies has no hash, and one that the
    job has changed or deleted meanwhile is left out.
    """
    give_way()
    folder, frozen = ProtectedFolder(session, protected), {}
    incoming, room = intake.fresh_folder(folder, f"{session.host} freezes"), disk_room.for_copies(folder, save_bytes)
    links = folder.store.shared_links
    for method, file in ((method, file) for method, rows in files.items() for file in files_of(rows)):
        source = real_path(folder, sources.get(file.id, file.name))
        try:
            is_a_note = file.role == "report" and file.size <= NOTE_BYTES
            freeze_one = _freeze_note if is_a_note else _freeze_file
            has_room = is_a_note or file.size <= room
            kept, is_copy = freeze_one(source, f"{incoming}/{file.id}", file, method, has_room, links)
        except (FileNotFoundError, NotADirectoryError):
            kept, is_copy = None, False
        room -= file.size * is_copy
        if kept:
            frozen[file.id] = (kept.size, kept.mtime_ns, kept.sha256)
        else:
            (incoming / file.id).unlink(missing_ok=True)
    intake.adopt(folder, incoming, list_dir(incoming))
    return frozen


def _freeze_note(
    source: str, target: str, file: SavedFile, method: Method, has_room: bool, links: SharedLinks
) -> tuple[SavedFile | None, bool]:
    """The job may write it at any moment, so this tries again if it has caught it between two versions."""
    for _ in range(NOTE_TRIES - 1):
        kept, is_copy = _freeze_file(source, target, file, method, has_room, links)
        if kept and kept.size and signs.is_whole(source) is not False and is_unchanged(source, kept):
            return kept, is_copy
        Path(target).unlink(missing_ok=True)
        sleep(NOTE_RETRY_SECONDS)
    return _freeze_file(source, target, file, method, has_room, links)


def _freeze_file(
    source: str, target: str, file: SavedFile, method: Method, has_room: bool, links: SharedLinks
) -> tuple[SavedFile | None, bool]:
    """Returns the file as it is kept, or None if it has changed, and whether that took room."""
    if file.has_its_own_pace:
        file = _as_it_is_now(source, file)
    elif not is_unchanged(source, file):
        return None, False
    sha256, is_copy = "", False
    is_linked = method in ("share", "share-or-copy") and (trees.link(source, target) or links.add(source, file.id))
    if method == "link" and trees.link(source, target):
        sha256 = trees.digest(target)
    elif method in ("copy", "link", "share-or-copy") and not is_linked:
        sha256, is_copy = _copy_if_it_fits(source, target, file) if has_room else ("", False)
        if not is_copy and file.role == "save":
            # On shared storage, this still keeps a file that the job deletes, or replaces by renaming another.
            links.add(source, file.id)
    # A log may have changed meanwhile. One that has no copy is of use only if it is written once, as a sample is.
    may_change = file.has_its_own_pace and (is_copy or not streams.item_of(file.name))
    is_kept = is_unchanged(target if may_change else source, file)
    return (file._replace(sha256=sha256) if is_kept else None), is_copy


def _as_it_is_now(source: str, file: SavedFile) -> SavedFile:
    """Leaves out the lines that a log has gained since the sample, which may name results that the snapshot lacks."""
    status = os.stat(source)
    if names.may_be_a_list(file.name) and 0 < file.size < status.st_size:
        with open(source, "rb") as opened:
            if os.pread(opened.fileno(), 1, file.size - 1) == b"\n":
                return file
    return file._replace(size=status.st_size, mtime_ns=status.st_mtime_ns)


def _copy_if_it_fits(source: str, target: str, file: SavedFile) -> tuple[str, bool]:
    try:
        sha256 = copy_file(source, target, file.size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A quota does not show in the free space. The file stays where it lies, and other hosts copy it from there.
        Path(target).unlink(missing_ok=True)
        return "", False
    os.utime(target, ns=(file.mtime_ns, file.mtime_ns))
    return sha256, True
