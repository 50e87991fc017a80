"""Answers requests, one JSON line each, until the other end hangs up.

Both ends are of one release, since the control machine sends this code with each connection.
"""

from __future__ import annotations

import errno
import importlib
import json
import os
import signal
import sys
import threading
import time
from collections import deque
from typing import Any, NoReturn, TypedDict

from raybootstrap.core import debug
from raybootstrap.core.names import SHIELD_VARIABLE
from raybootstrap.onhost.rpc.session import OPERATIONS, Session, operation
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.refusal import Refusal

# Start-up files may print anything, so replies are marked.
REPLY_MARK = b"\x1eraybootstrap "
POLL_SECONDS = 4
IDLE_TICK_SECONDS = 1
# An OSError of any other kind means that our code is wrong.
REMEDIES = {
    errno.ENOSPC: "Free some space there.",
    errno.EDQUOT: "Free some of your quota there.",
    errno.EROFS: "Make that file system writable.",
    errno.EACCES: "Give your login the right to it.",
    errno.EPERM: "Give your login the right to it.",
    errno.EIO: "Check that disk, or its file server.",
    errno.ESTALE: "Mount that share again.",
    errno.ENOTCONN: "Mount that share again.",
    errno.EMFILE: "Raise your limit on open files there.",
    errno.ENFILE: "Raise the host's limit on open files.",
    errno.ENOMEM: "Free some memory there.",
    errno.EAGAIN: "Raise your limit on processes there.",
}

_ignored: deque[str] = deque(maxlen=100)
_taking_ignored = threading.Lock()


class Request(TypedDict):
    module: str
    function: str
    arguments: dict[str, Any]


class Problem(TypedDict):
    # A finding's code, message and remedy.
    code: str
    message: str
    remedy: str


class Reply(TypedDict):
    value: Any
    problem: Problem | None
    # For the debug log.
    ignored: list[str]


class Progress(TypedDict):
    task: int
    # None while it runs.
    reply: Reply | None
    waiting_for: str


def serve(sources: dict[str, str]) -> None:
    if SHIELD_VARIABLE in os.environ:
        # All that starts from here inherits the mask, Ray too.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session = open_session(sources, **json.loads(sys.stdin.buffer.readline()))
    try:
        for line in sys.stdin.buffer:
            session.idle_since = None
            replies.write(b"\n" + REPLY_MARK + json.dumps(answer(session, json.loads(line))).encode() + b"\n")
            replies.flush()
            if session.takeover:
                session.takeover(sys.stdin.buffer, replies)
            session.takeover, session.idle_since = None, time.monotonic()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        end_process()


def end_process() -> NoReturn:
    timeouts.kill_what_still_runs()
    # A thread stuck on a dead mount must not keep us here.
    os._exit(0)


def end_when_idle(session: Session, seconds: float) -> None:
    """Ends this process if no request comes for so long, until `session.idle_limit` is cleared.

    sshd does not notice a laptop that has gone to sleep, so the session would keep what it holds for hours.
    """
    session.idle_limit = seconds
    threading.Thread(target=_enforce_idle_limit, args=(session,), daemon=True).start()


def _enforce_idle_limit(session: Session) -> None:
    # Ticks are counted, so that time in which this host itself was suspended is not held against the other end.
    idle_since, ticks = session.idle_since, 0
    while limit := session.idle_limit:
        ticks = ticks + 1 if idle_since is not None and idle_since == session.idle_since else 0
        if ticks * IDLE_TICK_SECONDS >= limit:
            end_process()
        idle_since = session.idle_since
        time.sleep(IDLE_TICK_SECONDS)


def open_session(sources: dict[str, str], cluster: str, host: str) -> Session:
    debug.listen(_ignored.append)
    return Session(sources, cluster, host)


def answer(session: Session, request: Request) -> Reply:
    reply = Reply(value=None, problem=None, ignored=[])
    try:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        if function not in OPERATIONS:
            raise TypeError(f"{request['function']} is not an operation")
        reply["value"] = function(session, **request["arguments"])
    except Exception as error:
        reply["problem"] = problem_of(error)
    with _taking_ignored:
        reply["ignored"] = [_ignored.popleft() for _ in range(len(_ignored))]
    return reply


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Refusal):
        return Problem(code=error.code, message=str(error), remedy=error.remedy)
    if isinstance(error, OSError) and error.errno in REMEDIES:
        where = f": {error.filename}" if error.filename else ""
        return Problem(code="host-refused", message=f"{error.strerror}{where}", remedy=REMEDIES[error.errno])
    import traceback

    lines = traceback.format_exception(type(error), error, error.__traceback__)
    return Problem(code="internal-error", message="".join(lines), remedy="")


# It waits its turn behind other requests.
@operation(300)
def keep_alive(session: Session) -> None:
    """Keeps a session that has nothing else to do within its idle limit."""


@operation(20)
def ping(session: Session) -> None:
    """Shows whether the host answers."""


@operation()
def begin(session: Session, *, request: Request) -> Progress:
    task = next(session.task_numbers)
    session.tasks[task] = timeouts.Task(lambda: answer(session, request))
    return follow(session, task=task)


@operation()
def follow(session: Session, *, task: int) -> Progress:
    if task not in session.tasks:
        raise Refusal("The connection dropped, and the work with it", "Try again.", "host-unreachable")
    if reply := session.tasks[task].wait(POLL_SECONDS):
        del session.tasks[task]
    return Progress(task=task, reply=reply, waiting_for=session.waiting_for)
