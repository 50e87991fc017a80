"""Asks hosts from the head, through a helper on each. It needs no control machine, no SSH and no Ray."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from typing import Mapping

from raybootstrap.core.cluster.messages import HelperAddress, StartHelper
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.node import helper
from raybootstrap.onhost.rpc.connection import Connection, Key, dial
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.server import Reply, Request
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

START_SECONDS = 20
# A service that was killed is back within this time.
SERVICE_RESTART_SECONDS, RETRY_SECONDS = 3, 0.25


class HelperHosts(Hosts):
    """A helper starts at the first call to its host, and again at the next call if it has ended."""

    def __init__(self, node: NodeRecord, job: str, addresses: Mapping[str, str]) -> None:
        """The hosts run the code that was staged for `job`."""
        self._node, self._job = node, job
        self._links = {host: _Link(node, job, address) for host, address in addresses.items()}

    def add(self, host: str, address: str) -> None:
        """Gives the host a new helper, in place of any that it had."""
        if host in self._links:
            self._links[host].close()
        self._links[host] = _Link(self._node, self._job, address)

    def __enter__(self) -> HelperHosts:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()

    def exchange(self, host: str, request: Request, seconds: float) -> Reply:
        try:
            return self._links[host].calls().ask(request, seconds)
        except (OSError, Refusal) as problem:
            message = f"The head can't reach it: {problem}."
            raise Failure(error("host-unreachable", [host], message, "Check that it is up.")) from None


class _Link:
    """Keeps one helper running on one host."""

    def __init__(self, node: NodeRecord, job: str, address: str) -> None:
        self._node, self._job, self._address = node, job, address
        self._calls: _Calls | None = None
        self._starting, self._is_closed = threading.Lock(), False

    def calls(self) -> _Calls:
        with self._starting:
            if not self._is_closed and not (self._calls and self._calls.is_open):
                started = self._start_helper()
                key = Key.of_cluster(self._node["temp_dir"], started.purpose)
                self._calls = _Calls(dial((self._address, started.port), key, START_SECONDS))
            if self._calls and not self._is_closed:
                return self._calls
        # It may have been closed while the helper started.
        self.close()
        raise ConnectionError("its helper has been ended")

    def close(self) -> None:
        self._is_closed = True
        if self._calls:
            self._calls.close()

    def _start_helper(self) -> HelperAddress:
        deadline = time.monotonic() + SERVICE_RESTART_SECONDS
        with contextlib.closing(ServiceClient(self._node, self._address)) as service:
            while True:
                try:
                    return service.call(StartHelper(self._job), START_SECONDS)
                except Unanswered:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(RETRY_SECONDS)


class _Calls:
    """The calls of several threads on one connection. Each has a number, since replies come in any order."""

    def __init__(self, connection: Connection) -> None:
        connection.settimeout(None)
        connection.fail_after_silence(helper.SILENCE_SECONDS)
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
