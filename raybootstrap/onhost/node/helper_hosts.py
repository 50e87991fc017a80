"""Asks hosts from the head, through a helper on each. It needs no control machine, no SSH and no Ray."""

from __future__ import annotations

import itertools
import queue
import socket
import threading
import time
from concurrent.futures import Future
from typing import Mapping

from raybootstrap.core.cluster.messages import StartHelper
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.node import helper
from raybootstrap.onhost.rpc.connection import Connection
from raybootstrap.onhost.rpc.hosts import Hosts, in_background
from raybootstrap.onhost.rpc.server import Reply, Request, problem_of
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

# The host's service may be restarting.
SERVICE_SECONDS, RETRY_SECONDS = 20, 0.25
# A connection outlasts any cut that the job does. TCP tries again only after as long as the cut has lasted, or 120 s.
LONGEST_BACKOFF_SECONDS, MARGIN_SECONDS, LEAST_SILENCE_SECONDS = 120, 15, 45


class HelperHosts(Hosts):
    """A helper starts at the first call to its host, and again at the next call if it has ended."""

    def __init__(self, node: NodeRecord, job: str | None, addresses: Mapping[str, str], lost_after: float = 0) -> None:
        """The hosts run the code that was staged for `job`, which outlasts a cut of `lost_after` seconds."""
        self._node = node
        silence = lost_after + min(lost_after, LONGEST_BACKOFF_SECONDS) + MARGIN_SECONDS
        self._start = StartHelper(job, max(LEAST_SILENCE_SECONDS, silence))
        self._links = {host: _Link(node, self._start, address) for host, address in addresses.items()}

    @classmethod
    def on_this_host(cls, node: NodeRecord, job: str | None) -> HelperHosts:
        """For work that could hang or harm the caller's own process."""
        return cls(node, job, {node["name"]: node["address"]})

    def add(self, host: str, address: str) -> None:
        """Gives the host a new helper, in place of any that it had."""
        if host in self._links:
            self._links[host].close()
        self._links[host] = _Link(self._node, self._start, address)

    def __enter__(self) -> HelperHosts:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()

    def note_call(self, host: str, request: Request, failure: Failure | None, seconds: float) -> None:
        # A job makes several calls a second for as long as it runs, which would fill the controller's log.
        if failure:
            super().note_call(host, request, failure, seconds)

    def exchange(self, host: str, request: Request, seconds: float) -> Reply:
        try:
            return self._links[host].calls().ask(request, seconds)
        except (OSError, Refusal) as problem:
            if isinstance(problem, Refusal) and problem.code == "internal-error":
                return Reply(value=None, problem=problem_of(problem), ignored=[])
            message = f"The head can't reach it: {problem}."
            raise Failure(error("host-unreachable", [host], message, "Check that it is up.")) from None


def why_own_helper_failed(node: NodeRecord, failure: Failure) -> str:
    """Says it as a clause. A helper on the caller's own host that does not answer is no lost host."""
    if failure.has("host-unreachable"):
        return f"it crashed or took too long; see {node['temp_dir']}/service.log on {node['name']}"
    return failure.findings[0].message.rpartition("\n")[2].rstrip(".")


class _Link:
    """Keeps one helper running on one host."""

    def __init__(self, node: NodeRecord, start: StartHelper, address: str) -> None:
        self._node, self._start, self._address = node, start, address
        # Calls that come while a helper starts share that start, and its failure.
        self._latest: Future[_Calls] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def calls(self) -> _Calls:
        with self._lock:
            if not self._is_closed and (not self._latest or _has_ended(self._latest)):
                self._latest = in_background(self._connect)
            latest = self._latest
        calls = latest.result() if latest and not self._is_closed else None
        # It may have been closed while the helper started.
        if not calls or self._is_closed:
            raise ConnectionError("its helper has been ended")
        return calls

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._latest:
            self._latest.add_done_callback(_hang_up)

    def _connect(self) -> _Calls:
        return _Calls(
            helper.shake_hands(self._node, self._start_helper(), self._start.silence_seconds, is_helper=False)
        )

    def _start_helper(self) -> socket.socket:
        deadline = time.monotonic() + SERVICE_SECONDS
        while True:
            try:
                return ServiceClient.start_helper(self._node, self._address, self._start, SERVICE_SECONDS)
            except Unanswered:
                if self._is_closed or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_SECONDS)


def _has_ended(start: Future[_Calls]) -> bool:
    return start.done() and (bool(start.exception()) or not start.result().is_open)


def _hang_up(start: Future[_Calls]) -> None:
    if not start.exception():
        start.result().close()


class _Calls:
    """The calls of several threads on one connection. Each has a number, since replies come in any order."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._numbers = connection, itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply | None]] = {}
        self.is_open = True
        Task(self._hand_out_replies)

    def ask(self, request: Request, seconds: float) -> Reply:
        """Raises OSError if no reply comes."""
        number = next(self._numbers)
        replies = self._waiting[number] = queue.SimpleQueue()
        try:
            self._connection.send_json({"number": number, "request": request})
            if reply := replies.get(timeout=seconds):
                return reply
            raise ConnectionError("the connection to its helper ended")
        except queue.Empty:
            raise TimeoutError(f"it did not answer within {seconds:.0f} s") from None
        finally:
            del self._waiting[number]

    def close(self) -> None:
        self.is_open = False
        self._connection.close()

    def _hand_out_replies(self) -> None:
        with ignoring(OSError, because="every call that waits fails with that"):
            while True:
                answer = self._connection.receive_json(helper.MOST_FRAME_BYTES)
                if replies := self._waiting.get(answer["number"]):
                    replies.put(answer["reply"])
        # Closed first, so that a call which comes after these fails as it is sent.
        self.close()
        for replies in list(self._waiting.values()):
            replies.put(None)
