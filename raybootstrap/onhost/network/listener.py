"""Ports that peers dial to test a network. They close with the session.

A peer opens with GREET or FLOOD, and a proof that it has the listener's key. To a greeting we answer with our own
proof, the address that we saw and our clock, and then with BULK. The peer hangs up first, so that no port of ours is
left in TIME_WAIT. There is no TLS: nothing here is worth hiding, and 128 hosts make 32,000 of these connections.
"""

from __future__ import annotations

import _thread
import contextlib
import hashlib
import hmac
import itertools
import os
import select
import socket
import time
from typing import Iterator, TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.frames import pack_json
from raybootstrap.onhost.rpc.session import Session, operation

Talk = Iterator[None]
GREET, FLOOD = b"g", b"f"
NONCE_BYTES, PROOF_BYTES = 16, 32
# Its kind, a nonce, a proof, and a newline, by which a server that reads lines gives itself away at once.
OPENING_BYTES = 1 + NONCE_BYTES + PROOF_BYTES + 1
OPENING_SECONDS, PATIENCE_SECONDS = 10, 30
# More than a full packet, even with jumbo frames, and less than a new socket's buffer.
BULK = bytes(10_000)


class Credentials(TypedDict):
    """What a peer needs to dial a listener, and to know it from a stranger."""

    port: int
    key: str


def opening(key: str, kind: bytes) -> bytes:
    start = kind + os.urandom(NONCE_BYTES)
    return start + proof(key, start) + b"\n"


def proof(key: str, message: bytes) -> bytes:
    """A caller signs the start of its opening, and the listener all of it."""
    return hmac.new(key.encode(), message, hashlib.sha256).digest()


class Listener:
    """Answers peers in the network test.

    One thread answers every greeting, since hundreds of peers may dial at once.
    """

    def __init__(self) -> None:
        self.key = os.urandom(16).hex()
        self.servers: dict[int, socket.socket] = {}
        self._poller = select.epoll()
        self._waiting: dict[int, Talk] = {}
        # When each caller that has said nothing yet was accepted, the earliest first.
        self._silent: dict[socket.socket, float] = {}
        _thread.start_new_thread(self._serve, ())

    def listen(self, address: str) -> int:
        server = socket.create_server((address, 0), backlog=1024)
        server.setblocking(False)
        port = int(server.getsockname()[1])
        self.servers[port] = server
        self._watch(server, self._accept(server))
        return port

    def _watch(self, connection: socket.socket, talk: Talk) -> None:
        self._waiting[connection.fileno()] = talk
        self._poller.register(connection, select.EPOLLIN)

    def _serve(self) -> None:
        while True:
            for descriptor, _ in self._poller.poll(1 if self._silent else -1):
                # A socket leaves the poller by being closed.
                with contextlib.suppress(StopIteration), ignoring(OSError, because="the peer judges its own dial"):
                    next(self._waiting[descriptor])
            self._drop_the_silent()

    def _drop_the_silent(self) -> None:
        accepted_before = time.monotonic() - OPENING_SECONDS
        for connection in list(itertools.takewhile(lambda one: self._silent[one] < accepted_before, self._silent)):
            del self._silent[connection]
            connection.close()

    def _accept(self, server: socket.socket) -> Talk:
        while True:
            with contextlib.suppress(BlockingIOError), ignoring(OSError, because="the peer judges its own dial"):
                while True:
                    connection, (peer, _) = server.accept()
                    self._silent[connection] = time.monotonic()
                    self._watch(connection, self._answer(connection, peer))
            yield

    def _answer(self, connection: socket.socket, peer: str) -> Talk:
        """Goes on each time that the peer has sent something."""
        with connection:
            del self._silent[connection]
            connection.setblocking(False)
            said = connection.recv(OPENING_BYTES)
            start, its_proof = said[: 1 + NONCE_BYTES], said[1 + NONCE_BYTES : -1]
            if not hmac.compare_digest(its_proof, proof(self.key, start)):
                return
            if said.startswith(FLOOD):
                self._poller.unregister(connection)
                _thread.start_new_thread(self._flood, (connection.dup(),))
                return
            connection.send(proof(self.key, said) + pack_json({"seen_as": peer, "clock": time.time()}))
            yield
            # Only once asked, or it might share a packet with the greeting, and stall that too.
            if connection.recv(1):
                connection.send(BULK)
                yield

    def _flood(self, connection: socket.socket) -> None:
        with connection, ignoring(OSError, because="the peer has had enough, or will see that it stalled"):
            connection.settimeout(PATIENCE_SECONDS)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while time.monotonic() < deadline:
                connection.sendall(bytes(1 << 18))


@operation()
def open_listener(session: Session) -> Credentials:
    listener = session.state(Listener)
    return Credentials(port=listener.listen("0.0.0.0"), key=listener.key)


@operation()
def hold_ports(session: Session, *, ports: list[int]) -> list[int]:
    """Returns those that we got. No other may be dialled: a stray connection can break what listens there."""
    servers = session.state(Listener).servers
    for port in ports:
        with ignoring(OSError, because="a port that is taken is left out"):
            # The kernel completes the handshakes, and nothing more is asked of these.
            servers[port] = socket.create_server(("0.0.0.0", port), backlog=1024)
    return [port for port in ports if port in servers]


@operation()
def close_ports(session: Session) -> None:
    servers = session.state(Listener).servers
    while servers:
        servers.popitem()[1].close()
