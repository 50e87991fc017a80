"""The control machine's end of the conversation with one host."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any, TypeVar

from raybootstrap.core.findings import Failure, error
from raybootstrap.model.inventory import Host
from raybootstrap.onhost.rpc.server import REPLY_MARK
from raybootstrap.transport.stream import Stream

T = TypeVar("T")


class Disconnected(Failure):
    """The host may or may not have done what was asked."""


def in_background(task: Callable[[], T]) -> Future[T]:
    """On a daemon thread, so that a stuck resolver or socket can't keep the program from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as problem:
            future.set_exception(problem)

    threading.Thread(target=run, daemon=True).start()
    return future


class Agent:
    def __init__(self, host: Host, stream: Stream, greeting: bytes) -> None:
        self._host, self._stream, self._unsent = host.name, stream, greeting
        self._is_entering = bool(host.enter)
        self._received = bytearray()
        self._turn = threading.Lock()
        self.closed = False

    def call(self, operation: str, arguments: dict[str, Any], seconds: float) -> Any:
        request = json.dumps({"operation": operation, "arguments": arguments}).encode() + b"\n"
        try:
            reply = in_background(lambda: self._exchange(request)).result(seconds)
        except FutureTimeout:
            raise self._lost(f"It did not answer within {seconds:.0f} s.") from None
        except (OSError, EOFError):
            said = "; ".join(self._stream.complaints().strip().splitlines()[-3:])
            if "no Python" in said:
                remedy = "Install Python there, or name it with `python:` in the inventory."
                raise Failure(error("python-missing", [self._host], "It has no Python 3.8 or later.", remedy)) from None
            if self._is_entering:
                message = f"`enter` gave no shell that reads its input{f': {said}' if said else ''}."
                remedy = "Check that the container runs. `docker exec` needs -i, and must not have -t."
                raise Failure(error("enter-failed", [self._host], message, remedy)) from None
            raise self._lost(f"The connection ended{f': {said}' if said else ''}.") from None
        self._is_entering = False
        if "error" in reply:
            remedy = "Mend that on the host, and try again. `raybootstrap status` shows the cluster's state."
            raise Failure(error("host-refused", [self._host], reply["error"].strip().rstrip(".") + ".", remedy))
        return reply["value"]

    def read(self, size: int) -> bytes:
        """For a stream that has been taken over. Fewer bytes mean its end."""
        while len(self._received) < size and (data := self._stream.channel.recv(1 << 20)):
            self._received += data
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def write(self, data: bytes) -> None:
        self._stream.channel.sendall(data)

    def close(self) -> None:
        self.closed = True
        self._stream.close()

    def _exchange(self, request: bytes) -> Any:
        with self._turn:
            # The greeting rides with the first request, which saves a round trip.
            request, self._unsent = self._unsent + request, b""
            view = memoryview(request)
            for start in range(0, len(view), 1 << 18):
                self._stream.channel.sendall(bytes(view[start : start + (1 << 18)]))
            while not (line := self._read_line()).startswith(REPLY_MARK):
                pass
            return json.loads(line[len(REPLY_MARK) :])

    def _read_line(self) -> bytes:
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            if not (data := self._stream.channel.recv(1 << 20)):
                raise EOFError
            self._received += data
        line = bytes(self._received[:end])
        del self._received[: end + 1]
        return line

    def _lost(self, message: str) -> Disconnected:
        self.close()
        remedy = "Check that the host is up, and that its start-up files neither wait for input nor exit."
        return Disconnected(error("host-unreachable", [self._host], message, remedy))
