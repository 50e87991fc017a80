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
from raybootstrap.onhost.store.snapshot_store import is_unchanged
from raybootstrap.onhost.system.files import list_dir, sync_to_disk
from raybootstrap.onhost.system.priority import give_way
from raybootstrap.onhost.transfer import trees
from raybootstrap.onhost.transfer.local_copy import copy_file

# `link` falls back to a copy. `share` is a link on shared storage, which is not read for a hash.
Method = Literal["copy", "link", "share", "share-or-copy", "leave"]
NOTE_BYTES, NOTE_TRIES, NOTE_RETRY_SECONDS = 1 << 20, 4, 0.01


@operation(ENDLESS_SECONDS, is_long=True)
def freeze(
    session: Session,
    *,
    protected: Protected,
    files: Mapping[Method, Rows],
    sources: dict[str, str],
    save_bytes: int,
    is_over_quota: bool,
) -> dict[str, Any]:
    """Keeps this host's files as they are now, so that the job can't change them.

    Maps each file's id to its size, time and hash. A file that was left where it lies has no hash, and one that the
    job has changed or deleted meanwhile is left out.
    """
    give_way()
    folder, frozen = ProtectedFolder(session, protected), {}
    freezer = _Freezer(folder, intake.fresh_folder(folder, f"{session.host} freezes"), save_bytes, is_over_quota)
    for method, file in ((method, file) for method, rows in files.items() for file in files_of(rows)):
        if kept := freezer.freeze(real_path(folder, sources.get(file.id, file.name)), file, method):
            frozen[file.id] = (kept.size, kept.mtime_ns, kept.sha256)
    intake.adopt(folder, freezer.incoming, list_dir(freezer.incoming))
    return frozen


class _Freezer:
    def __init__(self, folder: ProtectedFolder, incoming: Path, save_bytes: int, is_over_quota: bool) -> None:
        self._folder, self.incoming, self._save_bytes = folder, incoming, save_bytes
        self._shared, self._room = folder.store.shared_copies, disk_room.for_copies(folder, save_bytes)
        # What is kept of the save before goes once this one is whole.
        self._reclaimable = sum(self._shared.own_bytes().values())
        self._may_link = bool(self._shared.folder) and self._leaves_room(0)
        # In a home on the same disk, a copy would take more of the quota than a link.
        self._prefers_the_home = is_over_quota and bool(self._shared.folder) and not disk_room.is_one_disk(folder)

    def freeze(self, source: str, file: SavedFile, method: Method) -> SavedFile | None:
        """Returns the file as it is kept, or None if it has changed."""
        try:
            kept = (self._freeze_note if _is_a_note(file) else self._freeze_file)(source, file, method)
        except (FileNotFoundError, NotADirectoryError):
            kept = None
        if not kept:
            (self.incoming / file.id).unlink(missing_ok=True)
        return kept

    def _freeze_note(self, source: str, file: SavedFile, method: Method) -> SavedFile | None:
        """The job may write it at any moment, so this tries again if it has caught it between two versions."""
        for _ in range(NOTE_TRIES - 1):
            kept = self._freeze_file(source, file, method)
            if kept and kept.size and signs.is_whole(source) is not False and is_unchanged(source, kept):
                return kept
            (self.incoming / file.id).unlink(missing_ok=True)
            sleep(NOTE_RETRY_SECONDS)
        return self._freeze_file(source, file, method)

    def _freeze_file(self, source: str, file: SavedFile, method: Method) -> SavedFile | None:
        if file.has_its_own_pace:
            file = _as_it_is_now(source, file)
        elif not is_unchanged(source, file):
            return None
        sha256, target = self._keep(source, file, method), f"{self.incoming}/{file.id}"
        # A log may have changed meanwhile. One that has no copy is of use only if it is written once, as a sample is.
        may_change = file.has_its_own_pace and (sha256 or not streams.item_of(file.name))
        return file._replace(sha256=sha256) if is_unchanged(target if may_change else source, file) else None

    def _keep(self, source: str, file: SavedFile, method: Method) -> str:
        """Returns the file's hash, or nothing if it was not read."""
        target = f"{self.incoming}/{file.id}"
        if method == "link" and trees.link(source, target):
            return trees.digest(target)
        may_share = method in ("share", "share-or-copy")
        if may_share and not self._prefers_the_home and self._link_on_shared_disk(source, file):
            return ""
        if method == "leave" or (method == "share" and not self._prefers_the_home):
            return ""
        if (_is_a_note(file) or file.size <= self._room) and (sha256 := _copy_if_it_fits(source, target, file)):
            self._room -= file.size
            if self._prefers_the_home:
                self._shared.remove(file.id)
            return sha256
        if file.role != "save" or not self._shared.folder:
            return ""
        sha256 = "" if may_share and self._prefers_the_home else self._copy_on_shared_disk(source, file)
        if not sha256:
            # This still keeps a file that the job deletes, or replaces by renaming another.
            self._link_on_shared_disk(source, file)
        return sha256

    def _leaves_room(self, size: int) -> bool:
        return disk_room.fits_beside_the_job(self._folder, size + self._save_bytes - self._reclaimable)

    def _link_on_shared_disk(self, source: str, file: SavedFile) -> bool:
        target = self._may_link and self._shared.free_path(source, file.id)
        return bool(target and trees.link(source, target))

    def _copy_on_shared_disk(self, source: str, file: SavedFile) -> str:
        fits = disk_room.fits_beside_the_job(self._folder, file.size) and self._leaves_room(file.size)
        if not (draft := fits and self._shared.free_path(source, f"{file.id}.draft")):
            return ""
        if sha256 := _copy_if_it_fits(source, draft, file):
            sync_to_disk(Path(draft))
            os.replace(draft, Path(draft).with_name(file.id))
        return sha256


def _is_a_note(file: SavedFile) -> bool:
    return file.role == "report" and file.size <= NOTE_BYTES


def _as_it_is_now(source: str, file: SavedFile) -> SavedFile:
    """Leaves out the lines that a log has gained since the sample, which may name results that the snapshot lacks."""
    status = os.stat(source)
    if names.may_be_a_list(file.name) and 0 < file.size < status.st_size:
        with open(source, "rb") as opened:
            if os.pread(opened.fileno(), 1, file.size - 1) == b"\n":
                return file
    return file._replace(size=status.st_size, mtime_ns=status.st_mtime_ns)


def _copy_if_it_fits(source: str, target: str, file: SavedFile) -> str:
    """Returns its hash, or nothing if it does not fit."""
    try:
        sha256 = copy_file(source, target, file.size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A quota does not show in the free space. The file stays where it lies, and other hosts copy it from there.
        Path(target).unlink(missing_ok=True)
        return ""
    os.utime(target, ns=(file.mtime_ns, file.mtime_ns))
    return sha256
