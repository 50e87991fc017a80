"""Asks a sender for files, and puts them into one folder. No name that it is given leads outside."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import Entry, mark_of, stays_inside, tree_digest
from raybootstrap.onhost.transfer import trees
from raybootstrap.onhost.transfer.draft import FATAL, RESUMED_FROM_BYTES, Draft
from raybootstrap.onhost.transfer.wire import Broken, Kind, Report, Sent, Wire

# Files are asked for in batches, so that a far host costs few round trips. A large file is open until it has come.
FILES_A_BATCH, LARGE_FILES_A_BATCH = 2000, 16


class Receiver:
    def __init__(
        self,
        wire: Wire,
        folder: str | Path,
        *,
        is_mirror: bool = False,
        sync: bool = False,
        follows: str = "",
        advance: Callable[[int], object] = lambda count: None,
        is_expected: Callable[[Entry, Sent], bool] = lambda entry, sent: True,
        on_settled: Callable[[Entry, Sent | None], object] = lambda entry, sent: None,
    ) -> None:
        """A mirror loses what is in the way, and what is not listed. `follows` is the one link to write through."""
        self._is_expected, self._on_settled = is_expected, on_settled
        self._wire, self._folder, self._is_mirror, self._sync = wire, str(folder), is_mirror, sync
        self._follows, self._advance = follows, advance
        self._real_folders = {""}
        self._marks: list[bytes] = []
        self._report = Report(files=0, bytes=0, moved=0, failed=[], digest="")

    def listing(self) -> list[Entry]:
        self._wire.send(Kind.LIST)
        entries: list[Entry] = []
        while batch := self._wire.receive()[1]:
            entries += (Entry(*row) for row in batch)
        return entries

    def take(self, entries: list[Entry], renamed: Mapping[str, str] = {}) -> Report:
        os.makedirs(self._folder, exist_ok=True)
        for batch in _batches(entries):
            with contextlib.ExitStack() as drafts:
                self._take_batch([(entry, renamed.get(entry.name, entry.name)) for entry in batch], drafts)
        if self._is_mirror:
            listed = {entry.name for entry in entries}
            there = trees.scan(self._folder, beat=self._wire.beat).entries
            for extra in (entry for entry in reversed(there) if entry.name not in listed):
                self._wire.beat()
                trees.remove(os.path.join(self._folder, extra.name))
        self._report["digest"] = tree_digest(self._marks)
        return self._report

    def finish(self) -> None:
        self._wire.send(Kind.DONE, self._report)
        self._wire.flush()

    def _take_batch(self, batch: list[tuple[Entry, str]], stack: contextlib.ExitStack) -> None:
        drafts = []
        for entry, name in batch:
            self._wire.beat()
            try:
                if draft := self._prepare(entry, name):
                    drafts.append(stack.enter_context(contextlib.closing(draft)))
            except OSError as error:
                self._fail(entry, error)
        if drafts:
            self._wire.send(Kind.WANTS, [draft.want for draft in drafts])
        for draft in drafts:
            self._receive(draft)
            draft.close()

    def _prepare(self, entry: Entry, name: str) -> Draft | None:
        if not stays_inside(name):
            raise OSError("its name leads outside the folder")
        if entry.kind == "folder":
            self._make_folder(name, entry.mode)
            self._marks.append(mark_of(entry))
            return None
        self._make_folder(name.rpartition("/")[0])
        path = os.path.join(self._folder, name)
        there = _status(path)
        if there and stat.S_ISDIR(there.st_mode):
            if not self._is_mirror or name in self._real_folders:
                raise OSError("a folder has its name")
            trees.remove(path)
        if entry.kind == "link":
            if name in self._real_folders:
                raise OSError("a folder has its name")
            draft = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.part")
            os.symlink(entry.target, draft)
            os.replace(draft, path)
            self._marks.append(mark_of(entry))
            return None
        return Draft(entry, path, there if there and stat.S_ISREG(there.st_mode) else None, self._sync, self._wire.beat)

    def _make_folder(self, name: str, mode: int = 0) -> None:
        if name in self._real_folders:
            return
        self._make_folder(name.rpartition("/")[0])
        path = os.path.join(self._folder, name)
        there = _status(path)
        if there and not stat.S_ISDIR(there.st_mode) and not (name == self._follows and os.path.isdir(path)):
            if not self._is_mirror:
                raise OSError(f"{name} is a {'link' if stat.S_ISLNK(there.st_mode) else 'file'} here, not a folder")
            os.unlink(path)
        make_folder(path, mode)
        if there and stat.S_ISDIR(there.st_mode) and mode and (wider := there.st_mode & ~mode & 0o077):
            with ignoring(PermissionError, because="it is somebody else's, or the file system has no modes"):
                os.chmod(path, stat.S_IMODE(there.st_mode) & ~wider)
        self._real_folders.add(name)

    def _receive(self, draft: Draft) -> None:
        """Reads all of the file's frames, whatever goes wrong with it here."""
        trouble: OSError | None = None
        while True:
            kind, value = self._wire.receive()
            if kind not in (Kind.START, Kind.DATA, Kind.SENT, Kind.FAILED):
                raise Broken("the sender answers out of turn")
            try:
                if not trouble:
                    self._apply(draft, kind, value)
            except OSError as error:
                trouble = error
            if trouble and (trouble.errno in FATAL or kind in (Kind.SENT, Kind.FAILED)):
                self._fail(draft.entry, trouble)
            if kind in (Kind.SENT, Kind.FAILED):
                return

    def _apply(self, draft: Draft, kind: Kind, value: Any) -> None:
        if kind is Kind.START:
            draft.start(value)
            self._advance(value)
        elif kind is Kind.DATA:
            draft.write(value)
            self._report["moved"] += len(value)
            self._advance(len(value))
        elif kind is Kind.SENT:
            if not self._is_expected(draft.entry, Sent(*value)):
                draft.discard()
                raise OSError("it is not as it was saved")
            draft.finish(Sent(*value))
            self._marks.append(mark_of(draft.entry, value[0]))
            self._report["files"] += 1
            self._report["bytes"] += draft.length
            self._on_settled(draft.entry, Sent(*value))
        else:
            draft.discard()
            raise OSError(value)

    def _fail(self, entry: Entry, error: OSError) -> None:
        if error.errno in FATAL:
            raise OSError(error.errno, error.strerror, os.path.join(self._folder, entry.name))
        self._report["failed"].append((entry.name, error.strerror or str(error)))
        self._on_settled(entry, None)


def make_folder(path: str | Path, mode: int) -> None:
    """A new folder gets the mode whatever the umask, or the usual one if that is 0. Its owner can always write."""
    if os.path.isdir(path):
        return
    os.makedirs(path, 0o700 if mode else 0o777, exist_ok=True)
    with ignoring(PermissionError, because="this file system has modes of its own"):
        if mode:
            os.chmod(path, os.stat(path).st_mode & stat.S_ISGID | mode & 0o777 | 0o700)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, large = [], 0
    for entry in entries:
        batch.append(entry)
        large += entry.size >= RESUMED_FROM_BYTES
        if len(batch) == FILES_A_BATCH or large == LARGE_FILES_A_BATCH:
            yield batch
            batch, large = [], 0
    yield batch
