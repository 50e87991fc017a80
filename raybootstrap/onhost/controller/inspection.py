"""The collective test and its search, run by the head alone on GPUs that a job holds."""

from __future__ import annotations

import os
from typing import Callable, Sequence

from raybootstrap.core.findings import Failure, Finding, error, has_errors
from raybootstrap.core.gpu_test.burn_in import BurnIn
from raybootstrap.core.gpu_test.outcomes import Outcome, Subject
from raybootstrap.core.jobs import launchers
from raybootstrap.core.jobs.records import FailureRecord, SlotRecord
from raybootstrap.core.nccl_test.check_run import CheckRun
from raybootstrap.core.nccl_test.options import QUICK_CHECK
from raybootstrap.core.nccl_test.trial import Backend, GpuSlot, TrialHost
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.core.records import MemberRecord, NodeRecord
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.executors import Executors, NotReady
from raybootstrap.onhost.network.reachability import test_paths
from raybootstrap.onhost.node.helper_hosts import HelperHosts
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.onhost.trials import driver
from raybootstrap.onhost.trials.gpu_test_driver import GpuTestDriver

END_SECONDS, GPU_SECONDS = 60, 3


def inspect(
    node: NodeRecord, job: str, executors: Executors, say: Callable[[str], None], each_gpu: bool = False
) -> Verdict:
    """Runs the quick check on the executors' hosts, and with `each_gpu` a short test of each GPU too.

    The executors must be between attempts. They are again when this returns, unless a host was lost.
    """
    backend: Backend = "nccl" if all(slot["gpus"] for slot in executors.slots) else "gloo"
    addresses = {slot["host"]: slot["address"] for slot in executors.slots}
    with HelperHosts(node, job, addresses) as hosts:
        try:
            if broken := test_paths(hosts, addresses).findings:
                raise Failure(*broken)
            return _Inspection(node, job, executors, backend, hosts).run(say, each_gpu)
        except Failure as failure:
            return Verdict(backend, failure.findings)
        except NotReady as problem:
            return Verdict(backend, _ended(problem.failure).findings)


class _Inspection:
    def __init__(self, node: NodeRecord, job: str, executors: Executors, backend: Backend, hosts: HelperHosts) -> None:
        self._job, self._executors, self._backend = job, executors, backend
        self._members = {member["name"]: member for member in node_state.refreshed(node)["members"]}
        # One rank for each GPU, whatever the job's own launcher does.
        self._slots: list[SlotRecord] = [{**slot, "processes": slot["gpus"] or 1} for slot in executors.slots]
        self._gpus = [GpuSlot(slot["host"], local) for slot in self._slots for local in range(slot["processes"])]
        self._driver = GpuTestDriver(hosts, job, self._gpus, backend, QUICK_CHECK, self._raise_if_ended)
        self._stop: Interruption | None = None

    def run(self, say: Callable[[str], None], each_gpu: bool) -> Verdict:
        self._driver.take_charge()
        port, command = self._executors.open(), driver.rank_command(QUICK_CHECK)
        plan = launchers.LaunchPlan(self._job, command, self._slots, {}, port, os.urandom(8).hex(), {})
        attempt = Attempt(self._executors, lambda records: None, lambda: self._stop)
        self._ranks = Task(lambda: [attempt.run(launchers.torch(plan))])
        try:
            self._driver.await_ranks()
            hosts = [self._host(self._members[slot["host"]]) for slot in self._slots]
            verdict = CheckRun(self._backend, hosts, self._gpus, QUICK_CHECK, (), self._driver.run, say).run()
            found = self._test_each_gpu(hosts, say) if verdict.passed and each_gpu and self._backend == "nccl" else []
            return verdict._replace(
                findings=(*verdict.findings, *found), passed=verdict.passed and not has_errors(found)
            )
        finally:
            self._stop = Interruption("stopped", "the test is over", 0)
            self._ranks.wait(END_SECONDS)

    def _test_each_gpu(self, hosts: list[TrialHost], say: Callable[[str], None]) -> list[Finding]:
        gpus = {host.name: host.gpus for host in hosts}
        slots = {Subject(slot.host, gpus[slot.host][slot.local]): slot for slot in self._gpus}

        def test(subjects: Sequence[Subject], seconds: float) -> list[Outcome]:
            return self._driver.test([slots[subject] for subject in subjects], "cuda", seconds)

        return [charge.finding for charge in BurnIn(list(slots), {}, test, say).run(GPU_SECONDS)]

    def _host(self, member: MemberRecord) -> TrialHost:
        """Describes a member with only the GPUs that the job holds there, in the order of LOCAL_RANK."""
        host, held = TrialHost.of(member), self._executors.gpu_ids(member["name"])
        gpus = [gpu for name in held for gpu in host.gpus if name == str(gpu.number) or gpu.uuid.startswith(name)]
        return host._replace(gpus=tuple(gpus))

    def _raise_if_ended(self, seconds: float) -> None:
        for failure in self._ranks.wait(seconds) or ():
            if failure:
                raise _ended(failure)


def _ended(failure: FailureRecord) -> Failure:
    hosts = [failure.host] if failure.host else []
    return Failure(error("collective-failed", hosts, f"The collective test could not run: {failure.summary}.", ""))
