"""A meeting point for a job's ranks. Everyone brings a value, and leaves with all of them."""

from __future__ import annotations

import socket
import threading
from typing import Any, TypedDict

from raybootstrap.onhost.rpc.connection import Connection, Key, serve
from raybootstrap.onhost.rpc.frames import pack_json

# A rank does not dial twice, and its host may be very busy as a job starts.
HANDSHAKE_SECONDS = 300


def key_of(node_dir: str) -> Key:
    return Key.of_cluster(node_dir, "barrier")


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
    def __init__(self, address: str, key: Key) -> None:
        self._socket = socket.create_server((address, 0), backlog=4096)
        self._rounds: dict[str, Round] = {}
        self._lock = threading.Lock()
        # How many times all ranks have met.
        self.meetings = 0
        self.at = f"{address}:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(key,), daemon=True).start()

    def _accept(self, key: Key) -> None:
        serve(self._socket, key, self._answer, handshake_seconds=HANDSHAKE_SECONDS)

    def _answer(self, connection: Connection) -> None:
        while True:
            connection.sendall(self._meet(connection.receive_json()))

    def _meet(self, arrival: Arrival) -> bytes:
        with self._lock:
            meeting = self._rounds.get(arrival["round"]) or self._rounds.setdefault(arrival["round"], Round())
            if meeting.reply:
                return meeting.reply
            meeting.arrivals[arrival["rank"]] = arrival
            if len(meeting.arrivals) == arrival["size"]:
                del self._rounds[arrival["round"]]
                self.meetings += 1
                values = [meeting.arrivals[rank]["value"] for rank in range(arrival["size"])]
                _end(meeting, {"values": values})
        if not meeting.ended.wait(min(arrival["seconds"], threading.TIMEOUT_MAX / 2)):
            # The first to run out of time ends it for everyone, latecomers included.
            with self._lock:
                _end(meeting, {"arrived": [[rank, one["host"]] for rank, one in meeting.arrivals.items()]})
        assert meeting.reply
        return meeting.reply


def _end(meeting: Round, reply: dict[str, Any]) -> None:
    meeting.reply = meeting.reply or pack_json(reply)
    meeting.ended.set()
