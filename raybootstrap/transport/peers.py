"""Between the hosts of a scheduler's job, with no SSH.

The leader dials each host, so Ray's token goes only where the job's own names lead. Each end proves that it has the
job's key before anything is said.
"""

import hashlib
import hmac
import json
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from raybootstrap.core.findings import Failure, error
from raybootstrap.model.events import Emit
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.transport.bootstrap import SHELL_COMMAND
from raybootstrap.transport.fleet import Fleet
from raybootstrap.transport.stream import Stream, hang_up, open_local

HANDSHAKE_SECONDS = 5
SHELL, LIFELINE = "shell", "lifeline"


def send(connection: socket.socket, **message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def receive(connection: socket.socket) -> dict[str, Any]:
    """Byte by byte, so that what follows the line is left for a shell."""
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := connection.recv(1)) or len(line) > 1 << 16:
            raise ConnectionError("the connection was closed")
        line += byte
    try:
        return dict(json.loads(line))
    except (TypeError, ValueError):
        raise ConnectionError("something else answers on that port") from None


class Peers:
    def __init__(
        self, inventory: Inventory, key: str, ports: Mapping[str, int], env: dict[str, str] | None, noun: str
    ) -> None:
        """`env` is for the shells that start here. `noun` is the scheduler's word for a host."""
        self.inventory, self.ports, self.env, self.noun = inventory, ports, env, noun
        self._addresses = {host.name: host.hostname for host in inventory.hosts}
        self._shells: set[socket.socket] = set()
        self._key, self._is_closed = key.encode(), False

    @classmethod
    def of_allocation(cls, inventory: Inventory) -> "Peers":
        assert inventory.allocation
        return cls(inventory, inventory.allocation.key, inventory.allocation.ports, None, "node")

    def dial(self, worker: str, purpose: str) -> socket.socket:
        connection = socket.socket()
        try:
            connection.settimeout(HANDSHAKE_SECONDS)
            connection.connect((self._addresses[worker], self.ports[worker]))
            send(connection, challenge=(challenge := secrets.token_hex(16)))
            answer = receive(connection)
            if not self._is_proof(answer, worker, challenge):
                raise ConnectionError("what answers there is not that host of this job")
            send(connection, proof=self._proof("head", answer.get("challenge")), purpose=purpose)
        except OSError:
            connection.close()
            raise
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def serve(self, own_name: str, port: int, caller: str | None, on_lifeline: Callable[[socket.socket], None]) -> int:
        """Returns at once, with its port. Where the key is no secret, `caller` is the one name to answer."""
        server = socket.create_server(("", port))

        def answer(connection: socket.socket, address: str) -> None:
            with connection:
                if not caller or address in socket.gethostbyname_ex(caller)[2]:
                    self._answer(connection, own_name, on_lifeline)

        def accept() -> None:
            while True:
                connection, (address, _) = server.accept()
                in_background(partial(answer, connection, address))

        in_background(accept)
        return int(server.getsockname()[1])

    def close(self) -> None:
        """An agent would wait for ever on a head that died in silence. Nor may a late one start Ray again."""
        self._is_closed = True
        for connection in list(self._shells):
            hang_up(connection)

    def _answer(self, connection: socket.socket, own_name: str, on_lifeline: Callable[[socket.socket], None]) -> None:
        connection.settimeout(HANDSHAKE_SECONDS)
        challenge = secrets.token_hex(16)
        send(connection, proof=self._proof(own_name, receive(connection).get("challenge")), challenge=challenge)
        request = receive(connection)
        if not self._is_proof(request, "head", challenge):
            return
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if request["purpose"] == LIFELINE:
            on_lifeline(connection)
            return
        self._shells.add(connection)
        if not self._is_closed:
            ends = connection.fileno()
            subprocess.run(SHELL_COMMAND, stdin=ends, stdout=ends, env=self.env, start_new_session=True)
        self._shells.discard(connection)

    def _proof(self, role: str, challenge: object) -> str:
        return hmac.new(self._key, f"{role} {challenge}".encode(), hashlib.sha256).hexdigest()

    def _is_proof(self, message: dict[str, Any], role: str, challenge: str) -> bool:
        return hmac.compare_digest(str(message.get("proof")).encode(), self._proof(role, challenge).encode())


class PeerFleet(Fleet):
    """The same fleet as over SSH; only the streams differ."""

    def __init__(self, peers: Peers, own_name: str | None, emit: Emit = lambda event: None) -> None:
        """The host called `own_name` is this machine."""
        super().__init__(peers.inventory, emit=emit)
        self._peers, self._own_name = peers, own_name

    def own_python(self, host: Host) -> str | None:
        return sys.executable

    def open_stream(self, host: Host) -> Stream:
        if host.name == self._own_name:
            return open_local(self._peers.env)
        try:
            connection = self._peers.dial(host.name, SHELL)
        except OSError as problem:
            message = f"Its {self._peers.noun} can't be reached, at port {self._peers.ports[host.name]}: {problem}."
            remedy = "Check that the job still runs, and that no firewall is in the way."
            raise Failure(error("host-unreachable", [host.name], message, remedy)) from None
        return Stream(connection, lambda: hang_up(connection), lambda: "")
