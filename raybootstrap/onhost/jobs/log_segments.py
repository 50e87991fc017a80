"""A job's log on the disk: its first part and its latest ones, each named by the offset at which it starts."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Iterator

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import log_lines
from raybootstrap.core.jobs.records import LogRecord
from raybootstrap.core.shapes import conforms
from raybootstrap.onhost.system.files import list_dir, sync_to_disk

PART_BYTES, MOST_PARTS = 32 << 20, 8
CLUSTER_BYTES = 2 << 30
CHUNK_BYTES, NOTE_BYTES = 1 << 20, 200
PART = re.compile(r"log(?:\.(\d+))?\.jsonl")


class Writer:
    """A full disk costs lines, never the job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A job that is resumed has a log already, whose last line a power cut may have left unfinished.
        self._start = max(_starts(folder), default=0)
        self._size, self._lost = _size(_path(folder, self._start)), 0
        self._ending = b"" if _is_whole(_path(folder, self._start), self._size) else b"\n"

    def append(self, records: list[LogRecord]) -> None:
        if self._size >= PART_BYTES:
            self._start, self._size = self._start + self._size, 0
        gap = [log_lines.record(f"{self._lost} lines were lost to a full disk")] if self._lost else []
        data = self._ending + "".join(json.dumps(record) + "\n" for record in [*gap, *records]).encode()
        path = _path(self._folder, self._start)
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            self._lost += len(records)
            with ignoring(OSError, because="a part of a line is read as a damaged line"):
                os.truncate(path, self._size)
            return
        if not self._size:
            for start in _starts(self._folder)[1 : 1 - MOST_PARTS]:
                _path(self._folder, start).unlink(missing_ok=True)
        self._size, self._lost, self._ending = self._size + len(data), 0, b""

    def sync(self) -> None:
        with ignoring(OSError, because="there may be no log, or no room for it"):
            sync_to_disk(_path(self._folder, self._start))


def read(folder: Path, offset: int) -> tuple[list[LogRecord], int]:
    """Some records from there on, and the offset after them."""
    starts = _starts(folder)
    start = max((one for one in starts if one <= offset), default=0)
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), open(_path(folder, start), "rb") as file:
        file.seek(offset - start)
        # What follows a line that was still being written is the rest of that line.
        lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), file.readlines(CHUNK_BYTES)))
    later = [one for one in starts if one > offset]
    if lines or not later:
        return [_parse(line) for line in lines], offset + sum(map(len, lines))
    return [
        log_lines.record(f"{later[0] - offset:,} bytes of this log were dropped, to keep it within its cap")
    ], later[0]


def first_from(folder: Path, offset: int) -> tuple[int, LogRecord] | None:
    """The first whole line that starts there or later, with its offset."""
    return next(((at, _parse(line)) for at, line in _lines_from(folder, offset)), None)


def starting_within(folder: Path, low: int, high: int) -> list[tuple[int, LogRecord]]:
    return [(at, _parse(line)) for at, line in itertools.takewhile(lambda one: one[0] < high, _lines_from(folder, low))]


def _lines_from(folder: Path, offset: int) -> Iterator[tuple[int, bytes]]:
    for start in _starts(folder):
        with contextlib.suppress(FileNotFoundError), open(_path(folder, start), "rb") as file:
            if offset > start:
                file.seek(offset - start - 1)
                file.readline()
            while (line := file.readline()).endswith(b"\n"):
                yield start + file.tell() - len(line), line


def end(folder: Path) -> int:
    return max((start + _size(_path(folder, start)) for start in _starts(folder)), default=0)


def prune(folders: list[Path]) -> None:
    """Deletes the logs of the earliest of these jobs, until the rest fit."""
    total = 0
    for folder in reversed(folders):
        parts = [_path(folder, start) for start in _starts(folder)]
        total += (size := sum(map(_size, parts)))
        if total > CLUSTER_BYTES and size > NOTE_BYTES:
            for path in parts:
                path.unlink(missing_ok=True)
            Writer(folder).append(
                [log_lines.record("this log was deleted, to keep the cluster's logs within their cap")]
            )


def _is_whole(path: Path, size: int) -> bool:
    if not size:
        return True
    with open(path, "rb") as file:
        file.seek(size - 1)
        return file.read(1) == b"\n"


def _parse(line: bytes) -> LogRecord:
    with ignoring(ValueError, TypeError, RecursionError, because="the reader is told of it"):
        record: LogRecord = {"rank": None, "host": None, **json.loads(line)}  # type: ignore[typeddict-item]
        if conforms(record, LogRecord):
            return record
    return log_lines.record(f"{len(line):,} bytes of this log are damaged")


def _starts(folder: Path) -> list[int]:
    return sorted(int(found[1] or 0) for found in map(PART.fullmatch, list_dir(folder)) if found)


def _path(folder: Path, start: int) -> Path:
    return folder / (f"log.{start}.jsonl" if start else "log.jsonl")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
