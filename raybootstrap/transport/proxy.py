"""Reaches a host's SSH port through jump hosts or a ProxyCommand."""

import random
import re
import select
import shlex
import socket
import threading
import time

from raybootstrap.model.inventory import Host
from raybootstrap.transport.credentials import Credentials
from raybootstrap.transport.ssh_config import SshTarget, words_for_jumps_too
from raybootstrap.transport.stream import Program

# By default, sshd starts to drop connections once ten have not logged in.
STARTING = threading.BoundedSemaphore(6)
# By then a login to the jump is over, and what is slow is the host behind it.
START_SECONDS = 4
TRIES = 4
THROTTLED = re.compile(r"kex_exchange_identification|Connection (reset|closed) by|MaxStartups")
OTHER_REASON = re.compile(r"open failed|Permission denied|Host key")


def open_proxy(host: Host, target: SshTarget, credentials: Credentials) -> Program | None:
    if target.jumps:
        options = ["-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-o", "LogLevel=INFO", *words_for_jumps_too(host)]
        options += ["-o", "StrictHostKeyChecking=accept-new"] * credentials.accept_new_keys
        master = credentials.masters.get(target.jumps)
        argv = _through(target.jumps.split(","), f"[{target.hostname}]:{target.port}", options)
        return start_gently([argv[0], "-S", master, *argv[1:]] if master else argv)
    return start_gently(["/bin/sh", "-c", f"exec {target.proxy_command}"]) if target.proxy_command else None


def start_gently(argv: list[str]) -> Program:
    """Starts a proxy command, only a few at a time. It tries again if a busy sshd hung up."""
    for attempt in range(1, TRIES + 1):
        with STARTING:
            program = Program(argv)
            # `select` fails beyond 1,024 descriptors, which some hundreds of hosts take.
            poller = select.poll()
            poller.register(program.socket, select.POLLIN)
            has_ended = poller.poll(START_SECONDS * 1000) and not _peek(program.socket)
        if attempt == TRIES or not has_ended:
            break
        if not THROTTLED.search(said := program.complaints()) or OTHER_REASON.search(said):
            break
        program.close()
        time.sleep(random.uniform(0, attempt / 2))
    return program


def _peek(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1, socket.MSG_PEEK)
    except OSError:
        return b""


def _through(jumps: list[str], destination: str, options: list[str]) -> list[str]:
    """Builds the ssh command that goes through the jump hosts.

    It is nested, since -J would not pass the options to the earlier jumps.
    """
    *earlier, last = jumps
    via = []
    if earlier:
        inner = shlex.join(_through(earlier, "\0", options)).replace("%", "%%").replace("\0", "[%h]:%p")
        via = ["-o", f"ProxyCommand={inner}"]
    return ["ssh", *options, *via, "-W", destination, f"ssh://{last.removeprefix('ssh://')}"]
