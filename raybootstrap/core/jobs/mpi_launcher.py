"""Runs a real mpiexec with the job's wardens in place of SSH.

mpiexec starts two stand-ins of ours (see mpi_relay). One takes the place of ssh, and asks for Open MPI's
daemon to be run on a host. The other takes the place of a rank, and asks its host's warden to run the
real one with the variables that MPI gave it. So MPI ranks are logged and stopped like any others.
"""

from __future__ import annotations

from raybootstrap.core.jobs.launchers import Launch, Orders, helper, rank_order


def mpi(launch: Launch, subnets: dict[str, str]) -> Orders:
    orders: Orders = {slot.host: [] for slot in launch.slots}
    for rank in launch.assign_ranks():
        order = rank_order(launch, rank, rank.env, core_sharers=int(rank.env["LOCAL_WORLD_SIZE"]))
        orders[rank.host].append({**order, "do": "prepare"})
    hosts = ",".join(f"{slot.address}:{slot.processes}" for slot in launch.slots)
    network = ",".join(dict.fromkeys(subnets[slot.host] for slot in launch.slots))
    mpiexec = helper("mpiexec", ["mpi_relay", "mpiexec", hosts, network], awaited=True, is_module=True)
    orders[launch.slots[0].host].append(mpiexec)
    return orders
