"""Asks NCCL's RAS service about a job."""

from __future__ import annotations

import os
import socket

from raybootstrap.core.debug import ignoring
from raybootstrap.core.nccl import ras
from raybootstrap.onhost.facts import network
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.stacks.stack_reader import is_of_job
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import list_visible

# A host's ranks share the port, and the kernel may hand a connection to one that is stopped.
TRIES, GREETING_SECONDS = 10, 0.5
# How long RAS waits for the other ranks.
GATHER_SECONDS = 5


@operation()
def status(session: Session, *, job: str, ray_id: str | None = None) -> str | None:
    """Returns RAS's report, or None if no such service of the job answers on this host."""
    if not (address := _address(job, ray_id)):
        return None
    for _ in range(TRIES):
        with ignoring(OSError, because="another rank may answer"):
            return _ask(address)
    return None


def _address(job: str, ray_id: str | None) -> tuple[str, int] | None:
    """Finds RAS's address, if one of the job's own processes listens there."""
    listening = network.listening_sockets()
    for process in processes.all_processes():
        if not is_of_job(process, job, ray_id) or processes.is_stopped(process):
            continue
        host, _, port = (processes.variable(process, ras.VARIABLE) or "localhost:28028").rpartition(":")
        for descriptor in list_visible(f"/proc/{process.pid}/fd"):
            with ignoring(OSError, because="it was closed meanwhile"):
                if str(listening.get(os.readlink(f"/proc/{process.pid}/fd/{descriptor}"))) == port:
                    return host.strip("[]"), int(port)
    return None


def _ask(address: tuple[str, int]) -> str:
    with socket.create_connection(address, GREETING_SECONDS) as connection, connection.makefile("rb") as answers:
        for line in ("CLIENT PROTOCOL 2", f"TIMEOUT {GATHER_SECONDS}"):
            connection.sendall(f"{line}\n".encode())
            answers.readline()
        connection.settimeout(2 * GATHER_SECONDS + 2)
        connection.sendall(b"VERBOSE STATUS\n")
        return answers.read().decode(errors="replace")
