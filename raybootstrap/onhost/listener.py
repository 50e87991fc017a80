"""Ports that peers dial to test a network, or to fetch a job's files. They close with the session.

A peer sends our ticket and a verb on one line. We answer with our nonce, the address that we saw, and our
clock; then the verb's bytes follow. The peer hangs up first, so that no port of ours is left in TIME_WAIT.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import socket
import time

from raybootstrap.onhost.session import Json, Session

PATIENCE_SECONDS = 30
# Several full packets, even with jumbo frames.
BULK = bytes(1 << 15)
PIECE_BYTES = 1 << 20


class Listener:
    def __init__(self) -> None:
        self.ticket, self.nonce = os.urandom(16).hex(), os.urandom(16).hex()
        self.offer = b""
        self.servers: dict[int, socket.socket] = {}

    def listen(self, address: str, port: int = 0) -> int:
        server = socket.create_server((address, port), backlog=1024)
        port = int(server.getsockname()[1])
        self.servers[port] = server
        _thread.start_new_thread(self._accept, (server,))
        return port

    def _accept(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, (peer, _) = server.accept()
                # Unlike `threading`, this does not wait for the thread to start: there may be hundreds.
                _thread.start_new_thread(self._answer, (connection, peer))

    def _answer(self, connection: socket.socket, peer: str) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(PATIENCE_SECONDS)
            ticket, _, verb = connection.recv(128).strip().partition(b" ")
            if ticket != self.ticket.encode():
                return
            connection.sendall(f"{self.nonce} {peer} {time.time()}\n".encode())
            if verb == b"download":
                # In pieces, so that the time-out applies to a stall and not to the whole transfer.
                for start in range(0, len(self.offer), PIECE_BYTES):
                    connection.sendall(self.offer[start : start + PIECE_BYTES])
                return
            # Only once asked, or it might share a packet with the greeting, and stall that too.
            if connection.recv(1):
                deadline = time.monotonic() + PATIENCE_SECONDS * (verb == b"flood")
                connection.sendall(BULK)
                while time.monotonic() < deadline:
                    connection.sendall(BULK * 8)
                connection.recv(1)


def open_listener(session: Session, address: str = "0.0.0.0", offer: bytes = b"") -> Json:
    listener = session.listener = session.listener or Listener()
    listener.offer = offer
    return {"port": listener.listen(address), "ticket": listener.ticket, "nonce": listener.nonce}


def hold_ports(session: Session, ports: list[int]) -> list[int]:
    """Returns those that we got. No other may be dialled: a stray connection can break what listens there."""
    assert session.listener
    for port in ports:
        with contextlib.suppress(OSError):
            session.listener.listen("0.0.0.0", port)
    return [port for port in ports if port in session.listener.servers]


def close_ports(session: Session) -> None:
    while session.listener and session.listener.servers:
        with session.listener.servers.popitem()[1] as server:
            server.shutdown(socket.SHUT_RDWR)
