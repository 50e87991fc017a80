"""Answers a receiver from one tree. A file is sent as it was at one moment, or is named as failed."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from typing import IO, Callable

from raybootstrap.onhost.transfer.trees import Tree, blocks, hash_of
from raybootstrap.onhost.transfer.wire import BLOCK_BYTES, Kind, Report, Sent, Want, Wire

ENTRIES_A_FRAME = 2000
READS, PAUSE_SECONDS = 3, 0.3
# A file's time may be too coarse to show a second write this soon after the last, so such a file is read twice.
FRESH_SECONDS = 2


def send_file(wire: Wire, path: str, want: Want, advance: Callable[[int], object]) -> str | None:
    """Sends one file. Returns why it could not, or None."""
    for number in range(READS):
        if number:
            time.sleep(PAUSE_SECONDS)
            wire.send(Kind.START, 0)
        try:
            # One open file is read from end to end, so a rename over it can't mix two versions.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                sent = _send_once(wire, file, Want(want.name) if number else want, advance)
        except FileNotFoundError:
            return "it was deleted meanwhile"
        except OSError as error:
            return error.strerror or str(error)
        if sent:
            wire.send(Kind.SENT, sent)
            return None
    return "it kept changing while it was read"


def serve(
    wire: Wire,
    tree: Tree,
    advance: Callable[[int], object] = lambda count: None,
    send: Callable[[Wire, str, Want, Callable[[int], object]], str | None] = send_file,
    on_unread: Callable[[str], object] = lambda name: None,
) -> Report:
    """Answers requests until the receiver is done. `advance` is told of bytes that are sent, or need not be."""
    files = {entry.name for entry in tree.entries if entry.kind == "file"}
    while True:
        kind, value = wire.receive()
        if kind is Kind.LIST:
            for start in range(0, len(tree.entries), ENTRIES_A_FRAME):
                wire.send(Kind.ENTRIES, tree.entries[start : start + ENTRIES_A_FRAME])
            wire.send(Kind.ENTRIES, [])
        elif kind is Kind.WANTS:
            for want in (Want(*row) for row in value):
                why = send(wire, tree.path(want.name), want, advance) if want.name in files else "it is not on offer"
                if why:
                    on_unread(want.name)
                    wire.send(Kind.FAILED, why)
        elif kind is Kind.SMALL:
            for name, size in value:
                wire.send_data(_read_small(tree.path(name), size) if name in files else b"")
        else:
            report: Report = value
            return report


def _read_small(path: str, size: int) -> bytes:
    """Reads a small file. It checks nothing, since the receiver knows the hash."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, min(size, BLOCK_BYTES))
        finally:
            os.close(descriptor)
    except OSError:
        # The receiver asks for it again in the usual way, and then hears why.
        return b""


def _send_once(wire: Wire, file: IO[bytes], want: Want, advance: Callable[[int], object]) -> Sent | None:
    before = os.fstat(file.fileno())
    if not stat.S_ISREG(before.st_mode):
        raise OSError("it is no longer a file")
    is_fresh, hasher, offset = abs(time.time() - before.st_mtime) < FRESH_SECONDS, hashlib.sha256(), 0
    if want.sha256 and want.length <= before.st_size:
        start = hash_of(file, want.length, wire.beat)
        hasher, offset = (start, want.length) if start.hexdigest() == want.sha256 else (hasher, 0)
        file.seek(offset)
    if want.sha256:
        wire.send(Kind.START, offset)
        advance(offset)
    for block in blocks(file, before.st_size - offset):
        hasher.update(block)
        wire.send_data(block)
        advance(len(block))
    wire.beat()
    if is_fresh and hash_of(file, before.st_size, wire.beat).digest() != hasher.digest():
        return None
    after = os.fstat(file.fileno())
    is_same = (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    return Sent(hasher.hexdigest(), before.st_mtime_ns) if is_same else None
