"""One run of the collective test on some of the ranks."""

from collections.abc import Iterable
from typing import NamedTuple

from raybootstrap.model.base import Frozen


class Seat(NamedTuple):
    host: str
    # LOCAL_RANK: which of the job's GPUs on the host.
    local: int


def by_host(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    grouped: dict[str, list[Seat]] = {}
    for seat in seats:
        grouped.setdefault(seat.host, []).append(seat)
    return grouped


class Trial(NamedTuple):
    seats: tuple[Seat, ...]
    collectives: tuple[str, ...]
    min_bytes: int
    max_bytes: int
    env: dict[str, str] = {}

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(seat.host for seat in self.seats))


class RankOutput(Frozen):
    # None while it runs, and if it had to be ended.
    status: int | None = None
    lines: tuple[str, ...] = ()
    nccl_lines: tuple[str, ...] = ()
    is_gone: bool = False
    stopped_pid: int | None = None
