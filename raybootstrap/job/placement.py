"""Reserves hosts for ranks that a driver starts."""

from __future__ import annotations

import math
import sys
import time
from typing import Sequence

import ray

from raybootstrap.onhost import job_files
from raybootstrap.onhost.reservation import NeverFits, Reservation, Slot, alive_nodes, reserve

__all__ = ["NeverFits", "reserve_hosts"]


def reserve_hosts(
    per_host: int | None, gpus_each: float | None, nodes: int | None, hosts: Sequence[str] | None, wait: float | None
) -> Reservation:
    """By default: every host that has GPUs, with one rank on each GPU; with no GPUs, one rank a host."""
    of_job = job_files.current()["subnets"]
    if not ray.is_initialized():
        ray.init()
    if gpus_each and gpus_each > 1 and gpus_each % 1:
        raise ValueError("More than one GPU for each rank must be a whole number.")
    alive = alive_nodes()
    gpus = {name: int(alive[name]["Resources"].get("GPU", 0)) for name in of_job if name in alive}
    if unknown := [name for name in hosts or () if name not in gpus]:
        raise NeverFits(f"{', '.join(unknown)} is not alive in Ray. These are: {', '.join(gpus)}")
    names = list(hosts or [name for name in gpus if gpus[name] and gpus_each != 0] or gpus)
    slots = [_slot(name, alive[name]["NodeManagerAddress"], gpus[name], per_host, gpus_each) for name in names]
    fitting = [slot for slot in slots if slot.gpus <= gpus[slot.host]]
    if len(fitting) < (count := nodes or len(names)):
        short = [f"{s.host} has {gpus[s.host]} GPUs of the {s.gpus:g} needed" for s in slots if s not in fitting]
        raise NeverFits("; ".join([f"{count} hosts are needed, and {len(fitting)} can take the ranks", *short]))
    start, said = time.monotonic(), set()

    def on_wait(what: str) -> None:
        if wait is not None and time.monotonic() - start > wait:
            raise TimeoutError(f"Still waiting after {wait:g} s for {what}")
        if what not in said:
            said.add(what)
            print(f"[raybootstrap] waiting for {what}", file=sys.stderr, flush=True)

    return reserve(fitting, count, on_wait)


def _slot(host: str, address: str, gpus: int, per_host: int | None, gpus_each: float | None) -> Slot:
    each = min(1, gpus) if gpus_each is None else gpus_each
    # Half a GPU each means that two groups share the GPUs, not that one group has twice the ranks.
    count = per_host or (max(1, gpus // math.ceil(each)) if each else 1)
    return Slot(host, address, count, count * each)
