"""The processes that each launcher starts on each host."""

from __future__ import annotations

import json
from typing import Callable, Dict, List, NamedTuple

from raybootstrap.core.jobs import ranks
from raybootstrap.core.jobs.protocol import Role, Spawn
from raybootstrap.core.jobs.records import Launcher, SlotRecord
from raybootstrap.core.names import NODE_DIR_VARIABLE, RAY_JOB_CONFIG_VARIABLE

Orders = Dict[str, List[Spawn]]
LOOPBACK = "127.0.0.1"


class LaunchPlan(NamedTuple):
    job: str
    argv: list[str]
    # For a driver, the head alone.
    slots: list[SlotRecord]
    subnets: dict[str, str]
    port: int
    # Keeps these ranks' barriers apart from any other ranks'.
    group: str
    env: dict[str, str]
    attempt: int = 0
    max_restarts: int = 0
    # As JSON.
    ray_runtime_env: str | None = None

    def assign_ranks(self, one_a_host: bool = False) -> list[ranks.Rank]:
        counts = [(slot["host"], 1 if one_a_host else slot["processes"]) for slot in self.slots]
        return ranks.assign(counts, self.slots[0]["address"], self.port, self.group)


def _spawn(role: Role, argv: list[str], env: dict[str, str]) -> Spawn:
    return Spawn(
        do="spawn",
        role=role,
        argv=argv,
        is_ours=False,
        env=env,
        defaults={},
        private_paths={},
        core_sharers=None,
        cwd="",
    )


def helper(name: str, argv: list[str], *, awaited: bool = False, is_ours: bool = False) -> Spawn:
    order = _spawn(Role(source=name, rank=None, is_users=False, awaited=awaited), argv, {})
    order["is_ours"] = is_ours
    return order


def _rank(plan: LaunchPlan, number: int, env: dict[str, str]) -> Spawn:
    return _spawn(Role(source="rank", rank=number, is_users=True, awaited=True), plan.argv, {**plan.env, **env})


def ray_job_config(job: str, runtime_env: dict[str, object]) -> dict[str, str]:
    """The variable that makes a Ray driver part of that entry in Ray's Jobs API."""
    config = {"runtime_env": runtime_env, "metadata": {"job_submission_id": job, "job_name": job}}
    return {RAY_JOB_CONFIG_VARIABLE: json.dumps(config)}


def driver(plan: LaunchPlan) -> Orders:
    # Ray starts each worker through bash, whichever Python it is to have, and fills in that host's folder.
    script = {"BASH_ENV": f"${{{NODE_DIR_VARIABLE}}}/jobs/{plan.job}/worker.sh"}
    env = {
        **plan.env,
        **ray_job_config(plan.job, {**json.loads(plan.ray_runtime_env or "{}"), "env_vars": {**plan.env, **script}}),
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    }
    role = Role(source="driver", rank=None, is_users=True, awaited=True)
    return {plan.slots[0]["host"]: [_spawn(role, plan.argv, env)]}


def torch(plan: LaunchPlan) -> Orders:
    orders: Orders = {slot["host"]: [] for slot in plan.slots}
    on_loopback = plan.slots[0]["address"] == LOOPBACK
    if on_loopback:
        orders[plan.slots[0]["host"]].append(helper("store", ["loopback_store", str(plan.port)], is_ours=True))
    for rank in plan.assign_ranks():
        env = {
            **rank.env,
            "GROUP_RANK": rank.env["NODE_RANK"],
            "GROUP_WORLD_SIZE": rank.env["NNODES"],
            "ROLE_NAME": "default",
            "ROLE_RANK": rank.env["RANK"],
            "ROLE_WORLD_SIZE": rank.env["WORLD_SIZE"],
            "TORCHELASTIC_RUN_ID": plan.job,
            "TORCHELASTIC_RESTART_COUNT": str(plan.attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(plan.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": str(on_loopback),
        }
        order = _rank(plan, rank.number, env)
        order["defaults"]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        if rank.env["LOCAL_WORLD_SIZE"] != "1":
            order["defaults"]["OMP_NUM_THREADS"] = "1"
        order["private_paths"]["TORCHELASTIC_ERROR_FILE"] = f"error-{plan.attempt}-{rank.number}.json"
        orders[rank.host].append(order)
    return orders


def node(plan: LaunchPlan) -> Orders:
    """RANK and its kin are left to the user's own launcher: Accelerate and Lightning act on them."""
    theirs = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    counts = json.dumps({slot["host"]: slot["processes"] for slot in plan.slots})
    orders: Orders = {}
    for rank, slot in zip(plan.assign_ranks(one_a_host=True), plan.slots):
        env = {name: value for name, value in rank.env.items() if name not in theirs}
        env.update({"NPROC_PER_NODE": str(slot["processes"]), ranks.OPEN_GROUP_VARIABLE: counts})
        order = _rank(plan, rank.number, env)
        order["core_sharers"] = slot["processes"]
        orders[rank.host] = [order]
    return orders


def mpi(plan: LaunchPlan) -> Orders:
    """A real mpiexec, with the job's supervisors in place of SSH.

    mpiexec starts two stand-ins of ours, from `mpi_relay`. One takes the place of ssh, and asks for Open MPI's
    daemon to be run on a host. The other takes the place of a rank, and asks its host's supervisor to run the
    real one with the variables that MPI gave it. So MPI ranks are logged and stopped like any others.
    """
    orders: Orders = {slot["host"]: [] for slot in plan.slots}
    for rank in plan.assign_ranks():
        order = _rank(plan, rank.number, rank.env)
        order["do"], order["core_sharers"] = "prepare", int(rank.env["LOCAL_WORLD_SIZE"])
        orders[rank.host].append(order)
    hosts = ",".join(f"{slot['address']}:{slot['processes']}" for slot in plan.slots)
    network = ",".join(dict.fromkeys(plan.subnets[slot["host"]] for slot in plan.slots))
    mpiexec = helper("mpiexec", ["mpi_relay", "mpiexec", hosts, network], awaited=True, is_ours=True)
    orders[plan.slots[0]["host"]].append(mpiexec)
    return orders


LAUNCHERS: dict[Launcher, Callable[[LaunchPlan], Orders]] = {"ray": driver, "torch": torch, "node": node, "mpi": mpi}
