"""Tells whether the other end of a local connection is this user's."""

from __future__ import annotations

import os
import socket
import struct
import sys

from raybootstrap.onhost.system.files import read_text

CREDENTIALS = struct.Struct("iII")


def is_own_unix_peer(connection: socket.socket) -> bool:
    _, uid, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(uid == os.getuid())


def is_another_users(connection: socket.socket) -> bool:
    """For a TCP connection on the loopback. False for root's, and where the system does not say, as macOS does not."""
    ours, theirs = _as_listed(connection.getsockname()), _as_listed(connection.getpeername())
    rows = [line.split() for table in ("tcp", "tcp6") for line in read_text(f"/proc/net/{table}").splitlines()[1:]]
    if not any(row[1].endswith(ours) for row in rows):
        return False
    # A socket that has been closed has no inode, and is listed as root's.
    owners = (int(row[7]) for row in rows if row[1].endswith(theirs) and row[2].endswith(ours) and row[9] != "0")
    return next(owners, None) not in (os.getuid(), 0)


def _as_listed(end: tuple[str, int]) -> str:
    return f"{int.from_bytes(socket.inet_aton(end[0]), sys.byteorder):08X}:{end[1]:04X}"
