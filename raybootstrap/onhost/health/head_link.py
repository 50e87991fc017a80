"""A watcher's report to the head's watcher, and the answer: one line each way, signed with the cluster's token."""

from __future__ import annotations

import functools
import hashlib
import hmac
import json
import socket
from pathlib import Path
from typing import Any, Callable, TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.health.records import Cordon, HealthEvent
from raybootstrap.core.jobs.records import JobState
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.system.timeouts import Task

SECONDS = 4
LONGEST_LINE = 4 << 20


class Report(TypedDict):
    host: str
    # Its sure faults: those that it shows now, and those that were over as they came, like an Xid.
    lasting: list[HealthEvent]
    passing: list[HealthEvent]
    cordons: list[Cordon]
    # The jobs that recover, each with the age of the host's copy.
    jobs: dict[str, list[int]]
    was_cut_off: bool


class Answer(TypedDict):
    cordons: list[Cordon]
    # Those that are newer.
    jobs: dict[str, JobState]
    # For a host that was cut off: whether Ray has it for dead.
    is_given_up: bool


def port_of(node: NodeRecord) -> int:
    return node["ports"]["client"] + 1


def tell(node: NodeRecord, report: Report) -> Answer:
    head = node["head_address"].rpartition(":")[0], port_of(node)
    with socket.create_connection(head, SECONDS) as connection:
        _send(node, connection, report)
        answer: Answer = _receive(node, connection)
        return answer


def serve(node: NodeRecord, hear: Callable[[Report], Answer]) -> None:
    def answer(connection: socket.socket) -> None:
        with connection, ignoring(OSError, because="a host reports again, and a stranger is owed nothing"):
            connection.settimeout(SECONDS)
            _send(node, connection, hear(_receive(node, connection)))

    with socket.create_server((node["address"], port_of(node)), backlog=1024) as listener:
        while True:
            Task(functools.partial(answer, listener.accept()[0]))


def _signature(node: NodeRecord, body: bytes) -> bytes:
    return hmac.new(Path(node["temp_dir"], "token").read_bytes(), body, hashlib.sha256).hexdigest().encode()


def _send(node: NodeRecord, connection: socket.socket, message: object) -> None:
    body = json.dumps(message).encode()
    connection.sendall(_signature(node, body) + b" " + body + b"\n")


def _receive(node: NodeRecord, connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        signature, _, body = stream.readline(LONGEST_LINE).rstrip().partition(b" ")
    if not hmac.compare_digest(signature, _signature(node, body)):
        raise ConnectionError("the message is not signed with this cluster's token")
    return json.loads(body)
