"""The control machine's end of the conversation with one host."""

import contextlib
import io
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any

from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error, internal_error
from raybootstrap.model.inventory import Host
from raybootstrap.model.startup_files import ONLY_ON_A_TERMINAL
from raybootstrap.onhost.rpc.hosts import as_finding, in_background
from raybootstrap.onhost.rpc.server import REPLY_MARK, Problem, Reply, Request
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer.wire import STALL_SECONDS, Broken, Wire
from raybootstrap.transport.bootstrap import NO_PYTHON
from raybootstrap.transport.far_end import Recording, quote
from raybootstrap.transport.login_remedies import remedy_for
from raybootstrap.transport.shell_start import RESTART, SEND_AGAIN, STARTED, without_marks
from raybootstrap.transport.stream import Channel, Stream

OUR_TRACEBACK = 'File "raybootstrap/'
SLOWEST_UPLOAD_BYTES_A_SECOND = 100_000
NO_COMMAND_REMEDY = f"`ssh HOST echo ok` must print ok, with no question asked. {ONLY_ON_A_TERMINAL}"


class _Incoming(io.RawIOBase):
    def __init__(self, channel: Channel, record: Callable[[bytes], None]) -> None:
        self._channel, self._record = channel, record

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.recv(len(buffer))
        self._record(data)
        buffer[: len(data)] = data
        return len(data)


class Agent:
    def __init__(self, host: Host, stream: Stream, greeting: bytes) -> None:
        self._host, self._stream, self._unsent = host.name, stream, greeting
        self._enters, self._is_starting, self._has_answered = bool(host.enter), stream.is_starting, False
        self._received = io.BufferedReader(_Incoming(stream.channel, self._record), 1 << 16)
        self._output, self._login_complaints = Recording(), ""
        self._turn, self._reservation = threading.Lock(), threading.RLock()
        self._under_way: list[Future[Reply]] = []
        self.closed = False

    def exchange(self, request: Request, seconds: float) -> Reply:
        """Sends a request, and returns the reply.

        After `host-unreachable`, the host may or may not have done what was asked.
        """
        line = json.dumps(request).encode() + b"\n"
        seconds += len(line) / SLOWEST_UPLOAD_BYTES_A_SECOND
        with self._reservation:
            answer = in_background(lambda: self._exchange(line))
            self._under_way = [*(other for other in self._under_way if not other.done()), answer]
        try:
            reply = answer.result(seconds)
        except (FutureTimeout, TimeoutError):
            raise self._no_answer(seconds) from None
        except (OSError, EOFError):
            raise self._ended() from None
        if not self._has_answered:
            self._has_answered, self._login_complaints = True, self._stream.complaints()
        return reply

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Holds back other threads' requests, such as a lock's renewal, which would break a transfer."""
        with self._reservation:
            wait(self._under_way, STALL_SECONDS)
            yield

    def read(self, size: int) -> bytes:
        """Reads raw bytes, from a stream that a shell, tunnel or transfer has taken over.

        Fewer than `size` mean its end.
        """
        return self._received.read(size)

    def write(self, data: bytes) -> None:
        self._stream.channel.sendall(data)

    @contextlib.contextmanager
    def wire(self) -> Iterator[Wire]:
        """Yields the stream for a transfer that a request has just started.

        A transfer that breaks closes the connection.
        """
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
        return self._stream.is_slow

    def close(self) -> None:
        self.closed = True
        self._stream.close()

    def _exchange(self, request: bytes) -> Reply:
        with self._turn:
            greeting, self._unsent = self._unsent, b""
            # The greeting rides with the first request, and both travel while the start-up files run.
            self._send(greeting + request)
            while not (line := self._read_line()).startswith(REPLY_MARK):
                if STARTED in line:
                    self._is_starting = False
                if greeting and SEND_AGAIN in line:
                    self._send(RESTART + greeting + request)
                    greeting = b""
            self._is_starting = False
            reply: Reply = json.loads(line[len(REPLY_MARK) :])
            return reply

    def _send(self, data: bytes) -> None:
        view = memoryview(data)
        with ignoring(OSError, because="what the host said before it hung up is read next"):
            for start in range(0, len(view), 1 << 18):
                self._stream.channel.sendall(bytes(view[start : start + (1 << 18)]))

    def _read_line(self) -> bytes:
        if not (line := self._received.readline()).endswith(b"\n"):
            raise EOFError
        return line

    def _record(self, data: bytes) -> None:
        """Keeps output as it comes, since a question ends in no newline."""
        if not self._has_answered:
            self._output.add(data)

    def _said(self) -> str:
        """Returns what the host printed. Once the agent has answered, the login's banners explain nothing."""
        complaints = self._stream.complaints()
        if self._has_answered:
            return complaints.removeprefix(self._login_complaints)
        before_a_reply = self._output.text().partition(REPLY_MARK.decode())[0]
        return f"{complaints}\n{without_marks(before_a_reply)}"

    def _no_answer(self, seconds: float) -> Failure:
        if self._is_starting:
            message = f"It let the login in, but ran no command within {seconds:.0f} s."
            return self._lost(message, NO_COMMAND_REMEDY)
        return self._lost(f"It did not answer within {seconds:.0f} s.", "Check that it is up.")

    def _ended(self) -> Failure:
        said = self._said()
        if self._is_starting:
            return self._lost("It ended the session before running a command.", NO_COMMAND_REMEDY)
        if OUR_TRACEBACK in said:
            self.close()
            return Failure(internal_error(f"raybootstrap's own code failed on {self._host}:\n{said.strip()}"))
        if NO_PYTHON in said:
            remedy = "Install Python there, or name it with `python:` in the inventory."
            return Failure(
                error("python-missing", [self._host], "It has no Python 3.8 or later with the ssl module.", remedy)
            )
        if self._enters and not self._has_answered:
            message = quote("`enter` gave no shell that reads its input.", self._stream.complaints())
            remedy = "Check that the container runs. `docker exec` needs -i, and must not have -t."
            return Failure(error("enter-failed", [self._host], message, remedy))
        return self._lost("The connection ended.", "Check that the host is up.")

    def _lost(self, message: str, remedy: str) -> Failure:
        said = self._said()
        self.close()
        return Failure(error("host-unreachable", [self._host], quote(message, said), remedy_for(said) or remedy))
