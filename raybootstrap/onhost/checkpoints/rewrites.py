"""Notes which files are written on this host, and how often weights are, as two saves may fall between two samples."""

from __future__ import annotations

import ctypes
import os
import select
import struct
import threading
from collections import Counter
from typing import Callable, Iterable, Iterator, NamedTuple

from raybootstrap.core.checkpoints import names
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import signs

IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE = 0x8, 0x40, 0x80, 0x100
IN_IGNORED, IN_ISDIR = 0x8000, 0x40000000
EVENT = struct.Struct("iIII")
# A user's programs share a limited number of watches, which is 8,192 on older kernels.
MOST_FOLDERS = 2000
LIBC = ctypes.CDLL(None, use_errno=True)


class Events(NamedTuple):
    # By path: how often weights were written to their end, and all files that were.
    counts: Counter[str]
    written: set[str]
    # Each file's or folder's old path and new.
    renames: list[tuple[str, str]]


class Rewrites:
    """Uses inotify, which sees only this host's writes. A folder that it can't watch is only sampled."""

    def __init__(self, is_left_out: Callable[[str], bool]) -> None:
        self._is_left_out, self._lock = is_left_out, threading.Lock()
        self._folders: dict[int, str] = {}
        self._seen = Events(Counter(), set(), [])
        # The first half of a rename: its number, and the old path.
        self._moved = (0, "")
        # Files that were whole before their folder was watched, with their times. An event may yet come for that write.
        self._found: dict[str, int] = {}
        self._events = None
        with ignoring(OSError, because="the files are still sampled"):
            self._events = open(_checked(LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)), "rb", 0)  # noqa: SIM115
            self._start(self._events.fileno())

    def watch(self, folders: Iterable[str]) -> None:
        with self._lock:
            for folder in folders:
                self._watch(folder)

    def take(self) -> Events:
        """Returns what has happened since the last call."""
        self.read()
        with self._lock:
            seen, self._seen, self._found = self._seen, Events(Counter(), set(), []), {}
        return seen

    def read(self) -> None:
        with self._lock:
            while self._events and (data := self._events.read(1 << 16)):
                for watch, mask, cookie, name in _unpack(data):
                    if mask & IN_IGNORED:
                        self._folders.pop(watch, None)
                    elif watch in self._folders:
                        with ignoring(OSError, because="it has been deleted"):
                            self._note(mask, cookie, os.path.join(self._folders[watch], name))

    def _start(self, descriptor: int) -> None:
        """Reads events on a thread: a new folder must be watched at once, and the kernel merges unread events."""
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)

        def follow() -> None:
            while True:
                poller.poll()
                self.read()

        threading.Thread(target=follow, name="rewrites", daemon=True).start()

    def _note(self, mask: int, cookie: int, path: str) -> None:
        if mask & IN_MOVED_FROM:
            self._moved = (cookie, path)
            return
        if mask & IN_MOVED_TO and cookie == self._moved[0]:
            self._seen.renames.append((self._moved[1], path))
        if mask & IN_ISDIR:
            self._add_new_folder(path)
            return
        if not mask & IN_CREATE or os.path.islink(path):
            self._seen.written.add(path)
        if not mask & IN_CREATE and names.is_state(path):
            is_counted = path in self._found and self._found.pop(path) == os.stat(path).st_mtime_ns
            self._seen.counts[path] += not is_counted

    def _add_new_folder(self, folder: str) -> None:
        if self._is_left_out(folder) or not self._watch(folder):
            return
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                self._add_new_folder(entry.path)
                continue
            self._seen.written.add(entry.path)
            if names.is_state(entry.path) and entry.is_file(follow_symlinks=False) and signs.is_whole(entry.path):
                self._seen.counts[entry.path], self._found[entry.path] = 1, os.stat(entry.path).st_mtime_ns

    def _watch(self, folder: str) -> bool:
        """Returns whether the folder was not watched before, under any name, and is now."""
        if not self._events or len(self._folders) >= MOST_FOLDERS:
            return False
        with ignoring(OSError, because="its files are still sampled"):
            mask = IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE
            watch = _checked(LIBC.inotify_add_watch(self._events.fileno(), os.fsencode(folder), mask))
            is_new, self._folders[watch] = watch not in self._folders, folder
            return is_new
        return False


def _unpack(data: bytes) -> Iterator[tuple[int, int, int, str]]:
    start = 0
    while start < len(data):
        watch, mask, cookie, length = EVENT.unpack_from(data, start)
        start += EVENT.size + length
        yield watch, mask, cookie, os.fsdecode(data[start - length : start].rstrip(b"\0"))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
