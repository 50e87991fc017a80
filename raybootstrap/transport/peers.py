"""Between the hosts of a scheduler's job, with no SSH.

The leader dials each host, so Ray's token goes only where the job's own names lead. The streams are TLS, with keys that
each end derives from the job's secret.
"""

import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error
from raybootstrap.model.events import Emit
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.rpc.connection import BUFFER_BYTES, Connection, Key, WrongKey, dial, serve
from raybootstrap.onhost.rpc.frames import BadFrame
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.transport import keys
from raybootstrap.transport.bootstrap import SHELL_SCRIPT
from raybootstrap.transport.fleet import Fleet
from raybootstrap.transport.stream import Channel, Stream, open_local

HANDSHAKE_SECONDS = 5
SHELL, LIFELINE = "shell", "lifeline"
CLOSED = "the connection was closed"


class Peers:
    def __init__(
        self, inventory: Inventory, secret: str, ports: Mapping[str, int], env: dict[str, str] | None, noun: str
    ) -> None:
        """`env` is for the shells that start here. `noun` is the scheduler's word for a host."""
        self.inventory, self.ports, self.env, self.noun = inventory, ports, env, noun
        self._addresses = {host.name: host.hostname for host in inventory.hosts}
        self._shells: set[Connection] = set()
        self._secret, self._is_closed = secret, False
        self._keys: dict[str, Key] = {}

    @classmethod
    def of_allocation(cls, inventory: Inventory) -> "Peers":
        assert inventory.allocation
        return cls(inventory, inventory.allocation.key, inventory.allocation.ports, None, "node")

    def dial(self, worker: str, purpose: str) -> Connection:
        # Workers listen on IPv4 alone.
        address = socket.gethostbyname(self._addresses[worker]), self.ports[worker]
        try:
            connection = dial(address, self._key_of(worker), HANDSHAKE_SECONDS)
        except WrongKey:
            raise ConnectionError("what answers there is not that host of this job") from None
        except BadFrame:
            raise ConnectionError(CLOSED) from None
        try:
            connection.send_json(purpose)
        except OSError:
            connection.close()
            raise
        return connection

    def serve(self, own_name: str, port: int, caller: str | None, on_lifeline: Callable[[Connection], None]) -> int:
        """Returns at once, with its port. Where the secret can be guessed, `caller` is the one name to answer."""
        server, key = socket.create_server(("", port)), self._key_of(own_name)

        def admits(address: str) -> bool:
            return not caller or address in socket.gethostbyname_ex(caller)[2]

        def answer(connection: Connection) -> None:
            connection.settimeout(HANDSHAKE_SECONDS)
            if connection.receive_json() == LIFELINE:
                on_lifeline(connection)
            else:
                self._run_shell(connection)

        in_background(lambda: serve(server, key, answer, handshake_seconds=HANDSHAKE_SECONDS, admits=admits))
        return int(server.getsockname()[1])

    def close(self) -> None:
        """Hangs up on every agent, and starts no more.

        An agent would wait for ever on a head that died in silence, and a late one must not start Ray again.
        """
        self._is_closed = True
        for connection in list(self._shells):
            connection.close()

    def _run_shell(self, connection: Connection) -> None:
        self._shells.add(connection)
        if not self._is_closed:
            connection.settimeout(None)
            # A scheduler may send SIGTERM to every process. The agent outlives it, and the shell's end would hang up.
            command = ["/bin/sh", "-c", f"trap : TERM; {SHELL_SCRIPT}"]
            ours, its = socket.socketpair()
            with its:
                ends = its.fileno()
                shell = subprocess.Popen(command, stdin=ends, stdout=ends, env=self.env, start_new_session=True)
            with ours:
                requests = in_background(lambda: _pass_on(connection, ours, lambda: ours.shutdown(socket.SHUT_RDWR)))
                _pass_on(ours, connection, connection.close)
                requests.result()
            shell.wait()
        self._shells.discard(connection)

    def _key_of(self, worker: str) -> Key:
        """Returns a worker's key. Each has its own, so that one at a mistaken address does not pass for another."""
        if worker not in self._keys:
            self._keys[worker] = Key(keys.derived_key(f"{self._secret} {worker}"), "peer")
        return self._keys[worker]


def _pass_on(source: Channel, target: Channel, hang_up: Callable[[], None]) -> None:
    with ignoring(OSError, because="the leader reports a stream that has ended"):
        try:
            while data := source.recv(BUFFER_BYTES):
                target.sendall(data)
        finally:
            hang_up()


class PeerFleet(Fleet):
    """The same fleet as over SSH; only the streams differ."""

    def __init__(self, peers: Peers, own_name: str | None, emit: Emit = lambda event: None) -> None:
        """The host called `own_name` is this machine."""
        super().__init__(peers.inventory, emit=emit)
        self._peers, self._own_name = peers, own_name

    def own_python(self, host: Host) -> str | None:
        return None if self.inventory.image else sys.executable

    def open_stream(self, host: Host) -> Stream:
        if host.name == self._own_name:
            return open_local(self._peers.env)
        try:
            connection = self._peers.dial(host.name, SHELL)
        except OSError as problem:
            message = f"Its {self._peers.noun} can't be reached, at port {self._peers.ports[host.name]}: {problem}."
            remedy = "Check that the job still runs, and that no firewall is in the way."
            raise Failure(error("host-unreachable", [host.name], message, remedy)) from None
        connection.settimeout(None)
        return Stream(connection, connection.close, lambda: "")
