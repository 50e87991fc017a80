"""The one way to ask hosts. The control machine does it over SSH, and the head through its helpers."""

from __future__ import annotations

import abc
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Generic, Iterable, TypeVar

from raybootstrap.core import debug
from raybootstrap.core.findings import Failure, Finding, error, internal_error
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.server import Problem, Reply, Request
from raybootstrap.onhost.rpc.session import OPERATIONS, Session

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")

R = TypeVar("R")


def in_background(task: Callable[[], R]) -> Future[R]:
    """On a daemon thread, so that a stuck resolver or socket can't keep the program from ending."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as problem:
            future.set_exception(problem)

    threading.Thread(target=run, daemon=True).start()
    return future


class Outcomes(Generic[R]):
    """Each host is in `values` or in `failures`."""

    def __init__(self, futures: dict[str, Future[R]]) -> None:
        self.values: dict[str, R] = {}
        self.failures: dict[str, Failure] = {}
        for host, future in futures.items():
            try:
                self.values[host] = future.result()
            except Failure as failure:
                self.failures[host] = failure

    @property
    def findings(self) -> list[Finding]:
        return [finding for failure in self.failures.values() for finding in failure.findings]

    def or_raise(self) -> dict[str, R]:
        if self.failures:
            raise Failure(*self.findings)
        return self.values


class Hosts(abc.ABC):
    """A call raises Failure, whose code is `host-unreachable` if the host did not answer."""

    @abc.abstractmethod
    def exchange(self, host: str, request: Request, seconds: float) -> Reply: ...

    def note_call(self, host: str, request: Request, failure: Failure | None, seconds: float) -> None:
        outcome = f"failed with {failure.findings[0].code}" if failure else "answered"
        debug.note(f"{host}: {_describe(request)} {outcome} after {seconds:.3f} s")

    def say_waiting(self, host: str, what: str) -> None:
        debug.note(f"{host} is waiting for {what}")

    def call(self, host: str, function: Callable[Concatenate[Session, P], R], /, *_: P.args, **keywords: P.kwargs) -> R:
        request = Request(module=function.__module__, function=function.__name__, arguments=dict(keywords))
        timing, start, failed = OPERATIONS[function], time.monotonic(), None
        try:
            send = self._exchange_in_steps if timing.is_long else self.exchange
            reply = send(host, request, timing.seconds)
            for text in reply["ignored"]:
                debug.note(f"{host}: {text}")
            if reply["problem"]:
                raise Failure(as_finding(host, reply["problem"]))
            value: R = reply["value"]
            return value
        except Failure as failure:
            failed = failure
            raise
        finally:
            self.note_call(host, request, failed, time.monotonic() - start)

    def call_each(
        self, hosts: Iterable[str], function: Callable[Concatenate[Session, P], R], /, *_: P.args, **keywords: P.kwargs
    ) -> Outcomes[R]:
        return self.each(hosts, lambda host: self.call(host, function, *_, **keywords))

    def each(self, hosts: Iterable[str], task: Callable[[str], R]) -> Outcomes[R]:
        """Runs the task for all hosts side by side. One's failure does not hide another's."""
        return Outcomes({host: in_background(partial(task, host)) for host in hosts})

    def _exchange_in_steps(self, host: str, request: Request, seconds: float) -> Reply:
        deadline, said = time.monotonic() + seconds, ""
        progress = self.call(host, server.begin, request=request)
        while not (reply := progress["reply"]):
            if time.monotonic() > deadline:
                message = f"It answers, but has not finished a step after {seconds:.0f} s."
                raise Failure(error("host-refused", [host], message, "Look for a mount that hangs there."))
            if progress["waiting_for"] not in ("", said):
                said = progress["waiting_for"]
                self.say_waiting(host, said)
            progress = self.call(host, server.follow, task=progress["task"])
        return reply


def as_finding(host: str, problem: Problem) -> Finding:
    text = problem["message"].strip()
    if problem["code"] == "internal-error":
        return internal_error(f"raybootstrap's own code failed on {host}:\n{text}")
    return error(problem["code"], [host], f"{text[0].upper()}{text[1:].rstrip('.')}.", problem["remedy"])


def _describe(request: Request) -> str:
    """Text may hold secrets, so of that only a job's id is shown."""

    def shown(name: str, value: Any) -> str:
        return repr(value) if name == "job" or value is None or isinstance(value, (int, float)) else "..."

    arguments = ", ".join(f"{name}={shown(name, value)}" for name, value in request["arguments"].items())
    return f"{request['module'].rpartition('.')[2]}.{request['function']}({arguments})"
