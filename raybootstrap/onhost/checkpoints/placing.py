"""A host's part in a restore: it gathers a snapshot's files, and makes the job's folder equal to it."""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path
from typing import Any, TypedDict

from raybootstrap.core.checkpoints import ahead, names
from raybootstrap.core.checkpoints.ownership import Ownership
from raybootstrap.core.checkpoints.samples import Stamp, listing_of
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import intake, sending
from raybootstrap.onhost.checkpoints.clearing import Clearing
from raybootstrap.onhost.checkpoints.copies import Rows, files_of, real_path
from raybootstrap.onhost.checkpoints.disk_room import NO_ROOM
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.scanning import OURS
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store.snapshot_store import is_unchanged
from raybootstrap.onhost.system.files import make_private_dir
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import peers, room, trees
from raybootstrap.onhost.transfer.local_copy import copy_file


class Placed(TypedDict):
    set_aside: list[str]
    set_aside_in: str
    # Files from before the job that a cut save has overwritten.
    ruined: list[str]
    given: dict[str, Any]


@operation(ENDLESS_SECONDS, is_long=True)
def in_place(session: Session, *, protected: Protected, files: Rows) -> list[str]:
    folder = ProtectedFolder(session, protected)
    return [file.id for file in files_of(files) if _is_in_place(folder, file, False)]


@operation(ENDLESS_SECONDS, is_long=True)
def lacking(session: Session, *, protected: Protected, files: Rows, has_rebooted: bool) -> list[str]:
    """Returns the ids of those that are neither in place nor gathered. A link needs no gathering."""
    folder = ProtectedFolder(session, protected)
    draft, has_folder = _draft(folder), functools.lru_cache(None)(folder.has_folder)

    def is_here(file: SavedFile) -> bool:
        return has_folder(names.folder_name(file.name)) and _is_in_place(folder, file, has_rebooted)

    due, has_draft = (file for file in files_of(files) if not file.target and not is_here(file)), draft.is_dir()
    return [file.id for file in due if not (has_draft and _has_arrived(f"{draft}/{file.id}", file))]


@operation(ENDLESS_SECONDS, is_long=True)
def make_draft(session: Session, *, protected: Protected, size: int) -> None:
    """Makes the folder in which files are gathered. Refuses if it has no room for so many bytes."""
    folder = ProtectedFolder(session, protected)
    intake.remove_leftovers(folder)
    free = room.free_bytes(folder.nearest_folder)
    if free is not None and size > free:
        message = f"{folder.nearest_folder} has {free:,} bytes free, and the job's snapshot needs {size:,}"
        raise Refusal(message, "Free some space there.", NO_ROOM)
    make_private_dir(_draft(folder))


@operation(ENDLESS_SECONDS, is_long=True)
def gather_own(session: Session, *, protected: Protected, files: Rows) -> list[str]:
    """Gathers files from this host's own copies. Returns the ids of those that it had whole."""
    folder = ProtectedFolder(session, protected)
    draft = _draft(folder)
    return [file.id for file in files_of(files) if _copy_from_store(folder, file, f"{draft}/{file.id}")]


@operation(ENDLESS_SECONDS, is_long=True)
def gather_from(session: Session, *, protected: Protected, files: Rows, source: peers.Offer) -> list[str]:
    """Returns the ids of those that the sender lacks. A file that was cut off goes on where it ended."""
    return sorted(sending.pull(session, source, files_of(files), _draft(ProtectedFolder(session, protected))))


