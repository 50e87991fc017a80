"""Between the containers of one job, with no SSH.

The head dials each worker by name, so the token goes only where the job's own names lead. A worker answers
only the address that the head's name has. Each proves that it belongs to this job before anything is said.
"""

import hashlib
import hmac
import json
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from raybootstrap.core.findings import Failure, error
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
    def __init__(self, inventory: Inventory, port: int, job_identity: str, env: dict[str, str]) -> None:
        self.inventory, self.port, self.env = inventory, port, env
        self._shells: list[socket.socket] = []
        self._key = f"{job_identity} {' '.join(inventory.names)}".encode()

    def dial(self, worker: str, purpose: str) -> socket.socket:
        connection = socket.socket()
        try:
            connection.settimeout(HANDSHAKE_SECONDS)
            connection.connect((worker, self.port))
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

    def serve(self, own_name: str, on_lifeline: Callable[[socket.socket], None]) -> None:
        """On a worker. Returns at once."""
        server = socket.create_server(("", self.port))

        def accept() -> None:
            while True:
                connection, (address, _) = server.accept()
                in_background(partial(self._answer, connection, address, own_name, on_lifeline))

        in_background(accept)

    def close(self) -> None:
        """An agent would wait for ever on a head that died in silence."""
        for connection in self._shells:
            hang_up(connection)

    def _answer(
        self, connection: socket.socket, address: str, own_name: str, on_lifeline: Callable[[socket.socket], None]
    ) -> None:
        with connection:
            if address not in socket.gethostbyname_ex(self.inventory.head)[2]:
                return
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
            else:
                self._shells.append(connection)
                ends = connection.fileno()
                subprocess.run(SHELL_COMMAND, stdin=ends, stdout=ends, env=self.env, start_new_session=True)

    def _proof(self, role: str, challenge: object) -> str:
        return hmac.new(self._key, f"{role} {challenge}".encode(), hashlib.sha256).hexdigest()

    def _is_proof(self, message: dict[str, Any], role: str, challenge: str) -> bool:
        return hmac.compare_digest(str(message.get("proof")).encode(), self._proof(role, challenge).encode())


class PeerFleet(Fleet):
    """The same fleet as over SSH; only the streams differ."""

    def __init__(self, peers: Peers, own_name: str) -> None:
        super().__init__(peers.inventory)
        self._peers, self._own_name = peers, own_name

    def own_python(self, host: Host) -> str | None:
        return sys.executable

    def open_stream(self, host: Host) -> Stream:
        if host.name == self._own_name:
            return open_local(self._peers.env)
        try:
            connection = self._peers.dial(host.name, SHELL)
        except OSError as problem:
            message = f"Its container can't be reached: {problem}."
            raise Failure(error("host-unreachable", [host.name], message, "See that container's log.")) from None
        return Stream(connection, lambda: hang_up(connection), lambda: "")
