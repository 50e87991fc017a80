"""What is said of files when they move."""

from __future__ import annotations

import hashlib
import posixpath
from typing import Iterable, Literal, NamedTuple

from raybootstrap.core.wording import and_more

LONGEST_NAME_BYTES = 255
MOST_LISTED = 10


class Entry(NamedTuple):
    """A folder is listed before what it holds."""

    # A relative path, with slashes.
    name: str
    kind: Literal["file", "folder", "link"]
    size: int = 0
    mtime_ns: int = 0
    mode: int = 0
    # Of a link.
    target: str = ""


class FolderLink(NamedTuple):
    """The last link to a folder in a path that is fetched."""

    # The same path with no link in it: from the job's folder, from `~`, or absolute.
    real_path: str
    # The last name in the link's own target.
    target_name: str
    # When the newest link in the path was made.
    made: float
    # Whether both the link and what it leads to are in the job's folder.
    is_inside: bool


def stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


def points_inside(link: Entry) -> bool:
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.target))
    return reached == "." or stays_inside(reached)


def mark_of(entry: Entry, sha256: str = "") -> bytes:
    """Stands for one entry and its content in the digest of a tree."""
    return hashlib.sha256(ascii((entry.name, entry.kind, entry.target, sha256)).encode()).digest()


def tree_digest(marks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(marks))).hexdigest()


def with_ending(name: str, ending: str) -> str:
    """The last part is cut short where it would grow too long for a file system."""
    folder, last = posixpath.split(name)
    whole, tail = (text.encode(errors="surrogateescape") for text in (last, ending))
    if len(whole + tail) > LONGEST_NAME_BYTES:
        tail = b"~" + hashlib.sha256(whole).hexdigest()[:8].encode() + tail
        last, ending = whole[: LONGEST_NAME_BYTES - len(tail)].decode(errors="ignore"), tail.decode()
    return posixpath.join(folder, last + ending)


def in_words(left: Iterable[tuple[str, str]]) -> str:
    """Lists the first few names with their reasons, one on each line."""
    lines = [f"\n  {name}: {why}" for name, why in left]
    return "".join(lines[:MOST_LISTED]) + and_more(len(lines) - MOST_LISTED, "\n  ")