@operation(ENDLESS_SECONDS, is_long=True)
def notes_and_work(session: Session, *, protected: Protected, before: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Lists what the job has written of either."""
    folder, earlier = ProtectedFolder(session, protected), listing_of(before)
    written = folder.authors().without_others(folder.written(earlier, folder.scan(earlier)))
    return {
        "notes": {name: stamp for name, stamp in written.items() if ahead.is_note(name, stamp)},
        "work": {name: stamp for name, stamp in written.items() if ahead.is_work(name, stamp, folder.is_shared_cwd)},
    }


@operation(ENDLESS_SECONDS, is_long=True)
def clear(
    session: Session,
    *,
    protected: Protected,
    staying: list[str],
    ownership: Ownership,
    notes_ahead: dict[str, int],
    read: list[str],
) -> Placed:
    """Takes the job's files out of the folder, but for those of these names. Nothing is given yet."""
    folder, before = ProtectedFolder(session, protected), listing_of(ownership["before"])
    clearing = Clearing(session, protected, folder, before, listing_of(ownership["given"]))
    clearing.clear(folder.written(before, folder.scan(before)), set(staying), notes_ahead, read)
    return Placed(set_aside=clearing.set_aside, set_aside_in=str(clearing.aside), ruined=clearing.ruined, given={})


@operation(ENDLESS_SECONDS, is_long=True)
def put_in_place(
    session: Session,
    *,
    protected: Protected,
    files: Rows,
    before: dict[str, Any],
    given: dict[str, Any],
    set_aside_in: str,
    is_last: bool,
) -> Placed:
    """Puts some of this host's share of the snapshot in the cleared folder. The listings need only have their names."""
    folder = ProtectedFolder(session, protected)
    draft, placed = _draft(folder), {}
    clearing = Clearing(session, protected, folder, listing_of(before), listing_of(given), set_aside_in)
    for file in files_of(files):
        gathered, stamp = f"{draft}/{file.id}", folder.stamp(file.name)
        if clearing.authors.must_stay(file.name, stamp):
            continue
        status = None if file.target else _status_if_whole(gathered, file.size)
        if status or (file.target and not _is_in_place(folder, file, False)):
            if stamp:
                clearing.make_way(file.name)
            _place(gathered, status, file, folder.path(file.name))
            placed[file.name] = folder.stamp(file.name) or Stamp(0)
    if is_last:
        trees.remove(draft)
    return Placed(set_aside=clearing.set_aside, set_aside_in=set_aside_in, ruined=[], given=placed)


def _draft(folder: ProtectedFolder) -> Path:
    """Returns the job's folder for gathered files. It is on the protected disk, so a rename puts each in place."""
    return folder.nearest_folder / f"{OURS}-incoming-{folder.store.folder.parent.name}"


def _is_in_place(folder: ProtectedFolder, file: SavedFile, has_rebooted: bool) -> bool:
    stamp = folder.stamp(file.name)
    if file.target or (stamp and file.role == "log"):
        return bool(stamp and stamp.target == file.target and not _is_a_broken_list(folder, file, stamp))
    if not stamp or stamp.target or stamp.is_folder:
        return False
    path = real_path(folder, file.name)
    if not is_unchanged(path, file):
        may_be_a_log = file.role != "report" and not names.is_state(file.name, stamp.size)
        return may_be_a_log and stamp.size > file.size and _has_more_lines(path, file)
    # After a power cut a file may have its size and time, and not its content.
    return not has_rebooted or trees.digest(path) == file.sha256


def _is_a_broken_list(folder: ProtectedFolder, file: SavedFile, stamp: Stamp) -> bool:
    """Whether it is from an earlier attempt, was being written anew, or has lost its end in a power cut."""
    if file.target or stamp.is_folder or folder.is_shared_cwd:
        return False
    if not names.may_be_a_list(file.name):
        # `train.csv` may be a table of metrics, or data that an earlier attempt has left half written.
        return file.name.endswith(names.LIST_SUFFIXES) and stamp.size < file.size and stamp.mtime_ns < file.mtime_ns
    if stamp.size < file.size:
        return True
    with open(real_path(folder, file.name), "rb") as opened:
        return os.pread(opened.fileno(), 2, max(0, stamp.size - 2)) == b"\0\0"


def _has_more_lines(path: str, file: SavedFile) -> bool:
    """Whether the job has only added lines to it, which makes it a log."""
    with open(path, "rb") as opened:
        ends_a_line = bool(file.size) and os.pread(opened.fileno(), 1, file.size - 1) == b"\n"
        return ends_a_line and trees.hash_of(opened, file.size).hexdigest() == file.sha256


def _has_arrived(path: str, file: SavedFile) -> bool:
    """Whether an earlier try has brought it. A power cut may have come since."""
    if not os.path.exists(path):
        return False
    is_whole = is_unchanged(path, file) and trees.digest(path) == file.sha256
    if not is_whole:
        os.unlink(path)
    return is_whole


def _copy_from_store(folder: ProtectedFolder, file: SavedFile, target: str) -> bool:
    if not (copy := folder.store.copy_of(file)):
        return False
    if not file.sha256 and trees.link(copy, target):
        return True
    if file.sha256 not in ("", copy_file(copy, target, file.size)):
        os.unlink(target)
        os.unlink(copy)
        return False
    os.utime(target, ns=(file.mtime_ns, file.mtime_ns))
    return True


def _status_if_whole(path: str, size: int) -> os.stat_result | None:
    """Returns None unless the file is there at this size. A helper that was killed may have left a part of it."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status if status.st_size == size else None


def _place(gathered: str, status: os.stat_result | None, file: SavedFile, path: str) -> None:
    """A link has nothing gathered, and so no status."""
    if not status:
        make_private_dir(Path(path).parent)
        os.symlink(file.target, path)
        return
    if status.st_mode & 0o777 != file.mode:
        with ignoring(PermissionError, because="this file system has modes of its own"):
            os.chmod(gathered, file.mode)
    try:
        os.rename(gathered, path)
    except OSError:
        # It is the first in its folder, or that folder is on another disk.
        make_private_dir(Path(path).parent)
        shutil.move(gathered, path)
