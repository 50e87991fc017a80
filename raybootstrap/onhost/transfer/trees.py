"""Files on this machine's disk: listing, hashing and copying them."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
from pathlib import Path
from typing import IO, Callable, Collection, Iterator, Mapping, NamedTuple

from raybootstrap.core.file_entries import Entry, mark_of, tree_digest
from raybootstrap.onhost.system.files import sync_to_disk
from raybootstrap.onhost.transfer.wire import BLOCK_BYTES

Beat = Callable[[], object]
END_BYTES = 1 << 20


class Tree(NamedTuple):
    folder: str
    entries: list[Entry]
    # Names with reasons: what can't travel, and what could not be read.
    skipped: list[tuple[str, str]]
    failed: list[tuple[str, str]]
    # Where files are that are not in the folder under their names.
    paths: Mapping[str, str] = {}

    def path(self, name: str) -> str:
        return self.paths.get(name) or os.path.join(self.folder, name)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


def entry_of(name: str, path: str, status: os.stat_result) -> Entry | None:
    """None for a pipe, a socket or a device."""
    if stat.S_ISREG(status.st_mode):
        return Entry(name, "file", status.st_size, status.st_mtime_ns, status.st_mode & 0o777)
    if stat.S_ISDIR(status.st_mode):
        return Entry(name, "folder", mode=status.st_mode & 0o777)
    return Entry(name, "link", target=os.readlink(path)) if stat.S_ISLNK(status.st_mode) else None


def scan(
    folder: str | Path,
    only: str = "",
    *,
    keeps_links: bool = True,
    without: Collection[str] = (),
    beat: Beat = lambda: None,
) -> Tree:
    """All that the folder holds, or one name in it.

    Without `keeps_links`, a link to a file counts as that file, and so does `only` as what it leads to. A link to a
    folder is then kept if that is in the tree, and skipped if not: it may lead to a whole data set.
    """
    tree = Tree(str(folder), [], [], [])
    top, waiting = os.path.realpath(tree.path(only)), [only]
    while waiting:
        name = waiting.pop()
        beat()
        try:
            entry = _look(tree, name, top, keeps_links, name == only) if name else Entry("", "folder")
            tree.entries.extend([entry] if entry and name else ())
            if entry and entry.kind == "folder":
                inside = sorted(os.listdir(tree.path(name)), reverse=True)
                waiting += (f"{name}/{child}" if name else child for child in inside if child not in without)
        except FileNotFoundError:
            tree.skipped.append((name or ".", "it is not there, or is a link to nothing"))
        except OSError as error:
            tree.failed.append((name or ".", error.strerror or str(error)))
    return tree


def _look(tree: Tree, name: str, top: str, keeps_links: bool, is_named: bool) -> Entry | None:
    path = tree.path(name)
    entry = entry_of(name, path, os.lstat(path))
    if entry and entry.kind == "link" and not keeps_links:
        link, entry = entry, entry_of(name, path, os.stat(path))
        if entry and entry.kind == "folder" and not is_named:
            real = os.path.realpath(path)
            if os.path.commonpath([real, top]) == top:
                return link._replace(target=os.path.relpath(real, os.path.realpath(os.path.dirname(path))))
            tree.skipped.append((name, f"it is a link to the folder {real}; name it by itself to copy that"))
            return None
    if not entry:
        tree.skipped.append((name, "it is a pipe, a socket or a device"))
    return entry


def blocks(file: IO[bytes], length: int) -> Iterator[bytes]:
    """Yields the next `length` bytes in blocks, or fewer if the file ends."""
    while length > 0 and (block := file.read(min(length, BLOCK_BYTES))):
        length -= len(block)
        yield block


def hash_of(file: IO[bytes], length: int, beat: Beat = lambda: None) -> hashlib._Hash:
    """Hashes the first `length` bytes, and leaves the file's position after them."""
    hasher = hashlib.sha256()
    file.seek(0)
    for block in blocks(file, length):
        hasher.update(block)
        beat()
    return hasher


def digest(path: str | Path, beat: Beat = lambda: None) -> str:
    with open(path, "rb", 0) as file:
        return hash_of(file, os.fstat(file.fileno()).st_size, beat).hexdigest()


def digest_of_ends(path: str | Path) -> str:
    """Tells two images or wheels apart without reading them whole: each format has digests or an id at one end."""
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(END_BYTES)
        file.seek(max(0, size - END_BYTES))
        return hashlib.sha256(b"%d %b %b" % (size, start, file.read())).hexdigest()


def digest_of(tree: Tree) -> str:
    return tree_digest(
        mark_of(entry, digest(tree.path(entry.name)) if entry.kind == "file" else "") for entry in tree.entries
    )


def clone(tree: Tree, folder: Path, *, links: bool, sync: bool = False, beat: Beat = lambda: None) -> None:
    """Copies a tree: with `links` by hard links where it can, and with `sync` so that it outlasts a power cut."""
    for entry in tree.entries:
        target = os.path.join(folder, entry.name)
        if entry.kind == "folder":
            os.makedirs(target, entry.mode | 0o700, exist_ok=True)
        elif entry.kind == "link":
            os.symlink(entry.target, target)
        elif not (links and link(tree.path(entry.name), target)):
            shutil.copy2(tree.path(entry.name), target)
        beat()
    for entry in (entry for entry in tree.entries if sync and entry.kind != "link"):
        sync_to_disk(folder / entry.name)
        beat()


def remove(path: str | Path) -> None:
    """Deletes a file, link or folder, if it is there. A link is not followed."""
    if os.path.isdir(path) and not os.path.islink(path):
        # A job may have left folders that it can't write to.
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    else:
        Path(path).unlink(missing_ok=True)


def link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:
        # Another file system, or one without hard links. Any other trouble shows in the copy.
        return False
    return True
