"""An agent that another agent starts on its own host, for operations that may hang or crash their process."""

from __future__ import annotations

import json
import marshal
import subprocess
import time
import zlib
from typing import TYPE_CHECKING, Callable, TypeVar

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.server import REPLY_MARK, Reply, Request
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.refusal import Refusal

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")
R = TypeVar("R")

CALL_SECONDS = 2.5
# One that still gets the processor is slow, not hung.
BUSY_SECONDS = 30
LOADER = "raybootstrap/onhost/rpc/loader.py"


class ChildAgent:
    def __init__(self, session: Session, python: str, env: dict[str, str]) -> None:
        # Our code is not on the host's disk, so it goes with the first request, as it does over SSH.
        packed = zlib.compress(marshal.dumps((session.sources, "", {}), 4), 0)
        identity = json.dumps({"cluster": session.cluster, "host": session.host}).encode()
        self._unsent = b"%d\n%b%b\n" % (len(packed), packed, identity)
        self._complaints = timeouts.scratch_file()
        self._process = subprocess.Popen(
            [python, "-I", "-S", "-c", session.sources[LOADER]],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            start_new_session=True,
        )

    def call(self, function: Callable[Concatenate[Session, P], R], /, *_: P.args, **keywords: P.kwargs) -> R:
        """Raises Refusal if the operation fails, crashes or hangs."""
        request = Request(module=function.__module__, function=function.__name__, arguments=dict(keywords))
        data, self._unsent = self._unsent + json.dumps(request).encode() + b"\n", b""
        if not (line := self._await(timeouts.Task(lambda: self._exchange(data)))):
            raise Refusal(self._why_it_ended())
        reply: Reply = json.loads(line[len(REPLY_MARK) :])
        if reply["problem"]:
            raise Refusal(**reply["problem"])
        value: R = reply["value"]
        return value

    def kill(self) -> None:
        self._process.kill()
        # A process that is stuck in a driver does not die, so nothing may wait for it.
        timeouts.Task(self._process.wait)

    def _exchange(self, data: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        with ignoring(BrokenPipeError, because="why it ended is read next"):
            self._process.stdin.write(data)
            self._process.stdin.flush()
        return next((line for line in self._process.stdout if line.startswith(REPLY_MARK)), b"")

    def _await(self, exchange: timeouts.Task[bytes]) -> bytes:
        deadline, line = time.monotonic() + BUSY_SECONDS, exchange.wait(CALL_SECONDS - 0.5)
        while line is None:
            work_before = processes.work_done(self._process.pid)
            line = exchange.wait(0.5)
            if line is None and (processes.work_done(self._process.pid) == work_before or time.monotonic() > deadline):
                self.kill()
                raise Refusal("the test hung, and was killed")
        return line

    def _why_it_ended(self) -> str:
        status = timeouts.Task(self._process.wait).wait(0.5)
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines and status == 1 else f"the test crashed, with status {status}"
