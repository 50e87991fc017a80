"""Runs things that may hang, and gives up on them in time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any, Callable, TypeVar

from raybootstrap.onhost.rpc.session import Json

T = TypeVar("T")
_groups: set[int] = set()


def run(
    argv: list[str], env: dict[str, str], seconds: float, stdin: str = "", merged: bool = False, **options: Any
) -> Json:
    """The status is None if it ran out of time."""
    # Files, not pipes: a daemon that it starts would hold a pipe open for ever.
    with _scratch() as given, _scratch() as out, _scratch() as err:
        given.write(stdin.encode())
        given.seek(0)
        try:
            process = subprocess.Popen(
                argv, env=env, stdin=given, stdout=out, stderr=out if merged else err, start_new_session=True, **options
            )
        except OSError as error:
            return {"status": 127, "stdout": "", "stderr": str(error)}
        _groups.add(process.pid)
        status = in_parallel([process.wait], seconds)[0]
        _groups.discard(process.pid)
        if status is None:
            _kill(process.pid)
        out.seek(0)
        err.seek(0)
        return {"status": status, "stdout": os.fsdecode(out.read()), "stderr": os.fsdecode(err.read())}


def kill_what_still_runs() -> None:
    for group in list(_groups):
        _kill(group)


def _kill(group: int) -> None:
    # Not waited for: a process stuck in the kernel does not die.
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)


def in_parallel(tasks: list[Callable[[], T]], seconds: float) -> list[T | None]:
    """None stands for a task that is still running, or that met an OSError."""
    results: list[T | None] = [None] * len(tasks)

    def attempt(index: int) -> None:
        with contextlib.suppress(OSError):
            results[index] = tasks[index]()

    threads = [threading.Thread(target=attempt, args=(index,), daemon=True) for index in range(len(tasks))]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(results)


def _scratch() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("scratch"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()
