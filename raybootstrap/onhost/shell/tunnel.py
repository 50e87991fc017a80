"""Carries TCP connections over one stream, so that sshd need not allow forwarding. Both ends run this."""

from __future__ import annotations

import itertools
import socket
import struct
import threading
from functools import partial
from typing import IO, Callable

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.frames import BadFrame, pack_frame, read_frame
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.files import write_and_flush

OPEN, DATA, CLOSE = b"o", b"d", b"c"
# Each frame starts with its connection's number.
NUMBER = struct.Struct("!I")


class Tunnel:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """`read` returns fewer bytes than asked only at the end."""
        self._read, self._write = read, write
        self._turn, self._numbers = threading.Lock(), itertools.count()
        self._connections: dict[int, socket.socket] = {}

    def carry(self, connection: socket.socket) -> None:
        number = next(self._numbers)
        self._connections[number] = connection
        self._send(number, OPEN)
        threading.Thread(target=self._pump, args=(number, connection), daemon=True).start()

    def run(self, destination: tuple[str, int] | None = None) -> None:
        """Passes frames to their connections until the stream ends. Only the far end has a destination."""
        while True:
            try:
                kind, payload = read_frame(self._read, (OPEN, DATA, CLOSE))
            except BadFrame:
                return
            (number,), data = NUMBER.unpack_from(payload), memoryview(payload)[NUMBER.size :]
            try:
                if kind == OPEN and destination:
                    connection = self._connections[number] = socket.create_connection(destination)
                    threading.Thread(target=self._pump, args=(number, connection), daemon=True).start()
                elif kind == CLOSE:
                    with ignoring(OSError, because="one end of a connection has gone"):
                        self._connections.pop(number).shutdown(socket.SHUT_WR)
                else:
                    self._connections[number].sendall(data)
            except (OSError, KeyError):
                if kind == OPEN:
                    self._send(number, CLOSE)

    def _pump(self, number: int, connection: socket.socket) -> None:
        with ignoring(OSError, because="one end of a connection has gone"):
            while data := connection.recv(1 << 15):
                self._send(number, DATA, data)
        with ignoring(OSError, because="one end of a connection has gone"):
            self._send(number, CLOSE)

    def _send(self, number: int, kind: bytes, data: bytes = b"") -> None:
        with self._turn:
            self._write(pack_frame(kind, NUMBER.pack(number), data))


@operation()
def to_dashboard(session: Session) -> None:
    node = node_state.require(session)
    _lead_to(session, (node["dashboard_host"], node["ports"]["dashboard"]))


@operation()
def to_port(session: Session, *, port: int) -> bool:
    """Opens a tunnel to a port on loopback, and returns whether anything listens there yet."""
    _lead_to(session, ("localhost", port))
    with ignoring(OSError, because="the caller says so"), socket.create_connection(("localhost", port), 2):
        return True
    return False


def _lead_to(session: Session, destination: tuple[str, int]) -> None:
    def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
        Tunnel(requests.read, partial(write_and_flush, replies)).run(destination)

    session.takeover = serve
