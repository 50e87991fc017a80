"""A file that is on its way. It gets its name only once it is whole."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
from typing import IO

from raybootstrap.core import debug
from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import Entry
from raybootstrap.onhost.transfer import room
from raybootstrap.onhost.transfer.trees import Beat, digest, hash_of
from raybootstrap.onhost.transfer.wire import Sent, Want

RESUMED_FROM_BYTES = room.RESUMED_FROM_BYTES
SYNC_BYTES = 1 << 28
# These would strike every file, and end the transfer.
FATAL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE)


class Draft:
    def __init__(self, entry: Entry, target: str, there: os.stat_result | None, sync: bool, beat: Beat) -> None:
        """`there` is the file that has the name now."""
        self.entry, self._target, self._sync = entry, target, sync
        self._mode, self._folder = (entry.mode or 0o600) & 0o777 | 0o400, os.path.dirname(target)
        self._path, self._hasher, self._is_kept = "", hashlib.sha256(), False
        self._file: IO[bytes] | None = None
        self.length = 0
        self.want = Want(entry.name)
        if entry.size >= RESUMED_FROM_BYTES:
            self._resume(beat)
        # A change of mode would show in its other links.
        is_candidate = there and there.st_size == entry.size and (there.st_nlink == 1 or self._has_mode(there))
        self._may_be_there = False
        if is_candidate and not self.want.length:
            with ignoring(PermissionError, because="it is then replaced"):
                self.want, self._may_be_there = Want(entry.name, entry.size, digest(target, beat)), True

    def start(self, offset: int) -> None:
        self.length = offset
        if not offset:
            self._hasher, self._may_be_there = hashlib.sha256(), False
            if self._file:
                self._file.seek(0)
                self._file.truncate()

    def write(self, data: bytes) -> None:
        if self._may_be_there:
            # It has grown since it was listed, and begins as the one here does.
            self._may_be_there, self.length = False, 0
            with open(self._target, "rb") as old:
                while block := old.read(1 << 20):
                    self.write(block)
        file = self._open()
        try:
            file.write(data)
            if self._sync and (self.length + len(data)) % SYNC_BYTES < len(data):
                os.fsync(file.fileno())
        except OSError:
            # Kept, it would hold a full disk or quota full.
            self.discard()
            raise
        self._hasher.update(data)
        self.length += len(data)

    def finish(self, sent: Sent) -> None:
        if sent.sha256 != (self.want.sha256 if self._may_be_there else self._hasher.hexdigest()):
            self.discard()
            raise OSError("it arrived damaged")
        if self._may_be_there:
            self.discard()
            if not self._has_mode(os.stat(self._target)):
                os.chmod(self._target, self._mode)
            return
        file = self._open()
        # From here on only the disk can fail, and then the draft must not stay on it.
        self.discard()
        file.flush()
        with ignoring(PermissionError, because="this file system has modes and times of its own"):
            # A draft that a kill leaves behind is opened again for writing.
            os.fchmod(file.fileno(), self._mode | 0o200)
            os.utime(file.fileno(), ns=(sent.mtime_ns, sent.mtime_ns))
        if self._sync:
            os.fsync(file.fileno())
        # A file server may report a full disk only now.
        os.close(os.dup(file.fileno()))
        os.replace(self._path, self._target)
        self._path = ""
        if not self._mode & 0o200:
            with ignoring(PermissionError, because="this file system has modes of its own"):
                os.fchmod(file.fileno(), self._mode)

    def discard(self) -> None:
        self._is_kept = False

    def close(self) -> None:
        if self._path and not (self._is_kept and self.length and self._rest_fits()):
            os.unlink(self._path)
        if self._file:
            with ignoring(OSError, because="a draft that could not be written has been reported"):
                self._file.close()
        self._path, self._file = "", None

    def _rest_fits(self) -> bool:
        free = room.free_bytes(self._folder)
        return free is None or free >= self.entry.size - self.length

    def _has_mode(self, status: os.stat_result) -> bool:
        return status.st_mode & 0o777 == self._mode

    def _resume(self, beat: Beat) -> None:
        path = room.resumable_draft(self._target)
        file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # Another transfer is writing it, so this one gets a draft of its own.
            file.close()
            return
        except OSError as error:
            debug.note(f"{path} can't be locked, and is used without: {error}")
        self._path, self._file, self._is_kept = path, file, True
        self.length = os.fstat(file.fileno()).st_size
        if self.length:
            self._hasher = hash_of(file, self.length, beat)
            self.want = Want(self.entry.name, self.length, self._hasher.hexdigest())

    def _open(self) -> IO[bytes]:
        if not self._file:
            path = os.path.join(self._folder, f".{os.urandom(8).hex()}.part")
            self._file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 1 << 13)  # noqa: SIM115
            self._path = path
        return self._file
