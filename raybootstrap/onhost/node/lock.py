"""Lets one `up` or `down` at a time change this user's Ray on this host.

The lock is a socket's name, so it needs no disk, is this host's own even on a shared home, and ends with the session.
Any user can take any such name, so the lock is held by whichever of this user's sockets has the name as its beginning.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
import time
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.facts import network
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.callers import is_own_unix_peer
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.refusal import Refusal

# sshd does not notice a laptop that has gone to sleep.
LEASE_SECONDS = 40


class Acquired(TypedDict):
    # Set if another command has it.
    held_by: str | None
    # What an earlier holder may have changed.
    node: node_state.NodeView | None
    used_ports: list[int]


@operation()
def acquire(session: Session, *, holder: str, may_share: bool = False) -> Acquired:
    """With `may_share`, the same holder is no rival. It may reach this host by an old name as well as a new one."""
    if not renew(session):
        server = _listen()
        # Two that come at once each see the other, and both try again later.
        holders = filter(None, map(_holder, _names() - {server.getsockname()}))
        if rival := next((other for other in holders if not may_share or other != holder), None):
            server.close()
            return Acquired(held_by=rival, node=None, used_ports=[])
        session.lock = server
        threading.Thread(target=_keep, args=(session, server, holder), daemon=True).start()
    return Acquired(held_by=None, node=node_state.describe(session), used_ports=network.used_ports())


# It waits its turn behind other requests.
@operation(300)
def renew(session: Session) -> bool:
    return session.lock is not None


@operation()
def release(session: Session) -> None:
    server, session.lock = session.lock, None
    if server:
        with server, ignoring(OSError, because="closing it frees the name too"):
            server.shutdown(socket.SHUT_RDWR)


def require(session: Session) -> None:
    if not renew(session):
        raise Refusal(
            "the connection dropped or stood still, so another command may have changed this host", "Try again."
        )


def _plain_name() -> bytes:
    return b"\0raybootstrap lock %d" % os.getuid()


def _listen() -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    try:
        # The first release knows only this name.
        server.bind(_plain_name())
    except OSError:
        server.bind(_plain_name() + b" " + os.urandom(8).hex().encode())
    server.listen(1024)
    return server


def _names() -> set[bytes]:
    listed = re.findall(rf"@{_plain_name()[1:].decode()}( [0-9a-f]{{16}}|)$", read_text("/proc/net/unix"), re.MULTILINE)
    return {_plain_name() + ending.encode() for ending in ["", *listed]}


def _holder(name: bytes) -> str | None:
    """Says which command listens there. None if nothing does, or another user."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        if connection.connect_ex(name) or not is_own_unix_peer(connection):
            return None
        connection.settimeout(2)
        with ignoring(OSError, because="only the holder's name is lost"):
            return connection.recv(200).decode(errors="replace") or "another command"
    return "another command"


def _keep(session: Session, server: socket.socket, holder: str) -> None:
    server.settimeout(1)
    while session.lock is server:
        with ignoring(OSError, because="whoever asked only loses our name"), contextlib.suppress(socket.timeout):
            connection, _ = server.accept()
            with connection:
                if is_own_unix_peer(connection):
                    connection.sendall(holder.encode())
        idle_since = session.idle_since
        if idle_since and time.monotonic() - idle_since > LEASE_SECONDS:
            release(session)
