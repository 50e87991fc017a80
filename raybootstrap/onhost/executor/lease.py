"""Ends a host's ranks when their controller has been silent for so long that it may start others.

A lease counts from the last answer that the controller is known to have got. The controller counts from when it got
that answer, and waits longer. So however late a message is, the ranks are gone first.
"""

from __future__ import annotations

import os
import threading
import time

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.system import processes

# The lease is this much shorter than the controller's patience, for the kill.
MARGIN_SECONDS = 2
LOOK_SECONDS = 0.25


class Giver:
    """In the executor. The end of the lease is a file's time, which can be set on a full disk too."""

    def __init__(self, relay: str, seconds: float) -> None:
        self._path, self._seconds = _path(relay), seconds - MARGIN_SECONDS
        self._answered: float | None = None
        with open(self._path, "w"):
            os.utime(self._path, (0, 0))

    def renew(self) -> None:
        """A new call shows that the last answer arrived."""
        with ignoring(FileNotFoundError, because="the supervisor has ended"):
            os.utime(self._path, (0, (self._answered or time.monotonic()) + self._seconds))

    def note_answer(self) -> None:
        self._answered = time.monotonic()


def enforce(relay: str) -> None:
    """In the supervisor, on a thread, since its main one may be held up by the job's output."""
    try:
        descriptor = os.open(_path(relay), os.O_RDONLY)
    except FileNotFoundError:
        return

    def watch() -> None:
        while not 0 < os.fstat(descriptor).st_mtime < time.monotonic():
            time.sleep(LOOK_SECONDS)
        processes.kill_all(lambda: processes.descendants([os.getpid()]), 10)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _path(relay: str) -> str:
    return f"{relay}.lease"
