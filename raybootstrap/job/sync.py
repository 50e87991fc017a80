"""A barrier, and small exchanges, for ranks of any engine. Needs neither torch nor Ray."""

from __future__ import annotations

import base64
import os
import pickle
import threading
from collections import Counter
from typing import Any, TypeVar

from raybootstrap.core.jobs.ranks import RENDEZVOUS_VARIABLE
from raybootstrap.core.names import NODE_DIR_VARIABLE
from raybootstrap.job.identity import identify
from raybootstrap.onhost.controller.barrier_server import key_of
from raybootstrap.onhost.rpc.connection import dial

T = TypeVar("T")
DEFAULT_SECONDS = 1800.0
MOST_BYTES = 1 << 20
# A reply has every rank's value, so it may be as long as a frame can be.
MOST_REPLY_BYTES = 1 << 32
# The time-out is the meeting point's to declare; this is for when that has gone silent.
ANSWER_SECONDS = 30

_rounds: Counter[tuple[str, str]] = Counter()
_thread = threading.local()


class BarrierTimeout(TimeoutError):
    """Raised when some ranks do not reach a barrier in time. `missing` has the ranks that did not arrive, by host."""

    def __init__(self, message: str, missing: dict[str, list[int]] | None = None) -> None:
        super().__init__(message)
        self.missing = missing or {}


def barrier(name: str = "barrier", timeout: float = DEFAULT_SECONDS) -> None:
    """Returns once every rank has called it with this name, as many times as this one has."""
    _meet("barrier", name, None, timeout)


def broadcast(value: T, source: int = 0, *, name: str = "broadcast", timeout: float = DEFAULT_SECONDS) -> T:
    """Returns the value of rank `source`, on every rank."""
    identity = identify()
    if not 0 <= source < identity.size:
        raise ValueError(f"broadcast from rank {source}, but the ranks are 0 to {identity.size - 1}")
    values = _meet(f"broadcast from rank {source}", name, _pack(value) if identity.rank == source else None, timeout)
    return _unpack(values[source])  # type: ignore[no-any-return]


def all_gather(value: T, *, name: str = "all_gather", timeout: float = DEFAULT_SECONDS) -> list[T]:
    """Returns every rank's value, in rank order."""
    return [_unpack(packed) for packed in _meet("all_gather", name, _pack(value), timeout)]


def _meet(kind: str, name: str, value: str | None, timeout: float) -> list[str]:
    identity, title = identify(), f"{kind} {name!r}"
    _rounds[identity.group, title] += 1
    number = _rounds[identity.group, title]
    place = {"round": f"{identity.group} {title} {number}", "rank": identity.rank, "size": identity.size}
    reply = _ask({**place, "host": identity.host, "value": value, "seconds": timeout}, timeout + ANSWER_SECONDS)
    if "values" in reply:
        return list(reply["values"])
    missing = identity.absent(dict(reply["arrived"]))
    who = "; ".join(f"rank {', '.join(map(str, ranks))} on {host}" for host, ranks in missing.items())
    raise BarrierTimeout(f"{title} (call {number}) timed out. These did not arrive: {who}", missing)


def _ask(message: dict[str, Any], seconds: float) -> Any:
    if RENDEZVOUS_VARIABLE not in os.environ:
        raise RuntimeError("There is no job to meet in. Start this with `raybootstrap submit`.")
    address = os.environ[RENDEZVOUS_VARIABLE]
    # A forked child must not share its parent's connection, nor may a call that was interrupted be resumed.
    key, link = vars(_thread).pop("link", (None, None))
    try:
        if key != (os.getpid(), address):
            host, _, port = address.rpartition(":")
            link = dial((host, int(port)), key_of(os.environ[NODE_DIR_VARIABLE]), ANSWER_SECONDS)
        link.settimeout(min(seconds, threading.TIMEOUT_MAX / 2))
        link.send_json(message)
        reply = link.receive_json(MOST_REPLY_BYTES)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"The job's meeting point on the head, {address}, does not answer: {error}") from None
    _thread.link = (os.getpid(), address), link
    return reply


def _pack(value: object) -> str:
    content = pickle.dumps(value)
    if len(content) > MOST_BYTES:
        raise ValueError(
            f"This value takes {len(content):,} bytes; the limit is {MOST_BYTES:,}. Use your engine's own."
        )
    return base64.b64encode(content).decode()


def _unpack(packed: str) -> Any:
    return pickle.loads(base64.b64decode(packed))
