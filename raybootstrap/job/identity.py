"""Which rank of which group this process is."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from typing import Callable, NamedTuple

from raybootstrap.core.jobs import ranks
from raybootstrap.core.names import HOST_VARIABLE


class Identity(NamedTuple):
    group: str
    rank: int
    size: int
    host: str
    # Given the host of each rank that arrived, names the ranks that did not, by host.
    absent: Callable[[dict[int, str]], dict[str, list[int]]]


def identify() -> Identity:
    if ranks.GROUP_VARIABLE in os.environ:
        return _from_our_variables()
    if "ray.train" in sys.modules and (found := _from_ray_train()):
        return found
    raise RuntimeError(
        "This process is not a rank. barrier, broadcast and all_gather work under `submit --launcher torch`, "
        "`node` or `mpi`, in a WorkerGroup's actors, and in Ray Train's workers."
    )


def _from_our_variables() -> Identity:
    env = os.environ
    counts = json.loads(env[ranks.HOSTS_VARIABLE])
    group, rank, host = env[ranks.GROUP_VARIABLE], int(env[ranks.RANK_VARIABLE]), env[HOST_VARIABLE]
    if ranks.OPEN_GROUP_VARIABLE in env and "LOCAL_WORLD_SIZE" in env:
        # Under --launcher node, the user's own launcher has made the ranks.
        size, rank = int(env["WORLD_SIZE"]), int(env["RANK"])
        group += f" {env.get('TORCHELASTIC_RUN_ID')} {env.get('TORCHELASTIC_RESTART_COUNT')}"
        counts = json.loads(env[ranks.OPEN_GROUP_VARIABLE])
        if sum(counts.values()) != size:
            counts = dict.fromkeys(counts, int(env["LOCAL_WORLD_SIZE"]))
    else:
        size = sum(counts.values())
    return Identity(group, rank, size, host, lambda arrived: _absent(size, arrived, _spread(counts)))


def _from_ray_train() -> Identity | None:
    import ray
    import ray.train

    try:
        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
    except RuntimeError:
        return None
    placement = ray.util.get_current_placement_group()
    if rank is None or placement is None:
        return None

    def absent(arrived: dict[int, str]) -> dict[str, list[int]]:
        names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
        hosts = [
            names.get(node, "?") for node in ray.util.placement_group_table(placement)["bundles_to_node_id"].values()
        ]
        missing = [rank for rank in range(size) if rank not in arrived]
        # Train does not tell which rank has which bundle, so the hosts are named together.
        return {", ".join(sorted(Counter(hosts) - Counter(arrived.values()))): missing}

    # A restart of the workers makes a new placement group, and so a fresh count of rounds.
    return Identity(placement.id.hex(), rank, size, os.environ.get(HOST_VARIABLE, "?"), absent)


def _spread(counts: dict[str, int]) -> list[str]:
    return [host for host, count in counts.items() for _ in range(count)]


def _absent(size: int, arrived: dict[int, str], hosts: list[str]) -> dict[str, list[int]]:
    missing: dict[str, list[int]] = {}
    for rank in range(size):
        if rank not in arrived:
            missing.setdefault(hosts[rank] if len(hosts) == size else "an unknown host", []).append(rank)
    return missing
