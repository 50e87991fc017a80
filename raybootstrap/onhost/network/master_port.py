"""Claims a planned port for a group's MASTER_PORT."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import struct
from pathlib import Path
from typing import IO, NamedTuple

from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.system.ports import is_free
from raybootstrap.onhost.system.refusal import Refusal

# Linux's lock on a range of bytes, which belongs to one open file. Python has its name from 3.9.
F_OFD_SETLK, LOCK = 37, struct.Struct("hhqqi")


class Claim(NamedTuple):
    port: int
    # While this is open, other jobs keep off the port, which rank 0 may not have bound yet.
    lock: IO[bytes]


def claim(node: NodeRecord) -> Claim:
    """Locks the byte with the port's number in a file that the node already has, so a full disk does not matter."""
    ports = list(range(node["ports"]["first_master"], node["ports"]["last_master"] + 1))
    random.SystemRandom().shuffle(ports)
    lock = Path(node["temp_dir"], "node.json").open("r+b")  # noqa: SIM115
    for port in filter(is_free, ports):
        with contextlib.suppress(BlockingIOError):
            fcntl.fcntl(lock, F_OFD_SETLK, LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, port, 1, 0))
            return Claim(port, lock)
    lock.close()
    raise Refusal(f"ports {min(ports)}-{max(ports)} on {node['name']} are all in use", "Wait for other jobs to end.")
