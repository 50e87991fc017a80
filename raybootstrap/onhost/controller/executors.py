"""A job's executors, one on each of its hosts, as the controller sees them."""

from __future__ import annotations

from typing import Protocol, Sequence

from raybootstrap.core.jobs.protocol import Event, Order
from raybootstrap.core.jobs.records import FailureRecord, SlotRecord
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.executor.host_executor import HostExecutor


class NotReady(Exception):
    """A host could not be readied for an attempt."""

    def __init__(self, failure: FailureRecord, is_lost: bool) -> None:
        super().__init__(failure["summary"])
        self.failure, self.is_lost = failure, is_lost


class Executors(Protocol):
    slots: list[SlotRecord]

    def open(self) -> int:
        """Readies every host for an attempt, and returns a free port on the first. Raises NotReady."""

    def order(self, host: str, orders: Sequence[Order]) -> None: ...

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        """Each with its host. A host's last is `closed` or `lost`."""

    def close(self) -> None:
        """Tells every host to end what still runs."""

    def gpu_ids(self, host: str) -> list[str]:
        """As in the ranks' CUDA_VISIBLE_DEVICES there. Known once it has been opened."""

    def release(self) -> None:
        """Gives the hosts and their GPUs back."""


class LocalExecutors:
    """The head alone, for a driver."""

    def __init__(self, job: str, node: NodeRecord) -> None:
        self.slots = [SlotRecord(host=node["name"], address=node["address"], processes=1, gpus=0)]
        self._executor = HostExecutor(job)

    def open(self) -> int:
        self._executor.open()
        return 0

    def order(self, host: str, orders: Sequence[Order]) -> None:
        self._executor.order(orders)

    def events(self, seconds: float) -> list[tuple[str, Event]]:
        return [(self.slots[0]["host"], event) for event in self._executor.events(seconds)]

    def close(self) -> None:
        self._executor.close()

    def gpu_ids(self, host: str) -> list[str]:
        return []

    def release(self) -> None:
        pass
