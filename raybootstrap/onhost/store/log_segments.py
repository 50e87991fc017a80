"""A job's log on the disk: parts that are named by the offset at which they start. Older ones are compressed.

Each head writes parts of its own, far apart. So copies from several heads can always be joined.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import math
import os
import re
import zlib
from pathlib import Path
from typing import IO, Iterator, Mapping

from raybootstrap.core import codec
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import log_lines
from raybootstrap.core.jobs.records import LogRecord
from raybootstrap.onhost.system.files import list_dir, make_private_dir, sync_to_disk, write_private

PART_BYTES, MOST_PARTS = 32 << 20, 8
# Beyond this much in all, the logs of the earliest jobs are compressed.
CLUSTER_BYTES = 2 << 30
# A disk is full when it has less than this free, and less than a twentieth.
FULL_BELOW_BYTES = 1 << 30
SMALL_BYTES, WORTH_DELETING_BYTES = 4096, 1 << 20
# A later head begins at this many times its epoch.
EPOCH_BYTES = 1 << 40
CHECKED_BYTES = 256
CHUNK_BYTES = 1 << 20
PART = re.compile(r"log(?:\.(\d+))?\.jsonl(?:\.zip)?")


class Writer:
    """Appends to a log. A full disk costs lines, never the job."""

    def __init__(self, folder: Path, epoch: int | None = None) -> None:
        self._folder = folder
        # A job that is resumed has a log already, whose last line a power cut may have left unfinished.
        self._start = max([*_starts(folder), (epoch or 0) * EPOCH_BYTES])
        if _compressed(_path(folder, self._start)).exists() and not _path(folder, self._start).exists():
            self._start += _length(folder, self._start)
        self._size, self._lost = _size(_path(folder, self._start)), 0
        self._ending = b"" if _is_whole(_path(folder, self._start), self._size) else b"\n"

    def append(self, records: list[LogRecord]) -> None:
        # Once the job has ended its last part may be compressed, and a new file of that name would hide it.
        if self._size >= PART_BYTES or (self._size and not _size(_path(self._folder, self._start))):
            self._start, self._size = self._start + self._size, 0
        gap = [log_lines.record(f"{self._lost} lines were lost to a full disk")] if self._lost else []
        data = self._ending + "".join(json.dumps(record) + "\n" for record in [*gap, *records]).encode()
        path = _path(self._folder, self._start)
        try:
            if not self._size:
                make_private_dir(self._folder)
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            self._lost += len(records)
            with ignoring(OSError, because="a part of a line is read as a damaged line"):
                os.truncate(path, self._size)
            return
        if not self._size:
            _shrink_old_parts(self._folder)
        self._size, self._lost, self._ending = self._size + len(data), 0, b""

    def sync(self) -> None:
        with ignoring(OSError, because="there may be no log, or no room for it"):
            sync_to_disk(_path(self._folder, self._start))


def read(folder: Path, offset: int) -> tuple[list[LogRecord], int]:
    """Some records from there on, and the offset after them."""
    starts = _starts(folder)
    start = max((start for start in starts if start <= offset), default=0)
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), _open(folder, start, marks_damage=True) as file:
        file.seek(offset - start)
        # What follows a line that was still being written is the rest of that line.
        lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), file.readlines(CHUNK_BYTES)))
    later = [start for start in starts if start > offset]
    if lines or not later:
        return [_parse(line) for line in lines], offset + sum(map(len, lines))
    if later[0] % EPOCH_BYTES == 0:
        return read(folder, later[0])
    dropped = f"{later[0] - offset:,} bytes of this log are not on this host: a disk was full, or the head was lost"
    return [log_lines.record(dropped)], later[0]


def sizes(folder: Path) -> dict[int, int]:
    """Maps the offset at which each part starts to its size."""
    return {start: _length(folder, start) for start in _starts(folder)}


def parts_to_keep(parts: Mapping[int, int]) -> list[int]:
    """Chooses the parts that stay uncompressed: the first, the latest full ones, and all that are not full."""
    starts = sorted(parts)
    full = [start for start in starts[1:] if parts[start] >= PART_BYTES]
    return [start for start in starts if start not in full[: 2 - MOST_PARTS]]


def read_raw(folder: Path, start: int, offset: int) -> tuple[bytes, int]:
    """Returns some of a part's bytes from there on, and a checksum of those just before."""
    with contextlib.suppress(FileNotFoundError), _open(folder, start) as file:
        file.seek(max(0, offset - CHECKED_BYTES))
        checksum = zlib.crc32(file.read(min(offset, CHECKED_BYTES)))
        return file.read(CHUNK_BYTES), checksum
    return b"", 0


def append_raw(folder: Path, start: int, offset: int, data: bytes, checksum: int) -> int | None:
    """Adds another host's bytes to a part, and returns its size. None if it is not the same log."""
    path = _path(make_private_dir(folder), start)
    _expand(folder, start)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        file.seek(max(0, offset - CHECKED_BYTES))
        if zlib.crc32(file.read(min(offset, CHECKED_BYTES))) != checksum or file.tell() != offset:
            return None
        file.write(data)
    if not offset:
        _shrink_old_parts(folder)
    return offset + len(data)


