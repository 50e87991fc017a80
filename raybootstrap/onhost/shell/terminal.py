"""The agent's end of a shell: it makes the terminal or the pipes, and carries their bytes."""

from __future__ import annotations

import fcntl
import os
import queue
import socket
import termios
import time
from functools import partial
from typing import IO, Callable, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.node import commands
from raybootstrap.onhost.node.commands import Login
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.shell import program
from raybootstrap.onhost.shell.frames import CHUNK_BYTES, SILENCE_SECONDS, SIZE, Frames, Kind
from raybootstrap.onhost.shell.program import Order
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.files import write_and_flush
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.onhost.transfer.operations import in_home

# What a program leaves running may keep its output open.
LAST_OUTPUT_SECONDS = 1


@operation(120)
def start(session: Session, *, order: Order, size: list[int] | None, cwd: str | None, login: Login) -> None:
    """Starts a program on this host, outside any job. With a `size`, it gets a terminal."""
    env, folder = commands.environment(session, login), in_home(cwd or "")
    if not folder.is_dir():
        raise Refusal(f"--cwd {cwd} is not a folder here", "Check the path.")
    ours, theirs = socket.socketpair()

    def begin(ends: Sequence[int]) -> None:
        Task(partial(program.run, order, {**env, "PWD": str(folder)}, str(folder), ends, theirs))

    session.takeover = partial(_carry, size, begin, ours)


@operation()
def attach(session: Session, *, job: str, order: Order, size: list[int] | None) -> bool:
    """Has a job's rank start the program. It returns False while the rank is not ready."""
    if not (rank := program.find_waiting(node_state.require(session), job)):
        return False

    def begin(ends: Sequence[int]) -> None:
        program.hand_over(rank, order, ends)
        for end in set(ends):
            os.close(end)

    session.takeover = partial(_carry, size, begin, rank)
    return True


def _carry(
    size: list[int] | None,
    begin: Callable[[Sequence[int]], None],
    runner: socket.socket,
    requests: IO[bytes],
    replies: IO[bytes],
) -> None:
    if size:
        master, terminal = os.openpty()
        fcntl.ioctl(master, termios.TIOCSWINSZ, SIZE.pack(*size, 0, 0))
        to_program, outputs, ends = master, {Kind.OUTPUT: master}, [terminal] * 3
    else:
        (given, to_program), (output, printed), (errors, complained) = os.pipe(), os.pipe(), os.pipe()
        outputs, ends = {Kind.OUTPUT: output, Kind.ERRORS: errors}, [given, printed, complained]
    begin(ends)
    frames = Frames(requests.read, partial(write_and_flush, replies))
    pumps = [_Pump(frames, kind, descriptor) for kind, descriptor in outputs.items()]
    # A job that is stopped says no status.
    ended, hung_up = Task(lambda: [runner.recv(8) or b"143"]), Task(partial(_listen, frames, to_program))
    finishing: Task[bool] | None = None
    while not hung_up.wait(0.05) and time.monotonic() - frames.heard_at < SILENCE_SECONDS:
        if not finishing and (status := ended.wait(0)):
            finishing = Task(partial(_finish, frames, pumps, status[0]))
    runner.shutdown(socket.SHUT_WR)
    ended.wait(2 * program.HANG_UP_SECONDS)
    raise SystemExit


class _Pump:
    def __init__(self, frames: Frames, kind: Kind, descriptor: int) -> None:
        self.waits_since: float | None = None
        self.task = Task(partial(self._run, frames, kind, descriptor))

    def _run(self, frames: Frames, kind: Kind, descriptor: int) -> bool:
        with ignoring(OSError, because="a terminal says so when its last user has closed it"):
            while True:
                self.waits_since = time.monotonic()
                data, self.waits_since = os.read(descriptor, CHUNK_BYTES), None
                if not data:
                    break
                frames.send(kind, data)
        return True


def _finish(frames: Frames, pumps: list[_Pump], status: bytes) -> bool:
    """Sends the last output, and then the exit status.

    A slow reader loses nothing: only time in which no output comes counts.
    """
    for pump in pumps:
        while (
            not pump.task.wait(0.02) and time.monotonic() - (pump.waits_since or time.monotonic()) < LAST_OUTPUT_SECONDS
        ):
            pass
    frames.send(Kind.EXIT, status)
    return True


def _listen(frames: Frames, to_program: int) -> bool:
    """Passes the user's frames on to the program.

    Input is written by another thread, so that a program which reads none does not hide that its user has gone.
    """
    inputs: queue.Queue[bytes] = queue.Queue()

    def feed() -> None:
        with ignoring(OSError, because="the program wants no more"):
            while data := memoryview(inputs.get()):
                while data:
                    data = data[os.write(to_program, data) :]
                frames.send(Kind.TAKEN)
            if not os.isatty(to_program):
                os.close(to_program)

    Task(feed)
    with ignoring(OSError, because="the user has gone"):
        for kind, data in frames:
            if kind is Kind.INPUT:
                inputs.put(data)
            elif kind is Kind.RESIZE:
                fcntl.ioctl(to_program, termios.TIOCSWINSZ, data)
    return True
