"""Lists the files in the folder that a job's snapshots protect, and says which of them may be the job's."""

from __future__ import annotations

import functools
import itertools
import os
import stat
import tempfile
from collections import deque
from pathlib import Path
from typing import Iterable, Iterator

from raybootstrap.core.checkpoints import names, scope
from raybootstrap.core.checkpoints.footprint import Footprint
from raybootstrap.core.checkpoints.samples import FOLDER_SIZE, Listing, Stamp
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.store.snapshot_store import path_of
from raybootstrap.onhost.system.refusal import Refusal

# All that raybootstrap itself puts there begins so.
OURS = ".raybootstrap"
# A folder of the user's own with more files than this as the job begins holds data, too much to watch.
MOST_BORROWED_FILES, TOO_MANY_FILES = 200_000, "checkpoints-local"
# A program's hidden folder that has more as the job begins has only its claimed files listed, and its own stamp.
MOST_HIDDEN_FILES, CROWDED = 2000, Stamp(FOLDER_SIZE, mtime_ns=-1)
# Of a shared `--cwd`, only so much is listed as the job begins, from the top down. It may hold whole datasets.
MOST_SHARED_FILES, MOST_OF_ONE_FOLDER = 20_000, 2000
# The first scan of a `--cwd` has the file system's time under this name. An older file is none of the job's.
BEGAN = OURS
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class ScannedFolder:
    def __init__(self, base: str, top: str, is_borrowed: bool, claims: Claims) -> None:
        """`base` is the job's folder. Names are from there, and `top` is that of what is protected."""
        self.base, self.top, self._is_borrowed, self.claims = base, os.path.normpath(top), is_borrowed, claims
        self._prefix = os.path.join(os.path.normpath(base), "")
        self._footprint = Footprint(self.is_tools_own)

    @functools.cached_property
    def is_shared_cwd(self) -> bool:
        """Whether other hosts may write here unseen, so that only what the job has claimed is its own."""
        return self._is_borrowed and self.claims.is_folder_shared

    def is_claimed(self, name: str) -> bool:
        """Whether a change to this file in a `--cwd` needs no further sign to count as the job's."""
        claims = self.claims.known
        if self.is_shared_cwd:
            return name in claims or self._footprint.has_all_of(names.folder_name(name))
        return name in claims or not scope.may_be_edited(name)

    @property
    def claimed_folders(self) -> list[str]:
        return [self.path(folder or ".") for folder in self._footprint.files]

    def path(self, name: str) -> str:
        # This runs several times for each file, and most names need no more.
        if name and name[0] not in "/~." and name[-1] != "/" and "/." not in name and "//" not in name:
            return self._prefix + name
        return path_of(self.base, name, self.top)

    def has_folder(self, name: str) -> bool:
        return os.path.isdir(self.path(f"{name}/" if name else "."))

    def name_of(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.top, os.path.relpath(path, self.path(self.top))))

    def folders(self, listing: Listing) -> list[str]:
        """Lists the paths of the folders in which the job may write. Hidden ones are last, as the least likely."""
        watched = [name for name, stamp in listing.items() if stamp.is_folder and stamp != CROWDED]
        return [str(self.nearest_folder), *map(self.path, sorted(watched, key=lambda name: name.startswith(".")))]

    @property
    def nearest_folder(self) -> Path:
        """The protected folder, or the closest to it that exists."""
        top = Path(self.path(self.top))
        return next(path for path in (top, *top.parents) if path.is_dir())

    def scan(self, before: Listing | None = None) -> Listing:
        """Lists the protected files and folders. It follows no link but the one that the user named.

        `before` is the scan from before the job, if there is one yet.
        """
        began_ns = before.get(BEGAN, Stamp(0)).mtime_ns if before else 0
        if self.is_shared_cwd:
            claimed = self._scan_claimed(began_ns)
            return claimed if before is not None else {**self._scan_from_the_top(), **claimed}
        listing: Listing = {}
        waiting = [self.top]
        if os.path.isfile(top := self.path(self.top)):
            return {self.top: stamp_of(top, os.stat(top))}
        while waiting:
            if self._is_borrowed and before is None and len(listing) > MOST_BORROWED_FILES:
                message = f"its --cwd has over {MOST_BORROWED_FILES:,} files, too many to watch for its saves"
                raise Refusal(message, "Name where it saves with --checkpoints PATH.", TOO_MANY_FILES)
            folder = waiting.pop()
            for name, stamp in self._stamps(folder, _entries(self.path(folder), is_top=folder == self.top)):
                listing[name] = CROWDED if stamp.is_folder and self._is_crowded(name, before) else stamp
                if stamp.is_folder and listing[name] != CROWDED:
                    waiting.append(name)
        if crowded := tuple(f"{name}/" for name, stamp in listing.items() if stamp == CROWDED):
            listing.update(self._scan_claimed(began_ns, within=crowded))
        return listing

    def first_scan(self) -> Listing:
        """Lists what is here before the job. Of a `--cwd` it may list only a part, so it also notes the time."""
        listing = self.scan()
        if self._is_borrowed:
            with ignoring(OSError, because="the listing must do"), tempfile.TemporaryFile(
                dir=self.base, prefix=OURS
            ) as file:
                listing[BEGAN] = Stamp(0, os.fstat(file.fileno()).st_ctime_ns)
        return listing

    def written(self, before: Listing, now: Listing) -> Listing:
        """Lists what has changed between two scans, and may be the job's."""
        changed = written_since(before, now)
        return (
            scope.without_edits(changed, self.claims.read())
            if self._is_borrowed and not self.is_shared_cwd
            else changed
        )

    def is_tools_own(self, name: str) -> bool:
        # What the user has named with --checkpoints is protected wherever it lies.
        below_top = name if self.top == "." else name.replace(f"{self.top}/", "", 1)
        return names.base_name(name).startswith(OURS) or scope.is_tools_own(below_top)

    def stamp(self, name: str) -> Stamp | None:
        path = self.path(name)
        try:
            return stamp_of(path, os.stat(path) if name == self.top else os.lstat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _scan_claimed(self, began_ns: int, within: tuple[str, ...] = ("",)) -> Listing:
        footprint, listing = self._footprint, {}
        footprint.update(self.claims.read())
        seen = {*footprint.files, *footprint.folders, *footprint.parents_of_saves}
        waiting = [folder for folder in seen if f"{folder}/".startswith(within)]
        while waiting:
            folder = waiting.pop()
            has_all, claimed = footprint.has_all_of(folder), footprint.files.get(folder, ())
            has_saves = folder in footprint.parents_of_saves
            if (has_all or folder in footprint.folders) and self.has_folder(folder):
                listing[folder] = Stamp(FOLDER_SIZE)
            entries = _entries(self.path(folder or "."), is_top=not folder) if has_all or claimed or has_saves else ()
            wanted = (one for one in entries if has_all or one.name in claimed or (has_saves and one.is_dir()))
            for name, stamp in self._stamps(folder, wanted, began_ns):
                if stamp.is_folder:
                    waiting += [name] * (name not in seen and footprint.has_all_of(name))
                elif has_all or names.base_name(name) in claimed:
                    listing[name] = stamp
        return listing

    def _scan_from_the_top(self) -> Listing:
        listing: Listing = {}
        waiting = deque([""])
        while waiting and len(listing) < MOST_SHARED_FILES:
            folder = waiting.popleft()
            entries = _entries(self.path(folder or "."), is_top=not folder, most=MOST_OF_ONE_FOLDER)
            for name, stamp in self._stamps(folder, entries):
                listing[name] = stamp
                waiting += [name] * stamp.is_folder
        return listing

    def _stamps(
        self, folder: str, entries: Iterable[os.DirEntry[str]], since_ns: int = 0
    ) -> Iterator[tuple[str, Stamp]]:
        """Yields the files, links and folders among these entries, but for tools' own and those from before."""
        for entry in entries:
            name = entry.name if folder in ("", ".") else f"{folder}/{entry.name}"
            if self.is_tools_own(name):
                continue
            try:
                status = entry.stat(follow_symlinks=False)
                is_plain = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                if is_plain and status.st_ctime_ns >= since_ns:
                    yield name, stamp_of(entry.path, status)
            except FileNotFoundError:
                # It was deleted meanwhile.
                continue

    def _is_crowded(self, name: str, before: Listing | None) -> bool:
        if not self._is_borrowed or not scope.is_a_programs_folder(name):
            return False
        if before is not None:
            return before.get(name) == CROWDED
        return any(itertools.islice(_all_below(self.path(name)), MOST_HIDDEN_FILES, None))


def stamp_of(path: str, status: os.stat_result) -> Stamp:
    if stat.S_ISLNK(status.st_mode):
        return Stamp(0, target=os.readlink(path))
    return (
        Stamp(FOLDER_SIZE)
        if stat.S_ISDIR(status.st_mode)
        else Stamp(status.st_size, status.st_mtime_ns, status.st_mode & 0o777)
    )


def written_since(before: Listing, now: Listing) -> Listing:
    """Lists what is new or changed. A new mode alone does not make a file the job's."""
    return {name: stamp for name, stamp in now.items() if name not in before or not is_same(before[name], stamp)}


def is_same(first: Stamp, second: Stamp) -> bool:
    return (first.size, first.mtime_ns, first.target) == (second.size, second.mtime_ns, second.target)


def _all_below(folder: str) -> Iterator[str]:
    for entry in _entries(folder, is_top=False):
        yield entry.path
        if entry.is_dir(follow_symlinks=False):
            yield from _all_below(entry.path)


def _entries(folder: str, is_top: bool, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = list(itertools.islice(found, most))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        if is_top:
            raise
        # The job has this login too, so it writes nothing there.
        return []
    is_virtual_environment = not is_top and any(entry.name in ENVIRONMENT_MARKS for entry in entries)
    return [] if is_virtual_environment else entries
