"""What the two ends of a shell send each other."""

from __future__ import annotations

import contextlib
import enum
import struct
import threading
import time
from typing import Callable, Iterator

from raybootstrap.onhost.rpc.frames import BadFrame, pack_frame, read_frame
from raybootstrap.onhost.system.timeouts import Task

SIZE = struct.Struct("HHHH")
# Each end says so often that it lives, and gives the other up after the longer time.
BEAT_SECONDS, SILENCE_SECONDS = 5, 60
CHUNK_BYTES = 1 << 16


class Kind(enum.Enum):
    # To the host. Empty input is its end.
    INPUT, RESIZE = b"i", b"w"
    # From the host. TAKEN asks for more input.
    OUTPUT, ERRORS, TAKEN, EXIT = b"o", b"e", b"t", b"x"
    BEAT = b"."


KINDS = {kind.value: kind for kind in Kind}


class Frames:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """`read` returns fewer bytes than asked only at the end."""
        self._read, self._write, self._turn = read, write, threading.Lock()
        self.heard_at = time.monotonic()
        Task(self._beat)

    def send(self, kind: Kind, data: bytes = b"") -> None:
        with self._turn:
            self._write(pack_frame(kind.value, data))

    def __iter__(self) -> Iterator[tuple[Kind, bytes]]:
        """Yields frames until the stream ends."""
        with contextlib.suppress(BadFrame):
            while True:
                code, data = read_frame(self._read, KINDS)
                self.heard_at = time.monotonic()
                yield KINDS[code], data

    def _beat(self) -> None:
        """Sends heartbeats until the stream is closed, which the reader reports."""
        while True:
            time.sleep(BEAT_SECONDS)
            self.send(Kind.BEAT)
