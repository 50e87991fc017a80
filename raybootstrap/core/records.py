"""What a host stores about its Ray node, and tells of it.

A running cluster keeps the files of the release that started it, so keys are never renamed or removed.
The annotations are evaluated, to check what is read, and so are written as Python 3.8 needs them.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional, TypedDict


class CommandOutcome(TypedDict):
    # None if it ran out of time.
    status: Optional[int]
    stdout: str
    stderr: str


class ProcessIdentity(TypedDict):
    pid: int
    # With the start time, a recycled pid is not mistaken for the process that had it.
    started: Optional[int]


class GpuRecord(TypedDict):
    index: int
    uuid: str
    name: str
    bus_id: str
    driver: str
    memory_mib: Optional[int]
    used_mib: Optional[int]
    mig: bool


class MemberRecord(TypedDict):
    """A host's place in the cluster. `model.plan.Member` explains the fields; later releases add to them."""

    name: str
    interface: str
    address: str
    subnet: str
    gpus: List[GpuRecord]
    fabric: Optional[str]
    speed_mbit: Optional[int]
    fabric_mbit: Optional[int]


class PortsRecord(TypedDict):
    gcs: int
    dashboard: int
    node_manager: int
    object_manager: int
    runtime_env_agent: int
    agent_http: int
    agent_grpc: int
    metrics: int
    dashboard_metrics: int
    autoscaler_metrics: int
    client: int
    first_master: int
    last_master: int
    first_worker: int
    last_worker: int


class NodeRecord(TypedDict):
    """`nodes/HOST.json` in the home, and `node.json` in the node's own folder, which is never updated."""

    name: str
    cluster: str
    # Tells one run of a cluster from the next.
    instance: str
    # Of the settings that only a restart can change.
    fingerprint: str
    is_head: bool
    head: str
    head_address: str
    address: str
    python: str
    temp_dir: str
    command: List[str]
    ports: PortsRecord
    dashboard_host: str
    # On the head alone.
    members: List[MemberRecord]
    # How to log in to each member, as `model.inventory.Host`. Only the control machine reads it.
    roster: List[Dict[str, Any]]
    keeper_pid: Optional[int]
    # The inventory file that started it, on whichever control machine.
    origin: Optional[str]
    # As in LastHead.
    epoch: int
    voters: List[str]


class NodeEnvironment(TypedDict):
    """`env.json`: the variables of a node's processes."""

    env: Dict[str, str]
    # What the raylet got, once `env` has been refreshed since.
    raylet: Optional[Dict[str, str]]
    # The head's variables that name its NIC or its address.
    heads: Dict[str, str]


class StartOutcome(TypedDict):
    """`started.json`: how `ray start` ended."""

    status: int


@dataclass(frozen=True)
class LastHead:
    """`last-head.json` in every host's home: the run of the cluster that the host last joined. It outlasts `down`."""

    head: str
    # Each head has a greater one than all before it. It orders heads, since their clocks may differ.
    epoch: int = 0
    # Of Ray's head, with its port.
    address: str = ""
    # The hosts that count towards a quorum. Empty where an earlier release wrote this.
    voters: List[str] = field(default_factory=list)
    # Whether `down` ended that run. A host that was away then still has its node's record.
    was_taken_down: bool = False
