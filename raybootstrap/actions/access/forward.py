"""`forward`: a tunnel from this machine's loopback to a host's."""

import contextlib
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from raybootstrap.core.debug import ignoring, note
from raybootstrap.core.findings import Failure, bad_usage, error
from raybootstrap.core.host_ranges import fold
from raybootstrap.model.events import Emit, Note
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.shell.tunnel import Tunnel, to_port
from raybootstrap.onhost.system.callers import is_another_users
from raybootstrap.transport.fleet import Fleet
from raybootstrap.transport.stream import hang_up


class Forward(NamedTuple):
    host: str
    remote_port: int
    port: int
    ended: Future[None]

    def wait(self) -> None:
        await_end(self.host, self.ended)


@contextlib.contextmanager
def open_forward(fleet: Fleet, target: str, port: int | None, emit: Emit) -> Iterator[Forward]:
    host, _, number = target.rpartition(":")
    if host not in fleet.hosts or not number.isdecimal() or not 0 < int(number[:6]) < 65536:
        raise bad_usage(f"{target} is not HOST:PORT.", f"The hosts are {fold(fleet.hosts)}.")
    with listening(int(number) if port is None else port) as server:
        if not fleet.call(host, to_port, port=int(number)):
            emit(Note(f"Nothing listens at port {number} on the loopback of {host} yet."))
        with carrying(fleet, host, server) as ended:
            yield Forward(host, int(number), server.getsockname()[1], ended)


@contextlib.contextmanager
def listening(port: int, or_any: bool = False) -> Iterator[socket.socket]:
    try:
        server = socket.create_server(("127.0.0.1", port))
    except OSError as problem:
        if not or_any:
            message = f"Port {port} can't be used on this machine: {problem.strerror}."
            raise bad_usage(message, "Choose another with --port; 0 takes any that is free.") from None
        server = socket.create_server(("127.0.0.1", 0))
    try:
        yield server
    finally:
        hang_up(server)


@contextlib.contextmanager
def carrying(fleet: Fleet, host: str, server: socket.socket) -> Iterator[Future[None]]:
    """Carries the server's connections to the host, while the context is open.

    The host must just have been asked for a tunnel.
    """

    def accept() -> None:
        while True:
            connection = server.accept()[0]
            if _is_welcome(connection):
                tunnel.carry(connection)
            else:
                connection.close()

    with contextlib.closing(fleet.logins.agent(host)) as agent:
        tunnel = Tunnel(agent.read, agent.write)
        in_background(accept)
        yield in_background(tunnel.run)


def _is_welcome(connection: socket.socket) -> bool:
    with ignoring(OSError, because="the caller has hung up"):
        if not is_another_users(connection):
            return True
        note("a connection of another user was refused")
    return False


def await_end(host: str, ended: Future[None]) -> None:
    ended.exception()
    raise Failure(error("host-unreachable", [host], "The tunnel's connection ended.", "Run it again."))
