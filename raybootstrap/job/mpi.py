"""mpiexec across the cluster, from a driver."""

from __future__ import annotations

import os
import shlex
from typing import Mapping, Sequence

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.jobs import launchers, log_lines
from raybootstrap.core.jobs.placement import namesakes
from raybootstrap.core.jobs.ranks import RENDEZVOUS_VARIABLE
from raybootstrap.core.jobs.records import FailureRecord, LogRecord, SlotRecord
from raybootstrap.core.names import LEASE_VARIABLE
from raybootstrap.job.placement import reserve_hosts
from raybootstrap.onhost.controller.attempt import Attempt
from raybootstrap.onhost.controller.executors import NotReady
from raybootstrap.onhost.controller.remote_executors import RemoteExecutors
from raybootstrap.onhost.ray_adapter.reservation import alive_nodes
from raybootstrap.onhost.store import job_files, node_state


class MpiFailed(RuntimeError):
    def __init__(self, message: str, exit_status: int = 1, rank: int | None = None, host: str | None = None) -> None:
        super().__init__(message)
        self.exit_status, self.rank, self.host = exit_status, rank, host

    @classmethod
    def of(cls, failure: FailureRecord) -> MpiFailed:
        message = "\n  ".join([failure.summary, *failure.last_lines])
        return cls(message, failure.exit_status, failure.rank, failure.host)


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
    job, argv = job_files.current_job(), shlex.split(command) if isinstance(command, str) else list(command)
    subnets = job_files.staged(node_state.current(), job).subnets
    variables = {**(env or {}), RENDEZVOUS_VARIABLE: os.environ[RENDEZVOUS_VARIABLE]}
    executors = RemoteExecutors(job, reserve_hosts(nproc_per_node, use_gpus, nodes, hosts, wait))
    try:
        refuse_namesakes(executors.slots)
        plan = launchers.LaunchPlan(
            job, argv, executors.slots, subnets, executors.open(own_lease()), os.urandom(8).hex(), variables
        )
        failure = Attempt(executors, _print).run(launchers.mpi(plan))
    except NotReady as problem:
        failure = problem.failure
    finally:
        executors.release()
    if failure:
        raise MpiFailed.of(failure)


def own_lease() -> Lease | None:
    """Returns this driver's lease, if it has one. The ranks that it starts run under the same lease."""
    return Lease.parse(os.environ[LEASE_VARIABLE]) if LEASE_VARIABLE in os.environ else None


def refuse_namesakes(slots: list[SlotRecord]) -> None:
    nodes = alive_nodes()
    for finding in namesakes({slot["host"]: nodes[slot["host"]].hostname for slot in slots}, "error"):
        raise MpiFailed(str(finding))


def _print(records: list[LogRecord]) -> None:
    print(log_lines.as_text(records), end="", flush=True)
