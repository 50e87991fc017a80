"""Runs one job from the head, attached or not."""

from __future__ import annotations

import gc
import os
import sys
import time
import traceback
from typing import TYPE_CHECKING

from raybootstrap.core.jobs import launchers, mpi_launcher, ranks, root_cause
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.barrier_server import BarrierServer, secret_of
from raybootstrap.onhost.controller.executors import Executors, HostLost, LocalExecutors
from raybootstrap.onhost.controller.hang_watchdog import HangWatchdog
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system import limits
from raybootstrap.onhost.system.files import read_record

if TYPE_CHECKING:
    from raybootstrap.onhost.controller.ray_executors import RayExecutors

EXIT_STATUS = {"stopped": 143, "timed-out": 124}


class Ended(Exception):
    """The job is over without a failure of its own processes."""

    def __init__(self, state: str, message: str) -> None:
        super().__init__(message)
        self.state = state


class JobController:
    def __init__(self, job: str) -> None:
        self._node = node_state.current()
        self._folder = job_files.job_dir(self._node["cluster"], job)
        self._spec = read_record(self._folder / "job.json")
        self._log = JobLog(self._folder)
        self._executors: RayExecutors | None = None
        self._hosts: list[str] = []
        self._started: float | None = None
        self._waiting_for = ""

    def run(self) -> int:
        self._log.update(state="pending")
        try:
            failure = self._run_attempts()
            outcome: Json = {"state": "succeeded", "exit_status": 0, "message": ""}
            if failure:
                outcome.update(state="failed", failure=failure, message=failure["summary"])
                outcome["exit_status"] = failure["exit_status"]
        except Ended as end:
            outcome = {"state": end.state, "exit_status": EXIT_STATUS.get(end.state, 1), "message": str(end)}
        except Exception:
            outcome = {"state": "failed", "exit_status": 1, "message": traceback.format_exc()}
        self._disband()
        if outcome["message"]:
            self._log.note(f"{outcome['state']}: {outcome['message']}")
        self._log.update(**outcome, ended=time.time())
        return int(outcome["exit_status"])

    def _run_attempts(self) -> Json | None:
        if self._spec["launcher"] == "ray" and self._spec["exclude"]:
            self._fence_off(self._spec["exclude"])
        rendezvous = BarrierServer(self._node["address"], secret_of(self._node["temp_dir"]))
        for number in range(self._spec["max_restarts"] + 1):
            env = {ranks.RENDEZVOUS_VARIABLE: rendezvous.at, ranks.ATTEMPT_VARIABLE: str(number)}
            try:
                failure = self._attempt(number, env)
            except HostLost as lost:
                failure = root_cause.of_host(lost.host, str(lost))
                self._disband()
            if not failure or number == self._spec["max_restarts"]:
                break
            self._log.update(failure=failure)
            self._log.note(f"{failure['summary']}; restart {number + 1} of {self._spec['max_restarts']}")
        return failure

    def _attempt(self, number: int, env: dict[str, str]) -> Json | None:
        spec = self._spec
        self._end_if_interrupted()
        executors: Executors = (
            LocalExecutors(spec["id"], self._node["name"]) if spec["launcher"] == "ray" else self._muster()
        )
        slots = self._executors.reservation.slots if self._executors else []
        launch = launchers.Launch(
            spec["id"], spec["command"], slots, executors.open(), number, spec["max_restarts"], env
        )
        self._hosts, self._started = executors.hosts, self._started or time.monotonic()
        self._log.update(state="running", attempt=number, hosts=executors.hosts, message="", exited=[])
        silence, recorded = HangWatchdog(self._node, spec, self._log), 0

        def hang() -> Json | None:
            nonlocal recorded
            if len(attempt.exited) > recorded:
                recorded = len(attempt.exited)
                self._log.update(exited=attempt.exited)
            return silence.failure()

        attempt = Attempt(executors, silence.write, self._interruption, hang)
        failure = attempt.run(self._orders(launch))
        if attempt.interrupted:
            raise Ended(attempt.interrupted.state, attempt.interrupted.message)
        if attempt.lost_hosts:
            self._disband()
        return failure

    def _orders(self, launch: launchers.Launch) -> launchers.Orders:
        name = self._spec["launcher"]
        if name == "ray":
            return launchers.driver(launch, self._node["name"])
        if name == "mpi":
            return mpi_launcher.mpi(launch, job_files.staged(self._node, launch.job)["subnets"])
        return launchers.torch(launch) if name == "torch" else launchers.node(launch)

    def _muster(self) -> RayExecutors:
        """Keeps the GPUs between attempts, so that a waiting job can't slip in."""
        if self._executors:
            return self._executors
        from raybootstrap.onhost.controller.ray_executors import RayExecutors
        from raybootstrap.onhost.ray_adapter.reservation import NeverFits, Slot, reserve

        self._join_ray()
        # Hosts of the last attempt come first, since its checkpoints are there.
        slots = sorted((Slot(**slot) for slot in self._spec["slots"]), key=lambda slot: slot.host not in self._hosts)
        try:
            self._executors = RayExecutors(self._spec["id"], reserve(slots, self._spec["nodes"], self._on_wait))
        except NeverFits as error:
            raise Ended("failed", str(error)) from None
        return self._executors

    def _join_ray(self) -> None:
        import ray

        if not ray.is_initialized():
            ray.init(self._node["head_address"], logging_level="ERROR", log_to_driver=False)

    def _fence_off(self, hosts: list[str]) -> None:
        from raybootstrap.onhost.ray_adapter.reservation import fence_off

        self._join_ray()
        fence_off(hosts)

    def _disband(self) -> None:
        if self._executors:
            self._executors.disband()
        self._executors, self._waiting_for = None, ""

    def _on_wait(self, what: str) -> None:
        self._end_if_interrupted()
        if what and not self._spec["may_wait"]:
            raise Ended("busy", f"it needs {what}")
        if what and what != self._waiting_for:
            self._waiting_for = what
            self._log.update(state="waiting", message=f"waiting for {what}")
            self._log.note(f"waiting for {what}")

    def _interruption(self) -> Interruption | None:
        spare = job_files.private_dir(self._node, self._spec["id"])
        request = read_record(self._folder / "stop.json") or read_record(spare / "stop.json")
        if request:
            return Interruption("stopped", request["reason"], request["grace"])
        limit = self._spec["timeout"]
        if limit and self._started and time.monotonic() - self._started > limit:
            return Interruption("timed-out", f"it ran for more than {limit:g} s", self._spec["grace"])
        return None

    def _end_if_interrupted(self) -> None:
        interruption = self._interruption()
        if interruption:
            raise Ended(interruption.state, interruption.message)


def main() -> None:
    # Importing Ray makes many objects and no garbage.
    gc.set_threshold(100_000)
    limits.raise_soft_limits()
    status = JobController(sys.argv[1]).run()
    # Ray's orderly exit takes half a second.
    os._exit(status)
