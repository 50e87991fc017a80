"""What each command returns. `--json` prints these as they are."""

from time import time as now
from typing import Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from raybootstrap.core.findings import Finding, has_errors
from raybootstrap.core.findings import RankFinding as RankFinding
from raybootstrap.core.gpu_test.outcomes import Device
from raybootstrap.core.nccl_test.trial import Backend as Backend
from raybootstrap.model.base import Frozen
from raybootstrap.model.facts import ExistingNodeState, HostFacts
from raybootstrap.model.health import HealthEvent, TestedHost
from raybootstrap.model.inventory_file import Variable
from raybootstrap.model.jobs import Job, LogLine
from raybootstrap.model.nvidia_smi import Gpu
from raybootstrap.model.plan import Member, Plan
from raybootstrap.model.rdma_paths import PathCounts


class Result(Frozen):
    findings: tuple[Finding, ...] = ()

    @property
    def exit_status(self) -> int:
        return int(has_errors(self.findings))

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.exit_status == 0, "hosts": [], **self.model_dump(mode="json")}


class Address(Frozen):
    name: str
    hostname: str
    user: str | None
    port: int | None


class HostsResult(Result):
    head: str
    hosts: tuple[Address, ...]


class PlanResult(Result):
    cluster: str
    # None if errors kept one from being made.
    plan: Plan | None = Field(exclude=True)
    facts: dict[str, HostFacts] = Field(exclude=True)
    nccl_versions: dict[str, str] = Field(exclude=True)
    dropped: dict[str, ExistingNodeState | None] = Field({}, exclude=True)
    # None where there is no RDMA path to test.
    rdma_paths: PathCounts | None = None

    @property
    def changes_something(self) -> bool:
        if not (plan := self.plan):
            return False
        # A host that was left out while its Ray ran on needs no start, and must still be listed again.
        head = self.facts[plan.head.name].node
        listed = {member.name for member in head.members} if head else set()
        is_due = any(host.action != "keep" or host.name not in listed for host in plan.hosts)
        return bool(self.dropped or plan.builds_runtime or plan.containers or is_due)

    @model_serializer(mode="wrap")
    def _flatten(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        plan = self.plan.model_dump(mode="json") if self.plan else {}
        planned = {host["name"]: host for host in plan.get("hosts", [])}
        hosts = [
            {**_observed(name, facts, self.nccl_versions.get(name)), **planned.get(name, {})}
            for name, facts in self.facts.items()
        ]
        return {**handler(self), **plan, "hosts": hosts}


def _observed(name: str, facts: HostFacts, nccl: str | None) -> dict[str, Any]:
    python = facts.python
    return {
        "name": name,
        "interface": None,
        "address": None,
        "env": {},
        "gpus": [gpu.model_dump() for gpu in facts.gpu_report.parse()[0]],
        "nics": [nic.model_dump(mode="json") for nic in facts.nics if nic.addresses],
        "versions": python and {"python": python.version, "ray": python.ray, "torch": python.torch, "nccl": nccl},
        "rdma": [{**port.model_dump(mode="json"), "kind": port.kind} for port in facts.rdma_ports],
    }


class Measurement(Frozen):
    collective: str
    bytes: int
    seconds: float
    algbw: float
    busbw: float


class CheckedHost(Member):
    # From NCCL's own log; empty for gloo.
    nccl_interfaces: tuple[str, ...] = ()
    nccl_transports: tuple[str, ...] = ()


class Bandwidth(Frozen):
    """The bus bandwidth of the largest all-reduce, in GB/s."""

    busbw: float
    bytes: int
    # The rate of the slowest link that was used. None unless every link reports one.
    line_rate: float | None = None
    # The ratio to the last comparable check, at the largest size that both ran.
    change: float | None = None
    compared_bytes: int | None = None
    compared_with: float | None = None


class Pair(Frozen):
    hosts: tuple[str, ...]
    # 0 if the pair failed.
    busbw: float


class Rail(Frozen):
    """The result of testing one rail by itself: the matching RDMA port of every host. Rates are in GB/s."""

    name: str
    hosts: tuple[str, ...]
    # 0 if the test failed.
    busbw: float
    line_rate: float
    # NCCL's log names this very NIC on every host.
    confirmed: bool
    blamed: tuple[str, ...] = ()


class CheckResult(Result):
    backend: Backend
    hosts: tuple[CheckedHost, ...] = ()
    world_size: int = 0
    # Every rank finished, with the right values.
    passed: bool = False
    nccl_verified: bool = False
    # The largest all-reduce whose values every rank checked.
    tested_bytes: int = 0
    results: tuple[Measurement, ...] = ()
    job: str | None = None
    time: float = Field(default_factory=now)
    bandwidth: Bandwidth | None = None
    pairs: tuple[Pair, ...] = ()
    pair_bytes: int | None = None
    every_pair: bool = False
    rails: tuple[Rail, ...] = ()

    @property
    def exit_status(self) -> int:
        return super().exit_status if self.passed else 1


class GpuCheckResult(Result):
    device: Device
    seconds: float
    hosts: tuple[TestedHost, ...] = ()
    passed: bool = False
    job: str | None = None
    time: float = Field(default_factory=now)

    @property
    def exit_status(self) -> int:
        return super().exit_status if self.passed else 1


class JobResult(Result):
    job: str
    details: Job
    lines: tuple[LogLine, ...] = ()
    # Whether the command's exit status is the job's.
    attached: bool = Field(False, exclude=True)
    # The result of the `up` that ran before this job, in the same command.
    earlier: Result | None = Field(None, exclude=True)

    def as_json(self) -> dict[str, Any]:
        before = self.earlier.as_json() if self.earlier else {}
        return {**before, **super().as_json(), "hosts": before.get("hosts", [])}

    @property
    def exit_status(self) -> int:
        return (self.details.exit_status or 0) if self.attached else super().exit_status


class Frame(Frozen):
    file: str
    line: int | None
    function: str
    is_users: bool
    text: str


class Stack(Frozen):
    """A stack trace, and the processes that share it."""

    who: str
    count: int
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    # The innermost first.
    frames: tuple[Frame, ...]
    moving: bool
    last_collective: str | None
    read_by: str | None


class Diagnosis(Result):
    findings: tuple[RankFinding | Finding, ...] = ()
    job: str
    details: Job
    stacks: tuple[Stack, ...] = ()


class ReportResult(Result):
    """All that `report` shows."""

    plan: PlanResult = Field(exclude=True)
    check: CheckResult | None
    gpu_check: GpuCheckResult | None = None
    # The latest check that tested the rails.
    rail_check: CheckResult | None = None
    # Each host's health events, oldest first.
    health: dict[str, tuple[HealthEvent, ...]] = {}
    cordons: dict[str, str] = {}
    file: str | None = None

    @property
    def exit_status(self) -> int:
        """Always 0: the findings are the report's content, and not a failure to make it."""
        return 0


class UpResult(PlanResult):
    check: CheckResult | None = None
    # The hosts that --min-hosts left out.
    left_out: tuple[str, ...] = ()


class JobsResult(Result):
    jobs: tuple[Job, ...]
    # Whether each attempt is shown.
    in_detail: bool = Field(False, exclude=True)
    is_partial: bool = Field(False, exclude=True)
    # What to say if there are none.
    if_none: str = Field("No jobs yet.", exclude=True)


class GpuUse(Gpu):
    # In percent.
    utilization: int | None = None
    celsius: int | None = None


class HostStatus(Frozen):
    name: str
    state: Literal["alive", "dead", "stopped", "unreachable", "unknown"]
    is_head: bool
    interface: str | None = None
    address: str | None = None
    gpus: tuple[GpuUse, ...] = ()
    jobs: tuple[str, ...] = ()
    # Why it is cordoned, or None if it is not.
    cordoned: str | None = None
    # The source from which its service samples the GPUs.
    watched_by: str | None = None
    # Its latest health events, oldest first.
    events: tuple[HealthEvent, ...] = ()


class CordonedHost(Frozen):
    name: str
    cordoned: str | None


class CordonResult(Result):
    hosts: tuple[CordonedHost, ...]


class StatusResult(Result):
    cluster: str
    hosts: tuple[HostStatus, ...]
    jobs: tuple[Job, ...] = ()


class StoppedHost(Frozen):
    name: str
    processes_stopped: int


class DownResult(Result):
    cluster: str
    hosts: tuple[StoppedHost, ...]


class FetchResult(Result):
    job: str
    files: tuple[str, ...]
    bytes: int
    # How many of them were here already.
    unchanged: int = 0


class HostOutput(Frozen):
    name: str
    # None if it ran out of time.
    status: int | None
    output: str


class ExecResult(Result):
    hosts: tuple[HostOutput, ...]


class EnvResult(Result):
    head: str
    # A shell will read the names.
    env: dict[Variable, str]
    unset: tuple[str, ...]
    # The folder of the Python that has Ray.
    bin: str


class WheelhouseResult(Result):
    folder: str
    wheels: tuple[str, ...]


class ShellResult(Result):
    host: str
    status: int

    @property
    def exit_status(self) -> int:
        return self.status


class ForwardResult(Result):
    host: str
    remote_port: int
    port: int


class DashboardResult(Result):
    url: str
    token_file: str
