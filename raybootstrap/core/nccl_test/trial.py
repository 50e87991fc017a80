"""One run of the collective test on some of the ranks."""

from collections.abc import Iterable
from typing import NamedTuple

from raybootstrap.model.base import Frozen


class GpuSlot(NamedTuple):
    host: str
    # LOCAL_RANK: which of the job's GPUs on the host.
    local: int


def by_host(slots: Iterable[GpuSlot]) -> dict[str, list[GpuSlot]]:
    grouped: dict[str, list[GpuSlot]] = {}
    for slot in slots:
        grouped.setdefault(slot.host, []).append(slot)
    return grouped


class Trial(NamedTuple):
    slots: tuple[GpuSlot, ...]
    collectives: tuple[str, ...]
    min_bytes: int
    max_bytes: int
    env: dict[str, str] = {}

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(slot.host for slot in self.slots))


class RankOutput(Frozen):
    # None while it runs, and if it had to be ended.
    status: int | None = None
    lines: tuple[str, ...] = ()
    nccl_lines: tuple[str, ...] = ()
    is_gone: bool = False
    stopped_pid: int | None = None
