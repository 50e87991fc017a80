"""Brings a scheduler's signals, like Slurm's SIGUSR1 before a time limit, to the ranks and to nothing else.

Most Slurm sites signal only a step's first process, which tells the supervisors on its host. Others signal every
process. The ranks then have it already, and all that has no handler must outlive it: see `signal_shield`.
"""

from __future__ import annotations

import os
import re
import signal
from typing import Iterator, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.executor import supervisor_socket
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.processes import Process

# Python and Ray need SIGINT, so that one is never ignored.
IGNORED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU, signal.SIGURG)
PASSED = (*IGNORED, signal.SIGINT)
# Set where the scheduler signals every process. It lists the numbers of the signals to ignore there.
ALL_SIGNALLED_VARIABLE = "RAYBOOTSTRAP_IGNORE_SIGNALS"
# One signal may arrive by several ways. Arrivals that are this close together count as one.
ECHO_SECONDS = 1
SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
SCRIPT_BYTES = 1 << 16


def tell_supervisors(node_dir: str, number: int, arrived: float) -> None:
    """Asks each job's supervisor on this host to pass a signal on. `arrived` is a `time.monotonic()`."""
    for connection in supervisor_socket.tell_each(node_dir, {"signal": number, "arrived": arrived}):
        connection.close()


def receivers(ranks: Sequence[int], number: int) -> list[Process]:
    """Finds the topmost processes with a handler for the signal, among the ranks and all below them.

    So a launcher with no handler, like torchrun or a shell, is passed over for its children, and the data loaders
    of a rank that has one are left alone.
    """
    table = processes.all_processes()

    def search(level: list[Process]) -> Iterator[Process]:
        for process in level:
            if _has_handler(process, number):
                yield process
            else:
                yield from search([child for child in table if child.parent == process.pid])

    return list(search([process for process in table if process.pid in ranks]))


def ignored_at_start(argv: Sequence[str], cwd: str, is_users: bool) -> list[int]:
    """Lists the signals that a job's process starts out ignoring. It can still set a handler for them."""
    if ALL_SIGNALLED_VARIABLE not in os.environ:
        return []
    # A shell alone can't: it refuses to trap a signal that was ignored when it started.
    return [number for number in IGNORED if not (is_users and _sets_trap(argv, cwd, number))]


def _has_handler(process: Process, number: int) -> bool:
    mask = re.search(r"(?m)^SigCgt:\s*(\w+)", read_text(f"/proc/{process.pid}/status"))
    caught = {candidate for candidate in (number, signal.SIGVTALRM) if mask and int(mask[1], 16) >> candidate - 1 & 1}
    if signal.SIGVTALRM in caught and number in caught and _is_shell(process):
        # With a trap on EXIT, bash catches every fatal signal, only to die of it afterwards.
        argv = read_text(f"/proc/{process.pid}/cmdline").split("\0")
        return _sets_trap(argv, f"/proc/{process.pid}/cwd", number)
    return number in caught


def _is_shell(process: Process) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in SHELLS
    except OSError:
        return False


def _sets_trap(argv: Sequence[str], cwd: str, number: int) -> bool:
    """Whether a shell's `trap` names the signal, in the command itself or in a script that it names."""
    name = signal.Signals(number).name[3:]
    trap = re.compile(
        rf"""(?i)\btrap\s+(?:--\s+)?(?:'[^']*'|"[^"]*"|[^\s'"]+)(?:[ \t]+\w+)*?[ \t]+(?:(?:SIG)?{name}|{number:d})\b"""
    )
    return any(trap.search(word) or trap.search(_start_of_file(os.path.join(cwd, word))) for word in argv)


def _start_of_file(path: str) -> str:
    with ignoring(OSError, ValueError, because="it is no script, then"):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                return file.read(SCRIPT_BYTES)
    return ""
