"""mpiexec across the cluster, from a driver."""

from __future__ import annotations

import os
import shlex
from typing import Mapping, Sequence

from raybootstrap.core.jobs import launchers, mpi_launcher
from raybootstrap.core.jobs.ranks import RENDEZVOUS_VARIABLE
from raybootstrap.job.placement import reserve_hosts
from raybootstrap.onhost.controller.attempt import Attempt
from raybootstrap.onhost.controller.ray_executors import RayExecutors
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.jobs.job_log import labelled
from raybootstrap.onhost.rpc.session import Json


class MpiFailed(RuntimeError):
    def __init__(self, message: str, exit_status: int = 1, rank: int | None = None, host: str | None = None) -> None:
        super().__init__(message)
        self.exit_status, self.rank, self.host = exit_status, rank, host


def mpirun(
    command: str | Sequence[str],
    *,
    nproc_per_node: int | None = None,
    nodes: int | None = None,
    hosts: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    use_gpus: bool = True,
    wait: float | None = None,
) -> None:
    """Runs the command once per GPU, and prints its output. Raises MpiFailed for the first rank to fail."""
    stage, argv = job_files.current(), shlex.split(command) if isinstance(command, str) else list(command)
    variables = {**(env or {}), RENDEZVOUS_VARIABLE: os.environ[RENDEZVOUS_VARIABLE]}
    executors = RayExecutors(stage["job"], reserve_hosts(nproc_per_node, use_gpus, nodes, hosts, wait))
    try:
        launch = launchers.Launch(stage["job"], argv, executors.reservation.slots, executors.open(), 0, 0, variables)
        failure = Attempt(executors, _print, lambda: None).run(mpi_launcher.mpi(launch, stage["subnets"]))
    finally:
        executors.disband()
    if failure:
        message = "\n  ".join([failure["summary"], *failure["last_lines"]])
        raise MpiFailed(message, failure["exit_status"], failure.get("rank"), failure["host"])


def _print(records: list[Json]) -> None:
    print("\n".join(map(labelled, records)), flush=True)
