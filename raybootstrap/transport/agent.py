"""The control machine's end of the conversation with one host."""

import contextlib
import io
import json
import socket
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any

from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error, internal_error
from raybootstrap.model.inventory import Host
from raybootstrap.onhost.rpc.hosts import as_finding, in_background
from raybootstrap.onhost.rpc.server import REPLY_MARK, Problem, Reply, Request
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.transfer.wire import STALL_SECONDS, Broken, Wire
from raybootstrap.transport.login_remedies import remedy_for
from raybootstrap.transport.stream import Channel, Stream

OUR_TRACEBACK = 'File "raybootstrap/'
SLOWEST_UPLOAD_BYTES_A_SECOND = 100_000


class _Incoming(io.RawIOBase):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Agent:
    def __init__(self, host: Host, stream: Stream, greeting: bytes) -> None:
        self._host, self._stream, self._unsent = host.name, stream, greeting
        self._is_entering = bool(host.enter)
        self._received = io.BufferedReader(_Incoming(stream.channel), 1 << 16)
        self._chatter: deque[str] = deque(maxlen=3)
        self._turn = threading.Lock()
        self.closed = False

    def exchange(self, request: Request, seconds: float) -> Reply:
        """After `host-unreachable`, the host may or may not have done what was asked."""
        line = json.dumps(request).encode() + b"\n"
        seconds += len(line) / SLOWEST_UPLOAD_BYTES_A_SECOND
        try:
            reply = in_background(lambda: self._exchange(line)).result(seconds)
        except FutureTimeout:
            raise self._lost(f"It did not answer within {seconds:.0f} s.") from None
        except (OSError, EOFError):
            complaints = self._stream.complaints().strip()
            said = "; ".join(complaints.splitlines()[-3:])
            if OUR_TRACEBACK in complaints:
                self.close()
                raise Failure(
                    internal_error(f"raybootstrap's own code failed on {self._host}:\n{complaints}")
                ) from None
            if "no Python" in said:
                remedy = "Install Python there, or name it with `python:` in the inventory."
                raise Failure(error("python-missing", [self._host], "It has no Python 3.8 or later.", remedy)) from None
            if self._is_entering:
                message = f"`enter` gave no shell that reads its input{f': {said}' if said else ''}."
                remedy = "Check that the container runs. `docker exec` needs -i, and must not have -t."
                raise Failure(error("enter-failed", [self._host], message, remedy)) from None
            # A shell that refuses the login says why on its output.
            said = "; ".join(filter(None, [*self._chatter, said])) if remedy_for(" ".join(self._chatter)) else said
            raise self._lost(f"The connection ended{f': {said}' if said else ''}".rstrip(".") + ".") from None
        self._is_entering = False
        return reply

    def read(self, size: int) -> bytes:
        """For a stream that has been taken over. Fewer bytes mean its end."""
        return self._received.read(size)

    def write(self, data: bytes) -> None:
        self._stream.channel.sendall(data)

    @contextlib.contextmanager
    def wire(self) -> Iterator[Wire]:
        """For after a request that starts a transfer. One that does not reach its end takes the connection with it."""
        self._stream.channel.settimeout(STALL_SECONDS)
        try:
            yield Wire(self.read, self.write)
        except Broken as problem:
            self.close()
            remedy = "Run it again: what has arrived is not sent twice."
            raise Failure(error("host-unreachable", [self._host], f"The transfer broke: {problem}.", remedy)) from None
        except Refusal as refusal:
            self.close()
            problem_there = Problem(code=refusal.code, message=str(refusal), remedy=refusal.remedy)
            raise Failure(as_finding(self._host, problem_there)) from None
        except BaseException:
            self.close()
            raise
        self._stream.channel.settimeout(None)

    @property
    def is_slow(self) -> bool:
        """Paramiko moves a fraction of what the system's ssh does."""
        return not isinstance(self._stream.channel, socket.socket)

    def close(self) -> None:
        self.closed = True
        self._stream.close()

    def _exchange(self, request: bytes) -> Reply:
        with self._turn:
            # The greeting rides with the first request, which saves a round trip.
            request, self._unsent = self._unsent + request, b""
            view = memoryview(request)
            with ignoring(OSError, because="what the host said before it hung up is read next"):
                for start in range(0, len(view), 1 << 18):
                    self._stream.channel.sendall(bytes(view[start : start + (1 << 18)]))
            while not (line := self._read_line()).startswith(REPLY_MARK):
                self._chatter += [line[:200].decode(errors="replace").strip()] if line.strip() else []
            reply: Reply = json.loads(line[len(REPLY_MARK) :])
            return reply

    def _read_line(self) -> bytes:
        if not (line := self._received.readline()).endswith(b"\n"):
            raise EOFError
        return line

    def _lost(self, message: str) -> Failure:
        self.close()
        remedy = "Check that the host is up, and that its start-up files neither wait for input nor exit."
        return Failure(error("host-unreachable", [self._host], message, remedy_for(message) or remedy))
