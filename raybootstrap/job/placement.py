"""Reserves hosts for ranks that a driver starts."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Sequence

import ray

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.placement import NeverFits
from raybootstrap.core.jobs.records import SlotRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.onhost.ray_adapter.reservation import Reservation, alive_nodes, reserve
from raybootstrap.onhost.store import cordon_store, job_files, node_state

__all__ = ["NeverFits", "reserve_hosts"]
_thread = threading.local()


def reserve_hosts(
    per_host: int | None, use_gpus: bool, nodes: int | None, hosts: Sequence[str] | None, wait: float | None
) -> Reservation:
    """Reserves hosts for a group of ranks.

    By default it takes every host that has GPUs, with one rank on each GPU. With no GPUs, each host gets one rank.
    """
    node, job = node_state.current(), os.environ.get(JOB_VARIABLE)
    barred = cordon_store.reasons(node["cluster"])
    if named := [name for name in hosts or () if name in barred]:
        raise NeverFits(f"{named[0]} is cordoned: {barred[named[0]]}")
    if not ray.is_initialized():
        ray.init()
    alive = alive_nodes()
    # A driver that we did not start, such as a notebook, may use any host.
    of_job = (
        list(job_files.staged(node, job).subnets)
        if job
        else sorted(alive, key=lambda name: (name != node["head"], name))
    )
    gpus = {name: alive[name].gpus if use_gpus else 0 for name in of_job if name in alive and name not in barred}
    if unknown := [name for name in hosts or () if name not in gpus]:
        raise NeverFits(f"{', '.join(unknown)} is not alive in Ray. These are: {', '.join(gpus)}")
    counts = {name: per_host or gpus[name] or 1 for name in hosts or [name for name in gpus if gpus[name]] or gpus}
    slots = [
        SlotRecord(host=name, address=alive[name].address, processes=count, gpus=count if gpus[name] else 0)
        for name, count in counts.items()
    ]
    fitting = [slot for slot in slots if slot["gpus"] <= gpus[slot["host"]]]
    if len(fitting) < (count := nodes or len(slots)):
        short = [
            f"{slot['host']} has {gpus[slot['host']]} GPUs of the {slot['gpus']} needed"
            for slot in slots
            if slot not in fitting
        ]
        raise NeverFits("; ".join([f"{count} hosts are needed, and {len(fitting)} can take the ranks", *short]))
    _refuse_to_wait_for_own_gpus(fitting, count, gpus)
    start, said = time.monotonic(), set()

    def on_wait(reason: Wait | None) -> None:
        what = reason.what if reason else ""
        if what and wait is not None and time.monotonic() - start > wait:
            raise TimeoutError(f"Still waiting after {wait:g} s for {what}")
        if what and what not in said:
            said.add(what)
            print(f"[raybootstrap] waiting for {what}", file=sys.stderr, flush=True)

    reservation = reserve(fitting, count, on_wait, lambda: cordon_store.reasons(node["cluster"]))
    _thread.reservations = [*_held_by_this_thread(), reservation]
    return reservation


def _held_by_this_thread() -> list[Reservation]:
    return [reservation for reservation in getattr(_thread, "reservations", ()) if reservation.is_held]


def _refuse_to_wait_for_own_gpus(slots: list[SlotRecord], count: int, gpus: dict[str, int]) -> None:
    """Another thread may yet give its GPUs back. This one can't, while it waits."""
    left = dict(gpus)
    for held in (slot for reservation in _held_by_this_thread() for slot in reservation.slots):
        left[held["host"]] = left.get(held["host"], 0) - held["gpus"]
    short = [slot["host"] for slot in slots if slot["gpus"] and slot["gpus"] > left[slot["host"]]]
    if len(slots) - len(short) < count:
        raise NeverFits(
            f"this driver's own groups hold the GPUs that it needs on {fold(short)}. "
            "Shut one down first, pass share_gpus_with, or give each group fewer workers"
        )
