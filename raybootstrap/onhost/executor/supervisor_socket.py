"""Talks to jobs' supervisors on this host. Each has a Unix socket, which takes one line of JSON from a caller."""

from __future__ import annotations

import array
import json
import os
import socket
from pathlib import Path
from typing import Iterator, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.names import RELAY_VARIABLE

MOST_DESCRIPTORS = 3


def new_path(node_dir: str) -> str:
    return os.path.join(node_dir, f"relay-{os.urandom(4).hex()}")


def tell_own(message: dict[str, object]) -> socket.socket:
    """Tells the supervisor that this process runs under."""
    return _tell(os.environ[RELAY_VARIABLE], message)


def tell_each(node_dir: str, message: dict[str, object]) -> Iterator[socket.socket]:
    for path in Path(node_dir).glob("relay-*"):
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


def _tell(path: str, message: dict[str, object]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(json.dumps(message).encode() + b"\n")
    except OSError:
        connection.close()
        raise
    return connection
