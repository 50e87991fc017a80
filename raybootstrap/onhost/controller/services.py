"""The real `ports` of a job's controller, and the program that runs it.

Ray is imported only when it is needed, which a driver's controller seldom does.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import os
import sys
from typing import Any, Callable, Collection, TypeVar

from raybootstrap.core import debug
from raybootstrap.core.cluster.messages import ApplyFence, Describe, Request
from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.findings import Failure, info
from raybootstrap.core.jobs.placement import RayNode
from raybootstrap.core.jobs.records import JobSpec, SlotRecord
from raybootstrap.core.names import CHECK_PREFIX, SHELL_PREFIX
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.controller import ports
from raybootstrap.onhost.controller.barrier_server import BarrierServer, key_of
from raybootstrap.onhost.controller.executors import Executors, IsLost, LocalExecutors
from raybootstrap.onhost.controller.host_monitor import HostMonitor
from raybootstrap.onhost.controller.job_controller import JobController
from raybootstrap.onhost.health.operations import FENCE_SECONDS
from raybootstrap.onhost.node.helper_hosts import HelperHosts, why_own_helper_failed
from raybootstrap.onhost.rpc.service_calls import ServiceClient
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.store.job_log import JobLog
from raybootstrap.onhost.system import limits, processes
from raybootstrap.onhost.system.timeouts import Task

R = TypeVar("R")


class ControllerServices:
    def __init__(self, node: NodeRecord, spec: JobSpec) -> None:
        self._node, self._job, self._head = node, spec.id, ServiceClient.of_head(node)
        self.head_name = node["name"]
        self.log: ports.Log = JobLog(node, spec.id)
        self.ray: ports.Ray = _Ray(node, spec)
        barriers = BarrierServer(node["address"], key_of(node["temp_dir"]))
        self.barrier_address = barriers.at
        is_users = not spec.id.startswith((CHECK_PREFIX, SHELL_PREFIX))
        self.monitor: ports.Monitor | None = HostMonitor(node, spec.id) if is_users else None
        self.checkpoints: ports.Snapshots | None = None
        if spec.is_restored:
            from raybootstrap.onhost.controller.checkpoints import Checkpoints

            self.checkpoints = Checkpoints(node, spec, self.log.note, lambda: barriers.meetings)

    def ask_head(self, request: Request[R], seconds: float) -> R:
        return self._head.call(request, seconds)

    def borrow(self, hosts: list[str]) -> None:
        self._head.call(ApplyFence(processes.identity(os.getpid()), hosts, waits=bool(hosts)), FENCE_SECONDS)

    def in_background(self, work: Callable[[], Any]) -> None:
        Task(work)

    def subnets(self) -> dict[str, str]:
        return job_files.staged(self._node, self._job).subnets

    def diagnose(self) -> Diagnosis:
        from raybootstrap.onhost.stacks import from_head

        # In a helper, so that the controller comes to no harm.
        with HelperHosts.on_this_host(self._node, self._job) as head:
            try:
                return Diagnosis.from_json(head.call(self.head_name, from_head.diagnose_job, name=self._job))
            except Failure as failure:
                why = why_own_helper_failed(self._node, failure)
                return Diagnosis([info("no-stacks", [], f"The diagnosis failed: {why}.")], [])


class _Ray:
    def __init__(self, node: NodeRecord, spec: JobSpec) -> None:
        self._node, self._job, self._silence_limit = node, spec.id, spec.silence_limit
        # The placement groups that keep a driver off the hosts that it excludes, and off those that it avoids.
        self._excluded: list[Any] = []
        self._held: list[Any] = []

    def alive_nodes(self) -> dict[str, RayNode]:
        from raybootstrap.onhost.ray_adapter import reservation

        reservation.connect(self._node["head_address"])
        return reservation.alive_nodes()

    def reserve(
        self,
        candidates: list[SlotRecord],
        count: int,
        on_wait: ports.OnWait,
        cordoned: Callable[[], Collection[str]] = tuple,
        promised: Callable[[], Collection[str]] = tuple,
        is_lost: IsLost | None = None,
    ) -> Executors:
        from raybootstrap.onhost.controller.remote_executors import RemoteExecutors
        from raybootstrap.onhost.ray_adapter import reservation

        reservation.connect(self._node["head_address"])
        reserved = reservation.reserve(candidates, count, on_wait, cordoned, promised)
        return RemoteExecutors(self._job, reserved, is_lost, self._silence_limit)

    def on_the_head(self, excluded: Collection[str]) -> Executors:
        if excluded:
            from raybootstrap.onhost.ray_adapter import reservation

            reservation.connect(self._node["head_address"])
            # An earlier attempt's groups would keep these waiting, and the job would seem to wait for GPUs.
            reservation.lift(self._excluded)
            self._excluded = reservation.fence_off(excluded)
        return LocalExecutors(self._job, self._node)

    def hold(self, hosts: Collection[str]) -> None:
        from raybootstrap.onhost.ray_adapter import reservation

        reservation.lift(self._held)
        self._held = reservation.fence_off(hosts)

    def test(self, executors: Executors, *, each_gpu: bool = False) -> Verdict | None:
        from raybootstrap.onhost.controller.inspection import inspect

        if not importlib.util.find_spec("torch"):
            return None
        return inspect(self._node, self._job, executors, lambda text: None, each_gpu=each_gpu)


def _print(text: str) -> None:
    # Its output is a file on a disk that may be full, and there is nowhere else to say so.
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


def main() -> None:
    # Importing Ray makes many objects and no garbage.
    gc.set_threshold(100_000)
    processes.keep_large_blocks_off_the_heap()
    limits.raise_soft_limits()
    debug.listen(_print)
    node, job, term = node_state.current(), sys.argv[1], int(sys.argv[2])
    for record in ServiceClient.call_head_patiently(node, Describe(job)):
        if record.state.term == term and not record.state.has_ended:
            JobController(record, ControllerServices(node, record.spec)).run()
    # Ray's orderly exit takes half a second.
    os._exit(0)
