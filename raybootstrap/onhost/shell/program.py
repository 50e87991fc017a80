"""Runs the user's program. In a shell that is a job, this is the one rank, and the agent hands it the terminal."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import termios
from typing import Mapping, Sequence, TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.executor import supervisor_socket
from raybootstrap.onhost.node import commands
from raybootstrap.onhost.system.timeouts import Task

# A job whose user has gone while it waited gives its GPUs back after this.
ATTACH_SECONDS, HANG_UP_SECONDS = 30, 2


class Order(TypedDict):
    # Empty for the login's own shell.
    argv: list[str]
    env: dict[str, str]


def run(order: Order, env: Mapping[str, str], cwd: str, ends: Sequence[int], caller: socket.socket) -> None:
    """Tells the caller its status, and hangs up on it once the caller has gone. `ends` are its input and outputs."""
    argv = commands.with_rays_python(order["argv"] or [env.get("SHELL") or "/bin/sh"], env)
    try:
        process = subprocess.Popen(
            argv,
            env={**env, **order["env"]},
            cwd=cwd,
            stdin=ends[0],
            stdout=ends[1],
            stderr=ends[2],
            start_new_session=True,
            preexec_fn=_take_the_terminal,
        )
    except OSError as error:
        os.write(ends[2], os.fsencode(f"{error.filename}: {error.strerror}\n"))
        caller.sendall(b"127" if isinstance(error, FileNotFoundError) else b"126")
        return
    finally:
        for end in set(ends):
            os.close(end)
    Task(lambda: _hang_up_after(caller, process))
    status = process.wait()
    with ignoring(OSError, because="nobody is left to tell"):
        caller.sendall(b"%d" % (128 - status if status < 0 else status))


def find_waiting(node: NodeRecord, job: str) -> socket.socket | None:
    """Returns a connection to the job's rank, or None until that is ready. Its supervisor passes the connection on."""
    for connection in supervisor_socket.tell_each(node["temp_dir"], {"shell": "user"}, job):
        with ignoring(OSError, because="the supervisor has ended, and the job with it"):
            if connection.recv(1):
                return connection
        connection.close()
    return None


def hand_over(connection: socket.socket, order: Order, ends: Sequence[int]) -> None:
    supervisor_socket.send_descriptors(connection, ends)
    connection.sendall(json.dumps(order).encode() + b"\n")


def _take_the_terminal() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _hang_up_after(caller: socket.socket, process: subprocess.Popen[bytes]) -> None:
    with ignoring(OSError, because="the caller has gone either way"):
        caller.recv(1)
    for number in (signal.SIGHUP, signal.SIGKILL):
        with ignoring(ProcessLookupError, subprocess.TimeoutExpired, because="it has ended, or the kill follows"):
            if process.returncode is None:
                os.killpg(process.pid, number)
                process.wait(HANG_UP_SECONDS)


def main() -> None:
    with supervisor_socket.tell_own({"shell": "rank"}) as supervisor:
        supervisor.settimeout(ATTACH_SECONDS)
        try:
            [descriptor] = supervisor_socket.receive_descriptors(supervisor)
        except (socket.timeout, ValueError):
            sys.exit("Nobody came for this shell.")
    caller = socket.socket(fileno=descriptor)
    caller.sendall(b"!")
    ends = supervisor_socket.receive_descriptors(caller)
    run(json.loads(caller.makefile("rb").readline()), os.environ, os.getcwd(), ends, caller)


if __name__ == "__main__":
    main()
