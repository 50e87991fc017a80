"""Passes files on while they still arrive, so that all hosts have them about as soon as the first."""

from __future__ import annotations

import os
import threading
import time
from typing import IO, Callable

from raybootstrap.core.file_entries import Entry
from raybootstrap.onhost.transfer import room, sender
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import BLOCK_BYTES, STALL_SECONDS, Broken, Kind, Sent, Want, Wire

LOOK_SECONDS = 0.05


class Arrivals:
    """What one receiver has got so far. It tells, and the senders' threads read."""

    def __init__(self) -> None:
        self._tree: Tree | None = None
        self._whole: set[str] = set()
        self._failed: set[str] = set()
        # Only of the files that are large enough to be followed.
        self._sent: dict[str, Sent] = {}
        self._over = threading.Event()

    def begin(self, tree: Tree) -> None:
        self._tree = tree

    def settle(self, entry: Entry, sent: Sent | None) -> None:
        """Notes that a file is whole, or without `sent` that it has failed."""
        if sent and entry.size >= room.RESUMED_FROM_BYTES:
            self._sent[entry.name] = sent
        (self._whole if sent else self._failed).add(entry.name)

    def end(self) -> None:
        self._over.set()

    def serve(self, wire: Wire) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while not self._tree:
            if self._over.is_set() or time.monotonic() > deadline:
                raise Broken("nothing arrives here")
            self._pause(wire)
        sender.serve(wire, self._tree, send=self._send)

    def _send(self, wire: Wire, path: str, want: Want, advance: Callable[[int], object]) -> str | None:
        # A receiver that has a file of that name is answered once the two can be compared.
        is_to_follow = not want.sha256
        while not self._is_settled(want.name):
            if is_to_follow and (draft := _open_draft(path)):
                with draft:
                    if self._follow(wire, draft, path, want.name):
                        return None
                is_to_follow = False
                wire.send(Kind.START, 0)
            self._pause(wire)
        return sender.send_file(wire, path, want, advance) if want.name in self._whole else "it did not arrive here"

    def _follow(self, wire: Wire, draft: IO[bytes], path: str, name: str) -> bool:
        """Sends a draft as it grows. Returns whether it became the file.

        The hash is the first sender's, so the receiver notices if the draft was begun again meanwhile.
        """
        while True:
            was_settled = self._is_settled(name)
            if block := draft.read(BLOCK_BYTES):
                wire.send_data(block)
            elif was_settled:
                break
            else:
                self._pause(wire)
        is_whole = name in self._sent and os.path.samestat(os.fstat(draft.fileno()), os.stat(path))
        if is_whole:
            wire.send(Kind.SENT, self._sent[name])
        return is_whole

    def _is_settled(self, name: str) -> bool:
        return name in self._whole or name in self._failed or self._over.is_set()

    def _pause(self, wire: Wire) -> None:
        wire.beat()
        self._over.wait(LOOK_SECONDS)


def _open_draft(path: str) -> IO[bytes] | None:
    try:
        return open(os.open(room.resumable_draft(path), os.O_RDONLY | os.O_NOFOLLOW), "rb", 0)
    except OSError:
        # A small file has none that can be found, and is sent when it is whole.
        return None
