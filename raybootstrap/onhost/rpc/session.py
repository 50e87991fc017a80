"""What one connection to a host remembers, and which functions may be called through it."""

from __future__ import annotations

import itertools
import os
from typing import IO, TYPE_CHECKING, Any, Callable, NamedTuple, TypeVar

if TYPE_CHECKING:
    import socket

    from raybootstrap.onhost.rpc.server import Reply
    from raybootstrap.onhost.system.timeouts import Task

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Session:
    def __init__(self, sources: dict[str, str], cluster: str, host: str) -> None:
        self.sources = sources
        self.cluster = cluster
        self.host = host
        # Kept here so that secrets in a user's shell never leave the host.
        self.login_env: dict[str, str] = {}
        # The lock of `up` and `down`, while this session holds it.
        self.lock: socket.socket | None = None
        # None while a request is being answered.
        self.idle_since: float | None = None
        # While this is set, the session ends once it has been idle for so many seconds.
        self.idle_limit: float | None = None
        # Set by a request after which the stream carries something else, until this returns.
        self.takeover: Callable[[IO[bytes], IO[bytes]], None] | None = None
        self.tasks: dict[int, Task[Reply]] = {}
        # Far from those of a session that this one replaces, so that no answer is taken for another's.
        self.task_numbers = itertools.count(int.from_bytes(os.urandom(5), "big"))
        # What a long operation is waiting for, to be shown to the user.
        self.waiting_for = ""
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """Returns what one feature remembers for this connection. It is made when first asked for."""
        if kind not in self._states:
            self._states.setdefault(kind, kind())
        state: T = self._states[kind]
        return state


class Timing(NamedTuple):
    seconds: float
    # It runs in the background and is asked after every few seconds, so that a dead host is noticed early.
    is_long: bool


# For an operation that ends by other means, like a transfer that stalls or a host that is lost.
ENDLESS_SECONDS = 30 * 86400
OPERATIONS: dict[Callable[..., Any], Timing] = {}


def operation(seconds: float = 40, *, is_long: bool = False) -> Callable[[F], F]:
    """Lets a function be called from elsewhere. It takes the session and keywords; they and its result are JSON."""

    def register(function: F) -> F:
        OPERATIONS[function] = Timing(seconds, is_long)
        return function

    return register
