"""Sends a request of `core.cluster.messages` to a host's service, and answers one there."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any, Callable, ClassVar, TypeVar

from raybootstrap.core import codec
from raybootstrap.core.cluster.messages import REQUESTS, Request, StartHelper
from raybootstrap.core.debug import note
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc.connection import Connection, Key, dial
from raybootstrap.onhost.rpc.server import problem_of
from raybootstrap.onhost.system.refusal import Refusal

R = TypeVar("R")
SECONDS = 10
# The service may be restarting, or the home may stall.
PATIENCE_SECONDS = 60
# A request that waits is answered this long before its caller would give up.
REPLY_MARGIN_SECONDS = 0.5
# A caller that has vanished must not keep its thread for ever.
IDLE_SECONDS = 120
REMEDY = "If the host is only busy, try again. Else `raybootstrap up` restarts that service."


class Unanswered(Refusal):
    """The service could not be reached, or had no answer in time. The request may have had its effect."""

    def __init__(self, why: str) -> None:
        super().__init__(f"raybootstrap's service did not answer: {why}", REMEDY)


class ServiceClient:
    """Threads may share it. It keeps its connections for the next request."""

    _of_heads: ClassVar[dict[tuple[str, str], ServiceClient]] = {}

    def __init__(self, node: NodeRecord, address: str) -> None:
        self._node, self._address = node, (address, port_of(node))
        self._idle: list[Connection] = []

    @classmethod
    def of_head(cls, node: NodeRecord) -> ServiceClient:
        return cls(node, node["head_address"].rpartition(":")[0])

    @classmethod
    def call_head(cls, node: NodeRecord, request: Request[R], seconds: float = SECONDS) -> R:
        """Keeps the connection. Whoever follows a log asks every second, and a TLS handshake costs far more."""
        head = node["temp_dir"], node["head_address"]
        if head not in cls._of_heads:
            cls._of_heads[head] = cls.of_head(node)
        return cls._of_heads[head].call(request, seconds)

    @classmethod
    def call_head_patiently(cls, node: NodeRecord, request: Request[R]) -> R:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return cls.call_head(node, request)
            except Unanswered:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def call(self, request: Request[R], seconds: float = SECONDS) -> R:
        """Raises Unanswered, or Refusal if the service could not do it."""
        message = {"kind": type(request).__name__, "request": codec.encode(request), "seconds": seconds}
        try:
            answer = self._exchange(message, seconds)
        except OSError as problem:
            raise Unanswered(str(problem) or "it timed out") from None
        if "problem" in answer:
            raise Refusal(**answer["problem"])
        if "reply" not in answer:
            raise Unanswered(f"it had no answer within {seconds:g} s")
        reply: R = codec.decode(request.reply_type(), answer["reply"])
        return reply

    @classmethod
    def start_helper(cls, node: NodeRecord, address: str, request: StartHelper, seconds: float) -> socket.socket:
        """Returns a socket whose other end is a new helper. It raises as `call` does."""
        with contextlib.closing(cls(node, address)) as client:
            client.call(request, seconds)
            return client._idle.pop().detach()

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _exchange(self, message: object, seconds: float) -> Any:
        if connection := self._take_idle():
            try:
                return self._exchange_on(connection, message, seconds)
            except ConnectionError as problem:
                note(f"a kept connection to a service had been closed: {problem}")
        return self._exchange_on(dial(self._address, key_of(self._node), seconds), message, seconds)

    def _exchange_on(self, connection: Connection, message: object, seconds: float) -> Any:
        try:
            connection.settimeout(seconds)
            connection.send_json(message)
            answer = connection.receive_json()
        except OSError:
            connection.close()
            raise
        if len(self._idle) < 2:
            self._idle.append(connection)
        else:
            connection.close()
        return answer

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def port_of(node: NodeRecord) -> int:
    return node["ports"]["client"] + 1


def key_of(node: NodeRecord) -> Key:
    return Key.of_cluster(node["temp_dir"], "service")


def listen(node: NodeRecord) -> socket.socket:
    return socket.create_server((node["address"], port_of(node)), backlog=4096)


def answer_requests(answer: Callable[[Request[Any], float], Any], connection: Connection) -> None:
    """`answer` is also told how long it may wait, and raises Unanswered after that."""
    connection.settimeout(IDLE_SECONDS)
    while connection.has_more():
        message = connection.receive_json()
        try:
            request = codec.decode(REQUESTS[message["kind"]], message["request"])
            outcome = {"reply": codec.encode(answer(request, message["seconds"] - REPLY_MARGIN_SECONDS))}
        except Unanswered:
            outcome = {}
        except Exception as error:
            outcome = {"problem": problem_of(error)}
        connection.send_json(outcome)
        if message["kind"] == StartHelper.__name__ and "reply" in outcome:
            connection.detach().close()
            return
