"""The variables that tell a rank who it is."""

from __future__ import annotations

import json
from typing import NamedTuple, Sequence

GROUP_VARIABLE = "RAYBOOTSTRAP_GROUP"
RANK_VARIABLE = "RAYBOOTSTRAP_RANK"
# How many ranks each host has.
HOSTS_VARIABLE = "RAYBOOTSTRAP_HOSTS"
# The same for the ranks that a user's own launcher is expected to start.
OPEN_GROUP_VARIABLE = "RAYBOOTSTRAP_PROCESSES"
RENDEZVOUS_VARIABLE = "RAYBOOTSTRAP_RENDEZVOUS"
ATTEMPT_VARIABLE = "RAYBOOTSTRAP_ATTEMPT"


class Rank(NamedTuple):
    host: str
    number: int
    env: dict[str, str]


def assign(counts: Sequence[tuple[str, int]], master: str, port: int, group: str) -> list[Rank]:
    """Numbers ranks host by host. `group` keeps their barriers apart from any other ranks'."""
    ranks: list[Rank] = []
    shared = {
        "WORLD_SIZE": sum(count for _, count in counts),
        "NNODES": len(counts),
        "MASTER_ADDR": master,
        "MASTER_PORT": port,
        GROUP_VARIABLE: group,
        HOSTS_VARIABLE: json.dumps(dict(counts), separators=(",", ":")),
    }
    for node, (host, count) in enumerate(counts):
        for local in range(count):
            own = {"RANK": len(ranks), "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": count, "NODE_RANK": node}
            own[RANK_VARIABLE] = len(ranks)
            ranks.append(Rank(host, len(ranks), {name: str(value) for name, value in {**shared, **own}.items()}))
    return ranks
