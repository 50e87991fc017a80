"""What each host says of a job's checkpoints. The annotations are evaluated, so they are written for Python 3.8."""

import re
from typing import Any, Dict, List, Optional, TypedDict

from raybootstrap.core.file_entries import Entry


class Version(TypedDict):
    """An entry as it was at one moment. Every copy of a part carries this."""

    id: str
    entry: str
    # Of two versions, the later has the larger pair.
    attempt: int
    serial: int
    # Each part is numbered by its host's place in the job.
    parts: List[int]
    part_ids: List[str]
    # How many files it has of each name, with numbers left out.
    shape: Dict[str, int]
    # A link or a small file, like DeepSpeed's `latest`, which may name another entry.
    is_pointer: bool


class Held(TypedDict):
    version: Version
    part: int


class Place(TypedDict):
    """An attempt, and its hosts in order."""

    attempt: int
    hosts: List[str]


class View(TypedDict):
    # Of the last attempt that it was readied for.
    place: Optional[Place]
    has_rebooted: bool
    files: List[Entry]
    # Of the names that it was given for that attempt, those that are as they were and those that have gone.
    inherited: List[str]
    gone: List[str]
    # Entries that the job has deleted on another host, and has not touched here since.
    abandoned: List[str]
    held: List[Held]


class Part(Held):
    """`part.json`, beside the part's files. Each Entry is a list."""

    files: List[List[Any]]


class Given(TypedDict):
    """`given.json`: the job's folder as it was when an attempt began."""

    place: Place
    boot_id: str
    files: List[List[Any]]
    abandoned: List[List[Any]]


def entry_name(path: str) -> str:
    return path.partition("/")[0]


def series_of(name: str) -> str:
    """The same for checkpoint-100 and checkpoint-200."""
    return re.sub(r"\d+", "#", name)
