"""The stations of one job, as the code that directs them sees them."""

from __future__ import annotations

from typing import Any, Protocol

from raybootstrap.onhost.executor.host_executor import HostExecutor
from raybootstrap.onhost.rpc.session import Json


class HostLost(Exception):
    def __init__(self, host: str, reason: str) -> None:
        super().__init__(reason)
        self.host = host


class Executors(Protocol):
    hosts: list[str]

    def open(self) -> int:
        """Readies every host for an attempt, and returns a free port on the first."""

    def order(self, host: str, orders: list[Json]) -> None: ...

    def events(self, seconds: float) -> list[Json]:
        """Each has a `kind` and a `host`. A host's last is `closed` or `lost`."""

    def close(self) -> None:
        """Tells every host to end what still runs."""


class LocalExecutors:
    """The head alone, for a driver."""

    def __init__(self, job: str, host: str) -> None:
        self.hosts = [host]
        self._station = HostExecutor(job)

    def open(self) -> int:
        self._station.open()
        return 0

    def order(self, host: str, orders: list[Json]) -> None:
        self._station.order(orders)

    def events(self, seconds: float) -> list[Any]:
        return [{**event, "host": self.hosts[0]} for event in self._station.events(seconds)]

    def close(self) -> None:
        self._station.close()
