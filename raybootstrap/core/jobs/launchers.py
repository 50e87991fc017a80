"""What each launcher asks of each host's warden."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple

from raybootstrap.core.jobs import ranks
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system.files import NODE_DIR_VARIABLE

if TYPE_CHECKING:
    from raybootstrap.onhost.ray_adapter.reservation import Slot

Orders = Dict[str, List[Json]]
LOOPBACK = "127.0.0.1"


class Launch(NamedTuple):
    job: str
    argv: list[str]
    slots: list[Slot]
    port: int
    attempt: int
    max_restarts: int
    env: dict[str, str]

    def assign_ranks(self, one_a_host: bool = False) -> list[ranks.Rank]:
        counts = [(slot.host, 1 if one_a_host else slot.processes) for slot in self.slots]
        return ranks.assign(counts, self.slots[0].address, self.port, os.urandom(8).hex())


def helper(name: str, argv: list[str], awaited: bool = False, **more: Any) -> Json:
    who = {"source": name, "rank": None, "is_users": False, "awaited": awaited}
    return {"do": "spawn", "who": who, "argv": argv, **more}


def rank_order(launch: Launch, rank: ranks.Rank, env: dict[str, str], **more: Any) -> Json:
    who = {"source": "rank", "rank": rank.number, "is_users": True, "awaited": True}
    return {"do": "spawn", "who": who, "argv": launch.argv, "env": {**launch.env, **env}, **more}


def driver(launch: Launch, head: str) -> Orders:
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    # Ray hands this to a shell on each host, which fills in that host's folder.
    config["runtime_env"] = {"py_executable": f'sh "${NODE_DIR_VARIABLE}"/jobs/{launch.job}/worker.sh'}
    config["runtime_env"]["env_vars"] = launch.env
    env = {**launch.env, "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}
    who = {"source": "driver", "rank": None, "is_users": True, "awaited": True}
    return {head: [{"do": "spawn", "who": who, "argv": launch.argv, "env": env}]}


def torch(launch: Launch) -> Orders:
    orders: Orders = {slot.host: [] for slot in launch.slots}
    on_loopback = launch.slots[0].address == LOOPBACK
    if on_loopback:
        store = helper("store", ["loopback_store", str(launch.port)], is_module=True)
        orders[launch.slots[0].host].append(store)
    for rank in launch.assign_ranks():
        env = {
            **rank.env,
            "GROUP_RANK": rank.env["NODE_RANK"],
            "GROUP_WORLD_SIZE": rank.env["NNODES"],
            "ROLE_NAME": "default",
            "ROLE_RANK": rank.env["RANK"],
            "ROLE_WORLD_SIZE": rank.env["WORLD_SIZE"],
            "TORCHELASTIC_RUN_ID": launch.job,
            "TORCHELASTIC_RESTART_COUNT": str(launch.attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(launch.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": str(on_loopback),
        }
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if rank.env["LOCAL_WORLD_SIZE"] != "1":
            defaults["OMP_NUM_THREADS"] = "1"
        error_file = f"error-{launch.attempt}-{rank.number}.json"
        paths = {"TORCHELASTIC_ERROR_FILE": error_file}
        orders[rank.host].append(rank_order(launch, rank, env, defaults=defaults, private_paths=paths))
    return orders


def node(launch: Launch) -> Orders:
    """RANK and its kin are left to the user's own launcher: Accelerate and Lightning act on them."""
    orders: Orders = {}
    for rank, slot in zip(launch.assign_ranks(one_a_host=True), launch.slots):
        env = {k: v for k, v in rank.env.items() if k not in ("RANK", "WORLD_SIZE") and "LOCAL" not in k}
        env["NPROC_PER_NODE"] = str(slot.processes)
        env[ranks.OPEN_GROUP_VARIABLE] = json.dumps({one.host: one.processes for one in launch.slots})
        orders[rank.host] = [rank_order(launch, rank, env, core_sharers=slot.processes)]
    return orders
