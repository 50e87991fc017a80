"""The debug log: each remote call, and each error that was passed over."""

from __future__ import annotations

import re
from types import TracebackType
from typing import Callable

SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")

_listeners: list[Callable[[str], object]] = []


def listen(listener: Callable[[str], object]) -> None:
    _listeners.append(listener)


def note(text: str) -> None:
    for listener in _listeners:
        listener(SECRET_IN_URL.sub("(hidden)@", text))


class ignoring:
    """Like `contextlib.suppress`, but the error goes to the debug log, with why it does no harm."""

    def __init__(self, *kinds: type[BaseException], because: str) -> None:
        self._kinds, self._reason = kinds, because

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, problem: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(problem, self._kinds):
            return False
        note(f"ignored {type(problem).__name__}: {problem} ({self._reason})")
        return True
