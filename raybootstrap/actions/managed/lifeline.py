"""The heartbeat connection between the leader and one worker, by which each detects the other's death."""

import socket
import threading
import time
from collections.abc import Callable

from raybootstrap.actions.managed.verdict import HEARTBEAT_SECONDS, SILENCE_SECONDS, Verdict
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Finding, error
from raybootstrap.onhost.rpc.connection import Connection
from raybootstrap.onhost.rpc.frames import BadFrame
from raybootstrap.transport.peers import CLOSED, LIFELINE, Peers


def cause_of_loss(problem: OSError) -> str:
    if isinstance(problem, TimeoutError):
        return f"it was silent for {SILENCE_SECONDS} s"
    return CLOSED if isinstance(problem, BadFrame) else str(problem)


class Lifeline:
    def __init__(self, peers: Peers, worker: str) -> None:
        self._peers, self.worker = peers, worker
        self._connection: Connection | None = None
        self._sending = threading.Lock()
        self.why_not_connected = "its name is still being looked up"
        self.last_heard = 0.0

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def hold(
        self, on_terminating: Callable[[], None], on_signal: Callable[[int], None], on_lost: Callable[[Finding], None]
    ) -> None:
        """Connects to the worker and exchanges heartbeats until it is lost. The callbacks get what it reports."""
        connection = self._connection = self._connect()
        connection.settimeout(SILENCE_SECONDS)
        try:
            while True:
                with self._sending:
                    connection.send_json({})
                reply = connection.receive_json()
                if reply["terminating"]:
                    on_terminating()
                for number in reply["signals"]:
                    on_signal(number)
                self.last_heard = time.monotonic()
                time.sleep(HEARTBEAT_SECONDS)
        except OSError as problem:
            on_lost(self.loss_finding(cause_of_loss(problem)))

    def loss_finding(self, cause: str) -> Finding:
        return error("host-lost", [self.worker], f"The {self._peers.noun} {self.worker} died: {cause}.", "See its log.")

    def pass_on(self, number: int) -> None:
        """Asks the worker to send a signal to its ranks."""
        with self._sending, ignoring(OSError, because="`hold` reports a worker that is lost"):
            if self._connection:
                self._connection.send_json({"signal": number})

    def announce(self, verdict: Verdict) -> None:
        with self._sending, ignoring(OSError, because="a worker that hears nothing more ends too"):
            if self._connection:
                self._connection.send_json(verdict._asdict())

    def _connect(self) -> Connection:
        while True:
            try:
                return self._peers.dial(self.worker, LIFELINE)
            except socket.gaierror:
                self.why_not_connected = "its name does not resolve"
            except OSError as problem:
                self.why_not_connected = f"port {self._peers.ports[self.worker]} there: {problem.strerror or problem}"
            time.sleep(0.5)
