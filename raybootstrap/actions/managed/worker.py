"""A worker container: serves the head until the head says that the job is over, or falls silent."""

import queue
import socket
import threading

from raybootstrap.actions.managed.verdict import SILENCE_SECONDS, Ending, Verdict
from raybootstrap.core.findings import error
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.results import Result
from raybootstrap.transport.peers import Peers, receive, send


class Worker:
    def __init__(self, peers: Peers, own_name: str, emit: Emit) -> None:
        self._peers, self._own_name, self._emit = peers, own_name, emit
        self._head = peers.inventory.head
        self._endings: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._joined = threading.Event()
        self._terminating = False

    def run(self, wait: float) -> Result:
        self._emit(Note(f"{self._own_name} waits for the head, {self._head}, whose log has the job's output."))
        self._peers.serve(self._own_name, self._hold_lifeline)
        try:
            return self._endings.get(timeout=wait)
        except queue.Empty:
            if self._joined.is_set():
                return self._endings.get()
        message = f"The head had not called after {wait:g} s."
        return Result(findings=(error("host-missing", [self._head], message, "See its log, or raise --wait."),))

    def terminate(self) -> None:
        """The head is told, and stops the job on all hosts together."""
        self._terminating = True
        if not self._joined.is_set():
            stopped = error("job-stopped", [], "SIGTERM came before the job began.", "")
            self._endings.put(Ending(status=143, findings=(stopped,)))

    def announce(self, verdict: Verdict) -> None:
        if not verdict.status:
            self._emit(Note("The job has succeeded."))

    def _hold_lifeline(self, connection: socket.socket) -> None:
        self._joined.set()
        connection.settimeout(SILENCE_SECONDS)
        try:
            while "status" not in (message := receive(connection)):
                send(connection, terminating=self._terminating)
        except OSError as problem:
            cause = f"it was silent for {SILENCE_SECONDS} s" if isinstance(problem, TimeoutError) else problem
            lost = error("host-lost", [self._head], f"The head, {self._head}, died: {cause}.", "See its log.")
            self._endings.put(Result(findings=(lost,)))
        else:
            findings = (error("job-failed", [], message["reason"], ""),) if message["status"] else ()
            self._endings.put(Ending(status=message["status"], findings=findings))
