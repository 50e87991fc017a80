"""Dials peers' listeners."""

from __future__ import annotations

import errno
import hmac
import select
import socket
import struct
import time
from typing import Generator, Mapping, TypedDict

from raybootstrap.core.routes import Outcome
from raybootstrap.onhost.network.listener import BULK, FLOOD, GREET, PROOF_BYTES, Credentials, opening, proof
from raybootstrap.onhost.rpc.frames import read_json
from raybootstrap.onhost.rpc.session import Session, operation

# Long enough for one lost SYN to be sent again.
SECONDS = 2.5
# A peer that has accepted may be slow to answer, when every other host is dialling it too.
ANSWER_SECONDS = 4
AT_ONCE = 512
WARM_UP_SECONDS, MEASURE_SECONDS = 0.05, 0.2
OUTCOMES: dict[int, Outcome] = {
    errno.ECONNREFUSED: "refused",
    errno.ENETUNREACH: "unroutable",
    errno.EHOSTUNREACH: "unroutable",
}
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Target(Credentials):
    address: str


class Answer(TypedDict):
    """How one dial went. `core.routes.Dial` explains the fields."""

    outcome: Outcome
    source: str | None
    stalled: bool
    clock_ahead: float


def at(address: str, listener: Credentials) -> Target:
    return {**listener, "address": address}


def bare(address: str, port: int) -> Target:
    """Returns a target that is only connected to, with nothing sent."""
    return Target(address=address, port=port, key="")


def answering(addresses: Mapping[str, str], port: int) -> dict[str, bool]:
    """Returns whether each host can be reached from here. A refusal too shows that the path works."""
    answers = _greet_in_batches([bare(address, port) for address in addresses.values()])
    return {host: answer["outcome"] in ("ok", "refused") for host, answer in zip(addresses, answers)}


@operation()
def greet(session: Session, *, targets: list[Target]) -> list[Answer]:
    return _greet_in_batches(targets)


def _greet_in_batches(targets: list[Target]) -> list[Answer]:
    return [
        answer for start in range(0, len(targets), AT_ONCE) for answer in _greet_all(targets[start : start + AT_ONCE])
    ]


@operation()
def measure(session: Session, *, target: Target) -> float:
    """Measures Mbit/s from the target to here. It returns 0 if the transfer stalls."""
    try:
        with socket.create_connection((target["address"], target["port"]), SECONDS) as connection:
            connection.sendall(opening(target["key"], FLOOD))
            for seconds in (WARM_UP_SECONDS, MEASURE_SECONDS):
                start, received = time.monotonic(), 0
                while time.monotonic() - start < seconds:
                    received += len(connection.recv(1 << 18))
            return received * 8e-6 / (time.monotonic() - start)
    except OSError:
        return 0.0


def _greet_all(targets: list[Target]) -> list[Answer]:
    """Greets all targets at once, on one thread. It gives up when nothing at all has moved for a while."""
    answers = [Answer(outcome="dropped", source=None, stalled=False, clock_ahead=0) for _ in targets]
    poller = select.poll()
    talks: dict[int, tuple[Generator[int, None, None], Answer]] = {}

    def advance(descriptor: int) -> None:
        try:
            poller.register(descriptor, next(talks[descriptor][0]))
        except (OSError, StopIteration) as end:
            answer = talks.pop(descriptor)[1]
            poller.unregister(descriptor)
            if isinstance(end, OSError) and answer["outcome"] == "dropped":
                answer["outcome"] = OUTCOMES.get(end.errno or 0, "dropped")

    for target, answer in zip(targets, answers):
        connection = socket.socket()
        talks[connection.fileno()] = (_talk(connection, target, answer), answer)
        poller.register(connection)
        advance(connection.fileno())
    while talks:
        accepted = any(answer["source"] for _, answer in talks.values())
        if not (ready := poller.poll(1000 * (ANSWER_SECONDS if accepted else SECONDS))):
            break
        for descriptor, _ in ready:
            advance(descriptor)
    for talk, _ in talks.values():
        talk.close()
    return answers


def _talk(connection: socket.socket, target: Target, answer: Answer) -> Generator[int, None, None]:
    """Yields what it waits for, and leaves in `answer` how far it got."""
    with connection:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        if (problem := connection.connect_ex((target["address"], target["port"]))) == errno.EINPROGRESS:
            yield select.POLLOUT
            problem = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if problem:
            raise OSError(problem, "")
        answer["source"] = connection.getsockname()[0]
        if not target["key"]:
            answer["outcome"] = "ok"
            return
        asked, said = time.time(), opening(target["key"], GREET)
        connection.send(said)
        yield select.POLLIN
        if not hmac.compare_digest(connection.recv(PROOF_BYTES), proof(target["key"], said)):
            answer["outcome"] = "stranger"
            return
        seen = read_json(connection.recv)
        if seen["seen_as"] != answer["source"]:
            answer["outcome"] = "translated"
            return
        # Only the part of the difference that the time in flight can't explain.
        ahead = seen["clock"] - min(max(seen["clock"], asked), time.time())
        answer.update({"outcome": "ok", "stalled": True, "clock_ahead": round(ahead, 1)})
        connection.send(b"!")
        received = 0
        while received < len(BULK):
            yield select.POLLIN
            if not (data := connection.recv(len(BULK))):
                return
            received += len(data)
        answer["stalled"] = False