def _shrink_old_parts(folder: Path) -> None:
    parts = sizes(folder)
    for start in sorted(parts.keys() - parts_to_keep(parts)):
        _compress(folder, start)
        if is_disk_full(folder):
            _delete(folder, start)


def first_from(folder: Path, offset: int) -> tuple[int, LogRecord] | None:
    """The first whole line that starts there or later, with its offset."""
    return next(((at, _parse(line)) for at, line in _lines_from(folder, offset)), None)


def starting_within(folder: Path, low: int, high: int) -> list[tuple[int, LogRecord]]:
    return [(at, _parse(line)) for at, line in itertools.takewhile(lambda one: one[0] < high, _lines_from(folder, low))]


def _lines_from(folder: Path, offset: int) -> Iterator[tuple[int, bytes]]:
    starts = _starts(folder)
    for start in starts[max(0, bisect.bisect_right(starts, offset) - 1) :]:
        with contextlib.suppress(FileNotFoundError), _open(folder, start, marks_damage=True) as file:
            if offset > start:
                file.seek(offset - start - 1)
                file.readline()
            while (line := file.readline()).endswith(b"\n"):
                yield start + file.tell() - len(line), line


def end(folder: Path, before: float = math.inf) -> int:
    """Finds where the log ends, or where the part of it ends that lies before an offset."""
    ends = (start + _readable_length(folder, start) for start in _starts(folder) if start < before)
    return int(min(before, max(ends, default=0)))


def shrink(folders: list[Path]) -> None:
    """Compresses the logs of the earliest of these jobs, until the rest fit. On a full disk it deletes them."""
    total = 0
    for folder in reversed(folders):
        total += sum(_size(_path(folder, start)) for start in _starts(folder))
        for start in _starts(folder) if total > CLUSTER_BYTES or is_disk_full(folder) else ():
            _compress(folder, start)
    for folder in folders:
        if sum(sizes(folder).values()) > WORTH_DELETING_BYTES and is_disk_full(folder):
            for start in _starts(folder):
                _delete(folder, start)
            Writer(folder).append([log_lines.record("this log was deleted, since the disk was full")])


def is_disk_full(folder: Path) -> bool:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize < min(FULL_BELOW_BYTES, disk.f_blocks * disk.f_frsize // 20)


def _compress(folder: Path, start: int) -> None:
    # Few processes ever need it, and it is slow to import.
    from raybootstrap.onhost.store import compressed_file

    path = _path(folder, start)
    with ignoring(OSError, because="the part stays as it is"):
        # One that has grown meanwhile stays, and is read in place of the compressed one.
        if _size(path) > SMALL_BYTES and compressed_file.write(path, _compressed(path)) == _size(path):
            path.unlink()


def _expand(folder: Path, start: int) -> None:
    """Makes a compressed part one that can be added to."""
    path = _path(folder, start)
    if not path.exists() and _compressed(path).exists():
        with _open(folder, start) as file:
            write_private(path, file.read())
        _compressed(path).unlink(missing_ok=True)


def _delete(folder: Path, start: int) -> None:
    for path in (_path(folder, start), _compressed(_path(folder, start))):
        path.unlink(missing_ok=True)


def _open(folder: Path, start: int, marks_damage: bool = False) -> IO[bytes]:
    """Opens a part, compressed or not. Marks of damage are for readers, and must never be copied to another host."""
    try:
        return open(_path(folder, start), "rb")
    except FileNotFoundError:
        from raybootstrap.onhost.store import compressed_file

        return compressed_file.open_to_read(_compressed(_path(folder, start)), marks_damage)


def _length(folder: Path, start: int) -> int:
    """Returns how many bytes of the log a part has, compressed or not."""
    path = _path(folder, start)
    if (size := _size(path)) or not _compressed(path).exists():
        return size
    from raybootstrap.onhost.store import compressed_file

    with ignoring(FileNotFoundError, because="it has just been expanded or deleted"):
        return compressed_file.size_of(_compressed(path))
    return _size(path)


def _readable_length(folder: Path, start: int) -> int:
    """A compressed part whose size is lost still reads as one damaged line, of one byte."""
    path = _path(folder, start)
    return _length(folder, start) or int(_compressed(path).exists() and not path.exists())


def _compressed(path: Path) -> Path:
    return path.with_name(f"{path.name}.zip")


def _is_whole(path: Path, size: int) -> bool:
    if not size:
        return True
    with open(path, "rb") as file:
        file.seek(size - 1)
        return file.read(1) == b"\n"


def _parse(line: bytes) -> LogRecord:
    with ignoring(ValueError, TypeError, RecursionError, because="the reader is told of it"):
        return codec.decode(LogRecord, {"rank": None, "host": None, **json.loads(line)})
    if line == b"\n":
        return log_lines.record("a part of this log is damaged", log_lines.UNREADABLE)
    return log_lines.record(f"{len(line):,} bytes of this log are damaged", log_lines.UNREADABLE)


def _starts(folder: Path) -> list[int]:
    return sorted({int(found[1] or 0) for found in map(PART.fullmatch, list_dir(folder)) if found})


def _path(folder: Path, start: int) -> Path:
    return folder / (f"log.{start}.jsonl" if start else "log.jsonl")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
