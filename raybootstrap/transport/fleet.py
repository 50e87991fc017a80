"""One connection to each host of an inventory, opened when first needed."""

import sys
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from raybootstrap.core.findings import Failure, Finding
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.transport import bootstrap
from raybootstrap.transport.agent import Agent, in_background
from raybootstrap.transport.credentials import Credentials
from raybootstrap.transport.logins import LOGIN_SECONDS, Logins
from raybootstrap.transport.stream import Stream, open_local

T = TypeVar("T")
# Handshakes share this machine's processor, so a large fleet gets longer.
SECONDS_A_HOST, HOSTS_FOR_FREE = 0.1, 32
CALL_SECONDS, ERRAND_SECONDS = 40, 3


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
    def __init__(self, inventory: Inventory, credentials: Credentials | None = None) -> None:
        self.use(inventory)
        self._credentials = credentials or Credentials()
        self._listed, self._known = set(self.hosts), dict(self.hosts)
        self.logins = Logins(lambda name: self._start_agent(self._known[name]), self._credentials)
        self._extra_seconds = max(0, len(self._known) - HOSTS_FOR_FREE) * SECONDS_A_HOST

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.logins.close()

    def use(self, inventory: Inventory) -> None:
        """Another head, or fewer hosts."""
        self.inventory, self.hosts = inventory, {host.name: host for host in inventory.hosts}

    def was_listed(self, name: str) -> bool:
        return name in self._listed

    def add_ways_in(self, hosts: Iterable[Host]) -> None:
        """Makes hosts callable that the inventory does not list."""
        self._known = {**{host.name: host for host in hosts}, **self._known}

    def call(self, host: str, operation: str, patience: float = CALL_SECONDS, /, **arguments: Any) -> Any:
        """Runs `module.function` of raybootstrap.onhost on the host."""
        return self.logins.agent(host).call(operation, arguments, patience + self._extra_seconds)

    def errand(self, host: str, operation: str, /, **arguments: Any) -> Any:
        """Like `call`, for work that takes long and keeps its own deadline."""
        reply = self.call(
            host, "rpc.background.begin", operation=operation, arguments=arguments, seconds=ERRAND_SECONDS
        )
        while not reply:
            reply = self.call(host, "rpc.background.follow", seconds=ERRAND_SECONDS)
        return reply["value"]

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
                self.logins.begin(host)

    def own_python(self, host: Host) -> str | None:
        """Set for a host whose agent runs in the user's own environment, with no login."""
        return sys.executable if host.is_local and not host.enter else None

    def open_stream(self, host: Host) -> Stream:
        if host.is_local:
            return open_local()
        from raybootstrap.transport.ssh import open_ssh

        return open_ssh(host, self._credentials, LOGIN_SECONDS + self._extra_seconds)

    def _start_agent(self, host: Host) -> Agent:
        greeting = bootstrap.greeting(self.inventory.name, host, self.own_python(host) or host.python)
        return Agent(host, self.open_stream(host), greeting)
