"""One connection to each host of an inventory, opened when first needed."""

import sys
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from functools import partial
from typing import Any, Generic, TypeVar

from raybootstrap.model.findings import Failure, Finding, error
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.transport import bootstrap
from raybootstrap.transport.agent import Agent, in_background
from raybootstrap.transport.stream import Stream, open_local

T = TypeVar("T")
LOGIN_SECONDS = 10
# Handshakes share this machine's processor, so a large fleet gets longer.
SECONDS_A_HOST, HOSTS_FOR_FREE = 0.1, 32
CALL_SECONDS = 40


class Outcomes(Generic[T]):
    def __init__(self, futures: dict[str, Future[T]]) -> None:
        self.values: dict[str, T] = {}
        self.findings: list[Finding] = []
        for host, future in futures.items():
            try:
                self.values[host] = future.result()
            except Failure as failure:
                self.findings += failure.findings

    def or_raise(self) -> dict[str, T]:
        if self.findings:
            raise Failure(*self.findings)
        return self.values


class Fleet:
    def __init__(self, inventory: Inventory, accept_new_keys: bool = False) -> None:
        self.inventory = inventory
        self.hosts = {host.name: host for host in inventory.hosts}
        self._accept_new_keys = accept_new_keys
        self._agents: dict[str, Future[Agent]] = {}
        self._lock = threading.Lock()
        self._extra_seconds = max(0, len(self.hosts) - HOSTS_FOR_FREE) * SECONDS_A_HOST

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._agents.values():
            if future.done() and not future.exception():
                future.result().close()

    def call(self, host: str, operation: str, patience: float = CALL_SECONDS, /, **arguments: Any) -> Any:
        """Runs `module.function` of raybootstrap.onhost on the host."""
        seconds = LOGIN_SECONDS + self._extra_seconds
        try:
            agent = self.connect(host).result(seconds)
        except FutureTimeout:
            remedy = "Check the host, its address and any jump host; `ssh` to it must work from here."
            raise Failure(error("host-unreachable", [host], f"No SSH login within {seconds:.0f} s.", remedy)) from None
        return agent.call(operation, arguments, patience + self._extra_seconds)

    def ask_head(self, operation: str, patience: float = CALL_SECONDS, /, **arguments: Any) -> Any:
        return self.call(self.inventory.head, operation, patience, **arguments)

    def each(self, hosts: Iterable[str], task: Callable[[str], T]) -> Outcomes[T]:
        """Runs the task for all hosts side by side. One's failure does not hide another's."""
        return Outcomes({host: in_background(partial(task, host)) for host in hosts})

    def ask_each(self, operation: str, arguments: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """A host that does not answer is left out."""
        return self.each(arguments, lambda host: self.call(host, operation, **arguments[host])).values

    def connect_early(self, only: Collection[str] = ()) -> None:
        """Gets the handshakes going while other work is done. The head is always among them."""
        for host in self.hosts:
            if not only or host in only or host == self.inventory.head:
                self.connect(host)

    def connect(self, host: str) -> Future[Agent]:
        """Returns at once. A connection that failed or dropped is made anew."""
        with self._lock:
            future = self._agents.get(host)
            if not future or (future.done() and (future.exception() or future.result().closed)):
                future = self._agents[host] = in_background(partial(self._start_agent, self.hosts[host]))
            return future

    def own_python(self, host: Host) -> str | None:
        """Set for a host whose agent runs in the user's own environment, with no login."""
        return sys.executable if host.is_local else None

    def open_stream(self, host: Host) -> Stream:
        if host.is_local:
            return open_local()
        from raybootstrap.transport.ssh import open_ssh

        return open_ssh(host, self._accept_new_keys, LOGIN_SECONDS + self._extra_seconds)

    def _start_agent(self, host: Host) -> Agent:
        greeting = bootstrap.greeting(self.inventory.name, host, self.own_python(host) or host.python)
        return Agent(host.name, self.open_stream(host), greeting)
