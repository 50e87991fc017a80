"""A two-way byte stream to a shell on a host."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple, Protocol

from raybootstrap.core.debug import ignoring
from raybootstrap.transport.bootstrap import SHELL_COMMAND

MOST_COMPLAINT_BYTES = 1 << 16


class Channel(Protocol):
    def sendall(self, data: bytes, /) -> object: ...

    def recv(self, size: int, /) -> bytes: ...

    def settimeout(self, seconds: float | None, /) -> object: ...


class Stream(NamedTuple):
    channel: Channel
    close: Callable[[], None]
    # What the other end wrote to stderr.
    complaints: Callable[[], str]
    # Whether the login's start-up files may still be running.
    is_starting: bool = False
    # Whether it is Paramiko's, which moves a fraction of what the system's ssh does.
    is_slow: bool = False


class Program:
    """A local process whose stdin and stdout are one socket."""

    def __init__(self, argv: list[str], env: dict[str, str] | None = None) -> None:
        self.socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In its own session, so that it is still there to clean up after Ctrl-C.
            self.process = subprocess.Popen(
                argv,
                env=env,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def complaints(self) -> str:
        # Not `seek`, which would also move the place at which the program writes.
        errors = self._errors.fileno()
        start = max(0, os.fstat(errors).st_size - MOST_COMPLAINT_BYTES)
        return os.pread(errors, MOST_COMPLAINT_BYTES, start).decode(errors="replace").strip()

    def close(self) -> None:
        hang_up(self.socket)
        self.process.terminate()
        with ignoring(subprocess.TimeoutExpired, because="it ends once it notices its closed input"):
            self.process.wait(1)


def hang_up(connection: socket.socket) -> None:
    """Shuts the socket down, and closes it. Unlike a bare close, this also wakes a thread that is reading."""
    with ignoring(OSError, because="the other end has hung up already"):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def open_local(env: dict[str, str] | None = None) -> Stream:
    shell = Program(SHELL_COMMAND, env)
    return Stream(shell.socket, shell.close, shell.complaints)
