"""The frames that a sender and a receiver exchange. The receiver asks, and the sender answers."""

from __future__ import annotations

import enum
import json
import socket
import time
from typing import Any, Callable, NamedTuple, TypedDict, TypeVar

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.frames import HEADER, BadFrame, read_frame
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

T = TypeVar("T")
BLOCK_BYTES = 1 << 18
# An end that is at work says so this often, and one that is silent for the longer time is given up.
BEAT_SECONDS, STALL_SECONDS = 2, 60


class Kind(enum.Enum):
    # From the receiver: nothing, a list of Want, and at last a Report.
    LIST, WANTS, DONE = b"l", b"w", b"r"
    # From the receiver: the names and sizes of small files whose hashes it knows. Each is answered by one DATA.
    SMALL = b"m"
    # From the sender: lists of Entry, ended by an empty one.
    ENTRIES = b"e"
    # For each file: data, and then a Sent or why it failed. START has the offset, if the receiver has bytes of it.
    START, DATA, SENT, FAILED = b"s", b"d", b"t", b"f"
    # From either: it is alive, or it can't go on.
    BEAT, PROBLEM = b".", b"!"


class Want(NamedTuple):
    name: str
    # The receiver has this many bytes, which need not come if they are the file's first.
    length: int = 0
    sha256: str = ""


class Sent(NamedTuple):
    sha256: str
    mtime_ns: int


class Report(TypedDict):
    # Of the files that are now whole, and how much of that had to come.
    files: int
    bytes: int
    moved: int
    # The names that did not arrive, each with why.
    failed: list[tuple[str, str]]
    digest: str


class Broken(Exception):
    """The stream has ended or stalled."""


class Wire:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """`read` returns fewer bytes than asked only at the end."""
        self._read, self._write, self._unsent = read, write, bytearray()
        self._wrote_at = self.moved_at = time.monotonic()

    def send(self, kind: Kind, value: object = None) -> None:
        self._add(kind, json.dumps(value).encode())

    def send_data(self, data: bytes) -> None:
        self._add(Kind.DATA, data)

    def beat(self) -> None:
        """Sends a heartbeat if one is due. Call it at each step of long work, so that a hung disk falls silent."""
        self.moved_at = time.monotonic()
        if self.moved_at - self._wrote_at > BEAT_SECONDS:
            self._add(Kind.BEAT, b"")
            self.flush()

    def flush(self) -> None:
        data, self._unsent = bytes(self._unsent), bytearray()
        self._put(data)

    def receive(self) -> tuple[Kind, Any]:
        if self._unsent:
            self.flush()
        return self._next()

    def run(self, talk: Callable[[Wire], T]) -> T:
        """Runs `talk` on another thread, so that a hung disk, or a stream with no time limit, is given up too."""
        task = Task(lambda: [talk(self)])
        while not (outcome := task.wait(1)):
            if time.monotonic() - self.moved_at > 2 * STALL_SECONDS:
                raise Refusal("a transfer has stalled here", "Look for a mount that hangs there.")
        return outcome[0]

    def _put(self, data: bytes) -> None:
        try:
            self._write(data)
        except OSError as error:
            with ignoring(Broken, because="the other end left without saying why"):
                while not isinstance(error, socket.timeout):
                    self._next()
            raise Broken(_in_words(error)) from None
        self._wrote_at = self.moved_at = time.monotonic()

    def _add(self, kind: Kind, payload: bytes) -> None:
        self._unsent += HEADER.pack(kind.value, len(payload))
        if len(payload) >= BLOCK_BYTES:
            self.flush()
            self._put(payload)
            return
        self._unsent += payload
        if len(self._unsent) >= BLOCK_BYTES:
            self.flush()

    def _next(self) -> tuple[Kind, Any]:
        while True:
            try:
                code, payload = read_frame(self._read, KINDS)
            except OSError as error:
                raise Broken(_in_words(error)) from None
            kind, self.moved_at = KINDS[code], time.monotonic()
            if kind is Kind.PROBLEM:
                raise Refusal(**json.loads(payload))
            if kind is not Kind.BEAT:
                return kind, payload if kind is Kind.DATA else json.loads(payload.decode())


KINDS = {kind.value: kind for kind in Kind}


def _in_words(error: OSError) -> str:
    if isinstance(error, BadFrame):
        return str(error)
    return f"nothing has moved for {STALL_SECONDS} s" if isinstance(error, socket.timeout) else "the connection ended"
