"""Makes a WorkerGroup's actors the ranks of one MPI job.

A real mpiexec starts a stand-in for each rank, as under `--launcher mpi`. The stand-in hands MPI's variables to its
actor, which then joins in its place, and it lives for as long as that actor does.
"""

from __future__ import annotations

import json
import os
from typing import Mapping

from raybootstrap.core.jobs import launchers, log_lines
from raybootstrap.core.jobs.records import FailureRecord, LogRecord
from raybootstrap.job.mpi import MpiFailed, own_lease, refuse_namesakes
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.executors import NotReady
from raybootstrap.onhost.controller.remote_executors import RemoteExecutors
from raybootstrap.onhost.ray_adapter.reservation import Reservation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system.timeouts import Task

STAND_IN = ["python", "-S", "-m", "raybootstrap.onhost.executor.mpi_relay", "actor"]
START_SECONDS, END_SECONDS = 180, 30


class MpiWorld:
    def __init__(self, reservation: Reservation) -> None:
        refuse_namesakes(reservation.slots)
        self._job = job_files.current_job()
        self._executors = RemoteExecutors(self._job, reservation.share(), takes_gpus=False)
        self._variables: dict[int, dict[str, str]] = {}
        self._attempt = Attempt(self._executors, self._hear, lambda: self._stop)
        self._stop: Interruption | None = None
        self._run: Task[list[FailureRecord | None]] | None = None

    def start(self, lifelines: list[str]) -> Mapping[int, dict[str, str]]:
        """Returns each rank's variables. An actor holds a lock on its lifeline, a file, for as long as it lives."""
        subnets = job_files.staged(node_state.current(), self._job).subnets
        try:
            port = self._executors.open(own_lease())
        except NotReady as problem:
            raise MpiFailed(str(problem), host=problem.failure.host) from None
        plan = launchers.LaunchPlan(self._job, STAND_IN, self._executors.slots, subnets, port, os.urandom(8).hex(), {})
        orders = launchers.mpi(plan)
        for order in (order for host_orders in orders.values() for order in host_orders):
            if (rank := order["role"]["rank"]) is not None:
                order["argv"] = [*STAND_IN, lifelines[rank]]
        self._run = Task(lambda: [self._attempt.run(orders)])
        for _ in range(START_SECONDS * 20):
            if len(self._variables) == len(lifelines):
                return self._variables
            for failure in self._run.wait(0.05) or ():
                raise MpiFailed.of(failure) if failure else MpiFailed("mpiexec ended before it had started the ranks")
        raise MpiFailed(
            f"mpiexec has started only {len(self._variables)} of {len(lifelines)} ranks in {START_SECONDS} s"
        )

    def first_to_die(self) -> int | None:
        """Returns the rank that exited first. MPI then ends the other ranks, so Ray may report any of them."""
        return next(iter(self._attempt.exited), None)

    def close(self) -> None:
        self._stop = Interruption("stopped", "the group is shut down", 0)
        if self._run:
            self._run.wait(END_SECONDS)
        self._executors.release()

    def _hear(self, records: list[LogRecord]) -> None:
        for record in records:
            if record["rank"] is not None and record["text"].startswith("{"):
                self._variables[record["rank"]] = json.loads(record["text"])
            elif not self._stop and not self._attempt.exited:
                print(log_lines.as_text([record]), end="", flush=True)
