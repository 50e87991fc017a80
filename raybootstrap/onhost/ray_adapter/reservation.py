"""Reserves GPUs in Ray on several hosts, all at once or not at all."""

from __future__ import annotations

import time
from typing import Any, Callable, Collection, Iterable

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.placement import NeverFits, RayNode, too_few_hosts
from raybootstrap.core.jobs.queue import busy_gpus
from raybootstrap.core.jobs.records import SlotRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.onhost.ray_adapter import private_api

# A sliver of the resource that Ray gives each node for its address pins a bundle to that node.
PIN = 0.001
# Free GPUs are seen a moment late, and another job may get them first. A busy Ray gets longer each time.
FIRST_COMMIT_SECONDS, LONGEST_COMMIT_SECONDS = 3, 24
# A job that has just ended gives its GPUs back within this time.
SETTLE_SECONDS = 3
SLOW_RAY_SECONDS = 90


class RayFailed(Exception):
    """Ray did not run a task of ours."""


class Reservation:
    def __init__(self, slots: list[SlotRecord]) -> None:
        self.slots = slots
        self._holders = 1
        bundles = [
            {f"node:{slot['address']}": PIN, **({"GPU": slot["gpus"]} if slot["gpus"] else {})} for slot in slots
        ]
        self.group = placement_group(bundles)

    def actor_options(self, index: int, gpus: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self.group, index)
        return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy}

    def gpu_ids(self, index: int, count: int, seconds: float) -> list[str]:
        """Returns the GPUs of one host's bundle. Ray tells that only to a task that runs in it."""
        # A lambda travels by value, so the worker needs none of our code.
        task = ray.remote(lambda: ray.get_gpu_ids()).options(name="Raybootstrap", **self.actor_options(index, count))
        try:
            return [str(gpu) for gpu in ray.get(task.remote(), timeout=seconds)]
        except ray.exceptions.GetTimeoutError:
            advice = "Check that its ports for Ray's workers are open, and then run `raybootstrap down` and `up`"
            raise RayFailed(f"Ray ran no task there within {seconds:.0f} s. {advice}") from None
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
            raise RayFailed(f"Ray says: {' '.join(lines[-2:])[:500].rstrip('.')}") from None

    @property
    def is_held(self) -> bool:
        return self._holders > 0

    def share(self) -> Reservation:
        """Adds a holder. The reservation lasts until every holder has released it."""
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            remove_placement_group(self.group)


def connect(address: str, **options: Any) -> None:
    if not ray.is_initialized():
        ray.init(address, logging_level="ERROR", log_to_driver=False, **options)


def alive_nodes() -> dict[str, RayNode]:
    return {node["NodeName"]: _as_ours(node) for node in ray.nodes() if node["Alive"]}


def known_nodes() -> dict[str, RayNode]:
    """Returns every node by name. One that has died is given as it last was."""
    return {node["NodeName"]: _as_ours(node) for node in sorted(ray.nodes(), key=lambda node: node["Alive"])}


def _as_ours(node: dict[str, Any]) -> RayNode:
    gpus, cpus = (int(node["Resources"].get(kind, 0)) for kind in ("GPU", "CPU"))
    return RayNode(node["NodeID"], node["NodeManagerAddress"], gpus, cpus, node["NodeManagerHostname"])


def reserve(
    candidates: list[SlotRecord],
    count: int,
    on_wait: Callable[[Wait | None], None],
    cordoned: Callable[[], Collection[str]] = tuple,
    promised: Callable[[], Collection[str]] = tuple,
) -> Reservation:
    """Takes the first `count` candidates that are free, not cordoned, and not promised to an earlier job.

    `on_wait` is told what is waited for, or None while it is too soon to say. It may raise to give up.
    """
    start, commit_seconds = time.monotonic(), FIRST_COMMIT_SECONDS
    recounted: set[RayNode] = set()
    while True:
        nodes = alive_nodes()
        alive = [slot for slot in candidates if slot["host"] in nodes]
        if len(alive) < count:
            down = [slot["host"] for slot in candidates if slot not in alive]
            raise NeverFits(too_few_hosts(count, [slot["host"] for slot in alive], down))
        if len(fitting := [slot for slot in alive if nodes[slot["host"]].gpus >= slot["gpus"]]) < count:
            short = fold([slot["host"] for slot in alive if slot not in fitting])
            raise NeverFits(f"this job needs more GPUs on {short} than Ray now has there")
        spare = private_api.free_resources() if any(slot["gpus"] for slot in alive) else {}
        free = {slot["host"]: spare.get(nodes[slot["host"]].id, {}).get("GPU", 0) for slot in alive}
        barred = [host for host in cordoned() if host in free]
        closed = {*barred, *promised()}
        ready = [slot for slot in alive if free[slot["host"]] >= slot["gpus"] and slot["host"] not in closed]
        if len(ready) >= count:
            reservation = Reservation(ready[:count])
            if reservation.group.wait(commit_seconds):
                return reservation
            reservation.release()
            commit_seconds = min(2 * commit_seconds, LONGEST_COMMIT_SECONDS)
            wait, patience = Wait("ray"), SLOW_RAY_SECONDS
        elif len(alive) - len(barred) < count:
            wait, patience = Wait("cordon", fold(sorted(barred))), 0
        else:
            busy = [slot for slot in alive if slot not in ready and slot["host"] not in closed]
            recounted |= recount({nodes[slot["host"]] for slot in busy} - recounted, spare)
            wait = busy_gpus(busy, free) if len(busy) + len(ready) >= count else Wait("turn")
            patience = SETTLE_SECONDS
        on_wait(wait if time.monotonic() - start > patience else None)
        time.sleep(0.25)


def recount(nodes: Iterable[RayNode], free: dict[str, dict[str, float]]) -> set[RayNode]:
    """Makes those that seem taken, though by no placement group, report their resources. Returns those that did.

    Ray's head goes on counting a bundle that it failed to deliver to a node that had just rejoined,
    until that node's resources next change. A group that comes and goes changes them.
    """

    def is_doubtful(node: RayNode) -> bool:
        left = free.get(node.id, {})
        is_taken = left.get("GPU", 0) < node.gpus or left.get("CPU", 0) < node.cpus
        return is_taken and not any(name.startswith("bundle_group_") for name in left)

    groups = {node: placement_group([{f"node:{node.address}": PIN}]) for node in nodes if is_doubtful(node)}
    placed = settle(list(groups.values()))
    lift(groups.values())
    return {node for node, is_placed in zip(groups, placed) if is_placed}


def fence_off(hosts: Collection[str]) -> list[Any]:
    """Holds their CPUs and GPUs until this process ends, or the placement groups that it returns are lifted."""
    nodes = [node for name, node in alive_nodes().items() if name in hosts]
    groups = [placement_group([bundle]) for node in nodes for bundle in whole_node(node)]
    settle(groups)
    return groups


def lift(groups: Iterable[Any]) -> None:
    for group in groups:
        remove_placement_group(group)


def whole_node(node: RayNode) -> list[dict[str, float]]:
    """Returns a bundle for each CPU and GPU, so that a busy one is taken when it is free, and the rest at once."""
    return [{f"node:{node.address}": PIN, kind: 1} for kind in ["GPU"] * node.gpus + ["CPU"] * node.cpus]


def settle(groups: list[Any]) -> list[bool]:
    """Waits for the placement groups, and returns whether each was placed in time."""
    deadline = time.monotonic() + SETTLE_SECONDS
    return [group.wait(max(0.01, deadline - time.monotonic())) for group in groups]
