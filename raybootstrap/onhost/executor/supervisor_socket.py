"""Talks to jobs' supervisors on this host. Each has a Unix socket, which takes one line of JSON from a caller."""

from __future__ import annotations

import array
import json
import os
import socket
import zlib
from pathlib import Path
from typing import Iterator, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.names import RELAY_VARIABLE

PREFIX, MOST_DESCRIPTORS = "relay-", 3


def new_path(node_dir: str, job: str) -> str:
    return os.path.join(node_dir, _prefix(job) + os.urandom(3).hex())


def tell_own(message: dict[str, object]) -> socket.socket:
    """Tells the supervisor that this process runs under."""
    return _tell(os.environ[RELAY_VARIABLE], message)


def tell_each(node_dir: str, message: dict[str, object], job: str | None = None) -> Iterator[socket.socket]:
    """Tells every supervisor, or only that of one job."""
    for path in Path(node_dir).glob(f"{_prefix(job) if job else PREFIX}*"):
        with ignoring(OSError, because="no supervisor listens there"):
            yield _tell(str(path), message)


def send_descriptors(connection: socket.socket, descriptors: Sequence[int]) -> None:
    connection.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))])


def receive_descriptors(connection: socket.socket) -> list[int]:
    """Returns none if the other end has hung up."""
    descriptors = array.array("i")
    for _, _, data in connection.recvmsg(1, socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize))[1]:
        descriptors.frombytes(data)
    return list(descriptors)


def _prefix(job: str) -> str:
    """A socket's path must be short, so it has a hash of the job's id."""
    return f"{PREFIX}{zlib.crc32(job.encode()):08x}"


def _tell(path: str, message: dict[str, object]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(json.dumps(message).encode() + b"\n")
    except OSError:
        connection.close()
        raise
    return connection
