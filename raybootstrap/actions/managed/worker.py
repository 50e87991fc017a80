"""A worker: serves the leader until the leader reports the job's end, or stops sending heartbeats."""

import queue
import threading
from collections.abc import Callable

from raybootstrap.actions.lifecycle import containers
from raybootstrap.actions.lifecycle.down import stop_nodes
from raybootstrap.actions.managed.lifeline import cause_of_loss
from raybootstrap.actions.managed.verdict import SILENCE_SECONDS, Ending, Verdict
from raybootstrap.core.findings import Finding, error
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.results import Result
from raybootstrap.onhost.rpc.connection import Connection
from raybootstrap.transport.peers import PeerFleet, Peers


class Worker:
    def __init__(
        self,
        peers: Peers,
        own_name: str,
        leader: str,
        emit: Emit,
        signal_ranks: Callable[[int], None] = lambda number: None,
    ) -> None:
        self._peers, self._own_name, self._leader, self._emit = peers, own_name, leader, emit
        self._endings: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._joined = threading.Event()
        self._terminating = False
        self._signal_ranks = signal_ranks
        self._unreported_signals: list[int] = []

    def listen(self, port: int, caller: str | None) -> int:
        return self._peers.serve(self._own_name, port, caller, self._hold_lifeline)

    def run(self, wait: float) -> Result:
        self._emit(Note(f"{self._own_name} waits for the head, {self._leader}, whose log has the job's output."))
        try:
            return self._endings.get(timeout=wait)
        except queue.Empty:
            if self._joined.is_set():
                return self._endings.get()
        message = f"The head had not called after {wait:g} s."
        return Result(findings=(error("host-missing", [self._leader], message, "See its log, or raise --wait."),))

    def terminate(self) -> None:
        """Handles SIGTERM. The leader is told, and stops the job on all hosts together."""
        self._terminating = True
        if not self._joined.is_set():
            stopped = error("job-stopped", [], "SIGTERM came before the job began.", "")
            self._endings.put(Ending(status=143, findings=(stopped,)))

    def pass_on(self, number: int) -> None:
        """Gives this host's ranks a signal that came here. The leader is told, for its log."""
        self._unreported_signals.append(number)
        self._signal_ranks(number)

    def announce(self, verdict: Verdict) -> None:
        if not verdict.status:
            self._emit(Note("The job has succeeded."))

    def _hold_lifeline(self, connection: Connection) -> None:
        self._joined.set()
        connection.settimeout(SILENCE_SECONDS)
        try:
            while "status" not in (message := connection.receive_json()):
                if "signal" in message:
                    self._signal_ranks(message["signal"])
                else:
                    signals = [self._unreported_signals.pop(0) for _ in range(len(self._unreported_signals))]
                    connection.send_json({"terminating": self._terminating, "signals": signals})
        except OSError as problem:
            cause = cause_of_loss(problem)
            lost = error("host-lost", [self._leader], f"The head, {self._leader}, died: {cause}.", "See its log.")
            self._endings.put(Result(findings=(lost,)))
        else:
            findings = (error("job-failed", [], message["reason"], ""),) if message["status"] else ()
            self._endings.put(Ending(status=message["status"], findings=findings))


def clean_up(peers: Peers, own_name: str) -> list[Finding]:
    """Stops Ray on this host. Each host does so itself, whatever has become of the rest."""
    peers.close()
    with PeerFleet(peers, own_name) as fleet:
        stopped = stop_nodes(fleet, [own_name], lambda event: None, is_locked=False)
        return [*stopped.findings, *containers.remove(fleet, [own_name]).findings]
