"""A port that peers dial to test a network, or to fetch a job's files. It closes with the session."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time

from raybootstrap.onhost.session import Json, Session

PATIENCE_SECONDS = 30


class Listener:
    """A peer sends the ticket and a verb; we answer with our nonce and the address we saw."""

    def __init__(self, address: str) -> None:
        self.socket = socket.create_server((address, 0), backlog=1024)
        self.ticket, self.nonce = os.urandom(16).hex(), os.urandom(16).hex()
        self.offer = b""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            connection, (peer, _) = self.socket.accept()
            threading.Thread(target=self._answer, args=(connection, peer), daemon=True).start()

    def _answer(self, connection: socket.socket, peer: str) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(PATIENCE_SECONDS)
            ticket, _, verb = connection.makefile("rb").readline(128).strip().partition(b" ")
            if ticket != self.ticket.encode():
                return
            connection.sendall(f"{self.nonce} {peer}\n".encode())
            if verb == b"download":
                _send_all(connection, self.offer)
            deadline, filler = time.monotonic() + PATIENCE_SECONDS, bytes(1 << 20 if verb == b"flood" else 0)
            while filler and time.monotonic() < deadline:
                connection.sendall(filler)


def open_listener(session: Session, address: str = "0.0.0.0", offer: bytes = b"") -> Json:
    listener = session.listener = session.listener or Listener(address)
    listener.offer = offer
    return {"port": listener.socket.getsockname()[1], "ticket": listener.ticket, "nonce": listener.nonce}


def _send_all(connection: socket.socket, content: bytes) -> None:
    """In pieces, so that the time-out applies to a stall and not to the whole transfer."""
    for start in range(0, len(content), 1 << 20):
        connection.sendall(content[start : start + (1 << 20)])
