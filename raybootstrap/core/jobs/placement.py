"""Which hosts and GPUs a job's ranks get."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple, Sequence

from raybootstrap.core.compare import grouped
from raybootstrap.core.findings import Finding, Severity
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import SlotRecord


class NeverFits(Exception):
    """Too few hosts are up, or they have too few GPUs."""


class RayNode(NamedTuple):
    id: str
    address: str
    gpus: int
    cpus: int
    hostname: str = ""


def first_gpus(count: int, mask: str | None) -> list[str]:
    """Names the GPUs of a Ray node that has so many, as Ray does."""
    return mask.split(",")[:count] if mask else [str(number) for number in range(count)]


def in_mask_order(gpus: Sequence[str], mask: str | None) -> list[str]:
    """Ray hands out its GPUs in any order. LOCAL_RANK follows the order of the plan, which is the mask's."""
    if mask is None:
        return sorted(gpus, key=int)
    entries = [entry.strip() for entry in mask.split(",")]
    return sorted((gpu.strip() for gpu in gpus), key=entries.index)


def following(hosts: Sequence[str], slots: list[SlotRecord], nodes: int, with_spares: bool) -> list[SlotRecord]:
    """Chooses the slots of a job that reads what another left on these hosts. Each rank gets the same host.

    Where it can't have them, or needs more, the other slots follow.
    """
    by_host = {slot["host"]: slot for slot in slots}
    theirs = [by_host[host] for host in hosts[:nodes] if host in by_host]
    if len(theirs) == nodes and not with_spares:
        return theirs
    return [*theirs, *(slot for slot in slots if slot not in theirs)]


def too_few_hosts(needed: int, up: Sequence[str], down: Sequence[str]) -> str:
    have = f"only {fold(up)} {_verb(up)} up" if up else "none is up"
    return f"this job needs {needed} host{'s' if needed > 1 else ''}, and {have}. {fold(down)} {_verb(down)} down"


def namesakes(hostnames: Mapping[str, str], severity: Severity) -> Iterator[Finding]:
    """Open MPI tells hosts apart by the first part of their own names."""
    for name, hosts in grouped({host: own.partition(".")[0] for host, own in hostnames.items()}).items():
        if len(hosts) > 1:
            message = f"They all call themselves {name}. MPI takes them for one host, and hangs; other jobs work."
            remedy = "For MPI, give each a name of its own, with `sudo hostnamectl set-hostname`."
            yield Finding(severity, "hostname-shared", tuple(hosts), message, remedy)


def _verb(hosts: Sequence[str]) -> str:
    return "is" if len(hosts) == 1 else "are"
