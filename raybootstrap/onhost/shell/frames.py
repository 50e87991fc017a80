"""What the two ends of a shell send each other."""

from __future__ import annotations

import enum
import struct
import threading
import time
from typing import Callable, Iterator

from raybootstrap.onhost.system.timeouts import Task

HEADER, SIZE = struct.Struct("!cI"), struct.Struct("HHHH")
# Each end says so often that it lives, and gives the other up after the longer time.
BEAT_SECONDS, SILENCE_SECONDS = 5, 60
CHUNK_BYTES = 1 << 16


class Kind(enum.Enum):
    # To the host. Empty input is its end.
    INPUT, RESIZE = b"i", b"w"
    # From the host. TAKEN asks for more input.
    OUTPUT, ERRORS, TAKEN, EXIT = b"o", b"e", b"t", b"x"
    BEAT = b"."


class Frames:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """`read` returns fewer bytes than asked only at the end."""
        self._read, self._write, self._turn = read, write, threading.Lock()
        self.heard_at = time.monotonic()
        Task(self._beat)

    def send(self, kind: Kind, data: bytes = b"") -> None:
        with self._turn:
            self._write(HEADER.pack(kind.value, len(data)) + data)

    def __iter__(self) -> Iterator[tuple[Kind, bytes]]:
        while len(header := self._read(HEADER.size)) == HEADER.size:
            code, length = HEADER.unpack(header)
            self.heard_at = time.monotonic()
            yield Kind(code), self._read(length)

    def _beat(self) -> None:
        """Until the stream is closed, which the reader reports."""
        while True:
            time.sleep(BEAT_SECONDS)
            self.send(Kind.BEAT)
