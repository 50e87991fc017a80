"""A job's executors, one on each of its hosts, as the controller sees them."""

from __future__ import annotations

from typing import Callable, Optional, Protocol, Sequence

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.jobs.protocol import Event, Order
from raybootstrap.core.jobs.records import FailureRecord, SlotRecord
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.executor.host_executor import HostExecutor
from raybootstrap.onhost.store.health_files import HealthView

# Given a host and for how long its executor has not answered, says why it counts as lost, if it does.
IsLost = Callable[[str, float], Optional[str]]


class NotReady(Exception):
    """A host could not be readied for an attempt."""

    def __init__(self, failure: FailureRecord) -> None:
        super().__init__(failure.summary)
        self.failure = failure


class Executors(Protocol):
    slots: list[SlotRecord]

    def open(self, lease: Lease | None = None) -> int:
        """Readies every host for an attempt, and returns a free port on the first. Raises NotReady."""

    def order(self, host: str, orders: Sequence[Order]) -> None: ...

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        """Waits for events, and returns each with its host. A host's last is `closed` or `lost`."""

    def close(self) -> None:
        """Tells every host to end what still runs."""

    def gpu_ids(self, host: str) -> list[str]:
        """As in the ranks' CUDA_VISIBLE_DEVICES there. Known once it has been opened."""

    def health(self) -> dict[str, HealthView]:
        """Reads the health of the hosts that answer."""

    def release(self) -> None:
        """Gives the hosts and their GPUs back."""


class LocalExecutors:
    """The head alone, for a driver."""

    def __init__(self, job: str, node: NodeRecord) -> None:
        self.slots = [SlotRecord(host=node["name"], address=node["address"], processes=1, gpus=0)]
        self._executor = HostExecutor(job)

    def open(self, lease: Lease | None = None) -> int:
        self._executor.open(str(lease) if lease else None)
        return 0

    def order(self, host: str, orders: Sequence[Order]) -> None:
        self._executor.order(orders)

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        return [(self.slots[0]["host"], event) for event in self._executor.events(seconds)]

    def close(self) -> None:
        self._executor.close()

    def gpu_ids(self, host: str) -> list[str]:
        return []

    def health(self) -> dict[str, HealthView]:
        return {self.slots[0]["host"]: self._executor.health()}

    def release(self) -> None:
        self._executor.close()
