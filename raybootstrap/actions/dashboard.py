"""`dashboard`: a tunnel from this machine's loopback to Ray's dashboard."""

import contextlib
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from raybootstrap.actions import running
from raybootstrap.core.findings import Failure, bad_usage, error
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.rpc.tunnel import Tunnel, to_dashboard
from raybootstrap.onhost.system.files import state_root, write_private
from raybootstrap.transport.fleet import Fleet
from raybootstrap.transport.stream import hang_up

USUAL_PORT = 8265


class Dashboard(NamedTuple):
    url: str
    token_file: Path
    head: str
    ended: Future[None]

    def wait(self) -> None:
        self.ended.exception()
        raise Failure(error("host-unreachable", [self.head], "The tunnel's connection ended.", "Run it again."))


@contextlib.contextmanager
def open_dashboard(fleet: Fleet, port: int | None) -> Iterator[Dashboard]:
    running.look(fleet)
    head, token = fleet.inventory.head, fleet.ask_head(lifecycle.read_token)
    with contextlib.ExitStack() as stack:
        server = _listen(port)
        stack.callback(hang_up, server)
        port = server.getsockname()[1]
        token_file = state_root() / f"dashboard-{port}.token"
        write_private(token_file, token)
        stack.callback(token_file.unlink, missing_ok=True)
        fleet.ask_head(to_dashboard)
        agent = fleet.logins.agent(head)
        stack.callback(agent.close)
        tunnel = Tunnel(agent.read, agent.write)
        in_background(lambda: _accept(server, tunnel))
        yield Dashboard(f"http://127.0.0.1:{port}", token_file, head, in_background(tunnel.run))


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as problem:
        if port is None:
            return _listen(0)
        raise bad_usage(f"--port {port} can't be used: {problem.strerror}.", "Leave it out.") from None


def _accept(server: socket.socket, tunnel: Tunnel) -> None:
    while True:
        tunnel.carry(server.accept()[0])
