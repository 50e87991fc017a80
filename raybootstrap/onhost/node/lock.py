"""Lets one `up` or `down` at a time change this user's Ray on this host.

The lock is a socket's name, so it needs no disk, is this host's own even on a shared home, and ends with the session.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time

from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import network
from raybootstrap.onhost.rpc.session import Json, Refusal, Session

# sshd does not notice a laptop that has gone to sleep.
LEASE_SECONDS = 40


def acquire(session: Session, holder: str) -> Json:
    """With it comes what another holder may have changed. Otherwise `held_by` names that holder."""
    name = f"\0raybootstrap lock {os.getuid()}"
    if not renew(session):
        server = socket.socket(socket.AF_UNIX)
        try:
            server.bind(name)
        except OSError:
            server.close()
            return {"held_by": _holder(name)}
        server.listen(16)
        session.claims["lock"] = server
        threading.Thread(target=_keep, args=(session, server, holder), daemon=True).start()
    return {"held_by": None, "node": node_state.describe(session), "used_ports": network.listening_ports()}


def renew(session: Session) -> bool:
    return "lock" in session.claims


def release(session: Session) -> None:
    server = session.claims.pop("lock", None)
    if server:
        with server, contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)


def require(session: Session) -> None:
    if not renew(session):
        raise Refusal("the connection dropped or stood still, so another command may have changed this host")


def _holder(name: str) -> str:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(2)
        connection.connect(name)
        return connection.recv(200).decode(errors="replace") or "another command"
    return "another command"


def _keep(session: Session, server: socket.socket, holder: str) -> None:
    server.settimeout(1)
    while session.claims.get("lock") is server:
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.sendall(holder.encode())
        idle_since = session.idle_since
        if idle_since and time.monotonic() - idle_since > LEASE_SECONDS:
            release(session)
