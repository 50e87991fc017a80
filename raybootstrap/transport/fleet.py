"""One connection to each host of an inventory, opened when first needed."""

import copy
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from raybootstrap.core import debug
from raybootstrap.core.findings import Failure, error
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.rpc.hosts import Hosts, Outcomes
from raybootstrap.onhost.rpc.server import Reply, Request
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.transport import bootstrap
from raybootstrap.transport.agent import Agent
from raybootstrap.transport.credentials import Credentials
from raybootstrap.transport.logins import LOGIN_SECONDS, Logins
from raybootstrap.transport.stored_hosts import made_safe
from raybootstrap.transport.stream import Stream, open_local

P = ParamSpec("P")
R = TypeVar("R")
# Handshakes share this machine's processor, so a large fleet gets longer.
SECONDS_A_HOST, HOSTS_FOR_FREE = 0.1, 32
IMPORT_SECONDS = 120
WORTH_ANOTHER_LOGIN_BYTES = 32 << 20


class Fleet(Hosts):
    def __init__(
        self, inventory: Inventory, credentials: Credentials | None = None, emit: Emit = lambda event: None
    ) -> None:
        self.use(inventory)
        self._credentials, self._emit = credentials or Credentials(), emit
        self.prompt = self._credentials.prompt
        self._listed, self._known = set(self.hosts), dict(self.hosts)
        self.logins = Logins(lambda name: self._start_agent(self._known[name]), self._credentials)
        self._extra_seconds = max(0, len(self._known) - HOSTS_FOR_FREE) * SECONDS_A_HOST
        self._awaited: set[str] = set()
        self._given_up: set[str] = set()
        self._bare: Fleet | None = None
        self._making_bare = threading.Lock()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.logins.close()
        if self._bare:
            self._bare.close()

    @property
    def bare(self) -> "Fleet":
        """The same hosts, outside the containers of `image`. That takes a second login."""
        with self._making_bare:
            if self.inventory.image and not self._bare:
                bare = copy.copy(self)
                bare.use(self.inventory.model_copy(update={"image": None}))
                bare.logins = Logins(lambda name: bare._start_agent(bare._known[name]), self._credentials)
                self._bare = bare
        return self._bare or self

    def use(self, inventory: Inventory) -> None:
        """Goes on with another head, or with fewer hosts."""
        self.inventory, self.hosts = inventory, {host.name: host for host in inventory.hosts}

    def was_listed(self, name: str) -> bool:
        return name in self._listed

    def each_listed_first(self, hosts: Iterable[str], task: Callable[[str], R]) -> Outcomes[R]:
        """Like `each`, for a task that must not run twice at once on a machine that has been given another name."""
        names = list(hosts)
        listed = self.each(filter(self.was_listed, names), task)
        rest = self.each((name for name in names if not self.was_listed(name)), task)
        listed.values.update(rest.values)
        listed.failures.update(rest.failures)
        return listed

    def add_unlisted(self, stored: Iterable[Host]) -> list[str]:
        """Makes hosts callable that only other hosts have a record of. Returns those that now are."""
        safe = {host.name: self._known.get(host.name) or made_safe(host, self.inventory) for host in stored}
        self._known.update({name: host for name, host in safe.items() if host})
        return [name for name, host in safe.items() if host]

    def give_up_on(self, hosts: Iterable[str]) -> None:
        """Marks hosts that are known not to answer, so that nothing waits for them again."""
        self._given_up = set(hosts)

    def exchange(self, host: str, request: Request, seconds: float) -> Reply:
        if host in self._given_up:
            raise Failure(error("host-unreachable", [host], "It does not answer.", "Check that it is up."))
        return self.logins.agent(host).exchange(request, seconds + self._extra_seconds)

    def say_waiting(self, host: str, what: str) -> None:
        """Tells the user what a host is waiting for. Each thing is said once, since all hosts are often slow alike."""
        if what not in self._awaited:
            self._awaited.add(what)
            self._emit(Note(f"{host}: waiting for {what}."))

    def ask_head(self, function: Callable[Concatenate[Session, P], R], /, *_: P.args, **keywords: P.kwargs) -> R:
        return self.call(self.inventory.head, function, *_, **keywords)

    def connect_early(self, only: Collection[str] = ()) -> None:
        """Gets the handshakes going while other work is done. The head is always among them."""
        for host in self.hosts:
            if not only or host in only or host == self.inventory.head:
                self.logins.begin(host)

    def speed_up(self, name: str, size: int) -> None:
        """Switches the host to the system's ssh before `size` bytes move, if that pays and it can log in.

        That starts a new session.
        """
        if size >= WORTH_ANOTHER_LOGIN_BYTES and self.logins.agent(name).is_slow:
            from raybootstrap.transport.system_ssh import try_system_ssh

            host = self._known[name]
            if isinstance(stream := try_system_ssh(host, False, LOGIN_SECONDS, for_bulk=True), str):
                debug.note(f"{name}: the system's ssh can't log in, so files move more slowly: {stream}")
            else:
                self.logins.replace(name, Agent(host, stream, self._greeting(host)))

    def own_python(self, host: Host) -> str | None:
        """Returns this process's Python if the host's agent runs in the user's own environment, with no login."""
        return sys.executable if host.is_local and not host.enter and not self.inventory.image else None

    def open_stream(self, host: Host) -> Stream:
        if host.is_local:
            return open_local()
        # The time that this machine takes to import its SSH library is not the host's.
        self.logins.allow(host.name, IMPORT_SECONDS)
        from raybootstrap.transport.ssh import open_ssh

        self.logins.allow(host.name, LOGIN_SECONDS)
        seconds, allow = LOGIN_SECONDS + self._extra_seconds, partial(self.logins.allow, host.name)
        return open_ssh(host, self._credentials, seconds, allow, self.logins.new_far_end(host.name))

    def _start_agent(self, host: Host) -> Agent:
        greeting = self._greeting(host)
        return Agent(host, self.open_stream(host), greeting)

    def _greeting(self, host: Host) -> bytes:
        return bootstrap.greeting(
            self.inventory.name, host, self.own_python(host) or host.python, bool(self.inventory.image)
        )
