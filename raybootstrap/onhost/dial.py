"""Dials peers' listeners."""

from __future__ import annotations

import contextlib
import errno
import socket
import time
from functools import partial
from typing import BinaryIO, Iterator

from raybootstrap.onhost.bounded import in_parallel
from raybootstrap.onhost.session import Json, Session

# Long enough for one lost SYN to be sent again.
SECONDS = 2.5
AT_ONCE = 256
WARM_UP_SECONDS, MEASURE_SECONDS = 0.05, 0.2
OUTCOMES = {errno.ECONNREFUSED: "refused", errno.ENETUNREACH: "unroutable", errno.EHOSTUNREACH: "unroutable"}


class WrongPeer(OSError):
    pass


def greet(session: Session, targets: list[Json]) -> list[Json]:
    answers: list[Json | None] = []
    for start in range(0, len(targets), AT_ONCE):
        batch = targets[start : start + AT_ONCE]
        answers += in_parallel([partial(_greet, target) for target in batch], 3 * SECONDS)
    return [answer or {"outcome": "dropped"} for answer in answers]


def measure(session: Session, target: Json) -> float:
    """Mbit/s from the target to here; 0 if the transfer stalls."""
    buffer = bytearray(1 << 16)
    try:
        with _connect(target, "flood", SECONDS) as (stream, _, _):
            for seconds in (WARM_UP_SECONDS, MEASURE_SECONDS):
                start, received = time.monotonic(), 0
                while time.monotonic() - start < seconds:
                    received += stream.readinto(buffer)  # type: ignore[attr-defined]
            return received * 8e-6 / (time.monotonic() - start)
    except OSError:
        return 0.0


def download(target: Json) -> bytes:
    with _connect(target, "download", 30) as (stream, _, _):
        return stream.read()


def _greet(target: Json) -> Json:
    try:
        with _connect(target, "greet", SECONDS) as (_, source, seen_as):
            return {"outcome": "ok" if source == seen_as else "translated", "source": source}
    except WrongPeer:
        return {"outcome": "stranger"}
    except OSError as error:
        return {"outcome": OUTCOMES.get(error.errno or 0, "dropped")}


@contextlib.contextmanager
def _connect(target: Json, verb: str, seconds: float) -> Iterator[tuple[BinaryIO, str, str]]:
    with socket.socket() as connection, connection.makefile("rb") as stream:
        connection.settimeout(seconds)
        connection.connect((target["address"], target["port"]))
        connection.sendall(f"{target['ticket']} {verb}\n".encode())
        nonce, _, seen_as = stream.readline(128).decode(errors="replace").strip().partition(" ")
        if nonce != target["nonce"]:
            raise WrongPeer(f"another machine answered at {target['address']}")
        yield stream, connection.getsockname()[0], seen_as
