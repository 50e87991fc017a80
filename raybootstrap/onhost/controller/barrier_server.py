"""A meeting point for a job's ranks. Everyone brings a value, and leaves with all of them."""

from __future__ import annotations

import hashlib
import hmac
import json
import socket
import threading
from pathlib import Path
from typing import Any, TypedDict

from raybootstrap.core.debug import ignoring


def secret_of(node_dir: str) -> str:
    """Whoever can read the cluster's token may meet here. The token itself is not sent."""
    return hashlib.sha256(b"rendezvous" + Path(node_dir, "token").read_bytes()).hexdigest()[:32]


class Arrival(TypedDict):
    """From `job.sync`, in a rank."""

    round: str
    rank: int
    size: int
    host: str
    value: str | None
    seconds: float


class Round:
    def __init__(self) -> None:
        self.arrivals: dict[int, Arrival] = {}
        self.reply: bytes | None = None
        self.ended = threading.Event()


class BarrierServer:
    def __init__(self, address: str, secret: str) -> None:
        self._socket = socket.create_server((address, 0), backlog=4096)
        self._secret = secret
        self._rounds: dict[str, Round] = {}
        self._lock = threading.Lock()
        self.at = f"{address}:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            connection, _ = self._socket.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with ignoring(OSError, because="a rank has gone"), connection, connection.makefile("rb") as stream:
            if hmac.compare_digest(stream.readline(64).strip(), self._secret.encode()):
                for line in stream:
                    connection.sendall(self._meet(json.loads(line)))

    def _meet(self, arrival: Arrival) -> bytes:
        with self._lock:
            meeting = self._rounds.get(arrival["round"]) or self._rounds.setdefault(arrival["round"], Round())
            if meeting.reply:
                return meeting.reply
            meeting.arrivals[arrival["rank"]] = arrival
            if len(meeting.arrivals) == arrival["size"]:
                del self._rounds[arrival["round"]]
                values = [meeting.arrivals[rank]["value"] for rank in range(arrival["size"])]
                _end(meeting, {"values": values})
        if not meeting.ended.wait(min(arrival["seconds"], threading.TIMEOUT_MAX / 2)):
            # The first to run out of time ends it for everyone, latecomers included.
            with self._lock:
                _end(meeting, {"arrived": [[rank, one["host"]] for rank, one in meeting.arrivals.items()]})
        assert meeting.reply
        return meeting.reply


def _end(meeting: Round, reply: dict[str, Any]) -> None:
    meeting.reply = meeting.reply or json.dumps(reply).encode() + b"\n"
    meeting.ended.set()
