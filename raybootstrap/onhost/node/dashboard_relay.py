"""Brings Ray's dashboard, which listens on the head's loopback, to a worker's, so that `ray job submit` works there."""

from __future__ import annotations

import socket
import threading

from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc import service_calls
from raybootstrap.onhost.rpc.connection import Connection, dial
from raybootstrap.onhost.system.callers import is_another_users

LOOPBACK = "127.0.0.1"
# No frame of a request to the service begins so.
GREETING = b"\x00dashboard"
BLOCK_BYTES = 1 << 16


def url(node: NodeRecord) -> str:
    host, port = _dashboard(node) if node["is_head"] else _relay(node)
    return f"http://{LOOPBACK if host == '0.0.0.0' else host}:{port}"


def serve_on_worker(node: NodeRecord) -> None:
    with socket.create_server(_relay(node)) as listener:
        while True:
            threading.Thread(target=_lead_to_head, args=(node, listener.accept()[0]), daemon=True).start()


def serve_on_head(node: NodeRecord, worker: Connection) -> None:
    worker.read(len(GREETING))
    with socket.create_connection(_dashboard(node)) as dashboard:
        _join(dashboard, worker)


def _dashboard(node: NodeRecord) -> tuple[str, int]:
    return node["dashboard_host"], node["ports"]["dashboard"]


def _relay(node: NodeRecord) -> tuple[str, int]:
    """The plan keeps this port free on every host, and Ray uses it only on the head."""
    return LOOPBACK, node["ports"]["dashboard_metrics"]


def _lead_to_head(node: NodeRecord, caller: socket.socket) -> None:
    address = node["head_address"].rpartition(":")[0], service_calls.port_of(node)
    with caller, ignoring(OSError, because="the caller sees its connection end"):
        if not is_another_users(caller):
            with dial(address, service_calls.key_of(node), service_calls.SECONDS) as head:
                head.settimeout(None)
                head.sendall(GREETING)
                _join(caller, head)


def _join(plain: socket.socket, encrypted: Connection) -> None:
    """Passes bytes both ways until either end hangs up."""

    def pass_inward() -> None:
        _pass(encrypted, plain)
        with ignoring(OSError, because="it has hung up too"):
            plain.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=pass_inward, daemon=True).start()
    _pass(plain, encrypted)


def _pass(source: socket.socket | Connection, sink: socket.socket | Connection) -> None:
    with ignoring(OSError, ValueError, because="one end has gone, which the other then sees"):
        while data := source.recv(BLOCK_BYTES):
            sink.sendall(data)
