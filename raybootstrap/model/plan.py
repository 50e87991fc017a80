"""What `plan` prints and `up` carries out."""

from typing import Literal, cast

from pydantic import Field, computed_field, field_serializer

from raybootstrap.core.records import MemberRecord, PortsRecord
from raybootstrap.model.base import Frozen
from raybootstrap.model.containers import ContainerChange
from raybootstrap.model.nvidia_smi import Gpu
from raybootstrap.model.variables import redacted, redacted_arguments


class Ports(Frozen):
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

    @computed_field  # type: ignore[prop-decorator]
    @property
    def watcher(self) -> int:
        """The port of raybootstrap's service. It is derived from the others, since release 1 did not store it."""
        return self.client + 1

    def as_record(self) -> PortsRecord:
        return cast(PortsRecord, self.model_dump())


class Member(Frozen):
    """A host's place in the cluster."""

    name: str
    interface: str
    address: str
    subnet: str
    gpus: tuple[Gpu, ...]
    # The kind of RDMA that NCCL should use there.
    fabric: str | None = None
    # Line rates: of the interface, and of the fabric's ports together.
    speed_mbit: int | None = None
    fabric_mbit: int | None = None

    def as_record(self) -> MemberRecord:
        return cast(MemberRecord, self.model_dump(mode="json", include=set(Member.model_fields)))


class NcclSetting(Frozen):
    name: str
    value: str
    origin: str
    wins: bool


class HostPlan(Member):
    is_head: bool
    action: Literal["start", "restart", "keep"]
    python: str
    temp_dir: str
    command: tuple[str, ...]
    env: dict[str, str]
    nccl_settings: tuple[NcclSetting, ...]
    unset: tuple[str, ...]
    # The part of `env` that follows from the list of hosts, and changes without a restart.
    refreshable: tuple[str, ...] = Field(exclude=True)
    fingerprint: str = Field(exclude=True)
    # The end of `command`, from the inventory's `ray.args`.
    user_args: tuple[str, ...] = Field((), exclude=True)

    @field_serializer("command")
    def _hide_secret_arguments(self, command: tuple[str, ...]) -> tuple[str, ...]:
        return command[: len(command) - len(self.user_args)] + redacted_arguments(self.user_args)

    @field_serializer("env")
    def _hide_secrets(self, env: dict[str, str]) -> dict[str, str]:
        return redacted(env)


class NetworkChoice(Frozen):
    subnets: tuple[str, ...]
    reason: str
    # A line for each other network, saying why it was not chosen.
    passed_over: tuple[str, ...] = ()
    is_public: bool = False


class Plan(Frozen):
    # Tells one run of a cluster from the next.
    instance: str
    # The head's epoch, which is greater than that of any earlier head.
    epoch: int = 0
    hosts: tuple[HostPlan, ...]
    network: NetworkChoice
    # Whether Ray's own traffic is. raybootstrap's always is.
    encrypted: bool = False
    ports: Ports
    firewall: str | None
    dashboard_host: str
    shared_folders: tuple[str, ...]
    # Hosts to stop, since they are no longer listed.
    removed: tuple[str, ...] = ()
    kills_jobs: tuple[str, ...] = ()
    # Hosts on which `runtime` is yet to be built.
    builds_runtime: tuple[str, ...] = ()
    # By host. The rest of the plan is made again once these are done.
    containers: dict[str, ContainerChange] = {}
    # Hosts whose image has no Ray, and none laid over it yet.
    lays_ray: tuple[str, ...] = ()
    # The id of the image that the containers run, once there are some.
    image_id: str | None = None

    @property
    def head(self) -> HostPlan:
        return next(host for host in self.hosts if host.is_head)
