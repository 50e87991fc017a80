"""What was observed on the hosts, before anything is decided."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import field_serializer

from raybootstrap.core.records import LastHead
from raybootstrap.core.routes import Dial, Route
from raybootstrap.model.base import Frozen
from raybootstrap.model.containers import ContainerHost, OwnContainer, RayOverlay
from raybootstrap.model.health import Cordon
from raybootstrap.model.inventory import Host
from raybootstrap.model.nvidia_smi import CommandResult, GpuReport
from raybootstrap.model.plan import Member, Ports
from raybootstrap.model.rdma import EfaLibraries, RdmaPort
from raybootstrap.model.rdma_paths import PathResult
from raybootstrap.model.variables import redacted, redacted_nccl_file

ARP_INFINIBAND, ARP_LOOPBACK, ARP_NONE = 32, 772, 65534
TUNNELS = ("tun", "wireguard", "vxlan", "geneve")
NETWORK_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "weka", "panfs", "fuse", "9p")


class Nic(Frozen):
    name: str
    # IPv4, as address/prefix.
    addresses: tuple[str, ...] = ()
    # Whether it has an IPv6 address that is not link-local.
    has_ipv6: bool = False
    up: bool = True
    speed_mbit: int | None = None
    mtu: int | None = None
    arp_type: int | None = 1
    kind: str | None = None

    @property
    def is_loopback(self) -> bool:
        return self.arp_type == ARP_LOOPBACK or self.name == "lo"

    @property
    def trusted_speed(self) -> int | None:
        """The link's speed in Mbit/s, or None for a tunnel, which reports a made-up speed."""
        return None if self.kind in TUNNELS or self.arp_type == ARP_NONE else self.speed_mbit


class Python(Frozen):
    path: str
    on_path: bool = True
    failure: str | None = None
    version: str | None = None
    ray: str | None = None
    torch: str | None = None
    torch_cuda: str | None = None
    nccl_library: str | None = None
    missing_ray_extras: tuple[str, ...] = ()
    # Unmet requirements among Ray's packages: (package, dependency, required versions, installed version).
    ray_conflicts: tuple[tuple[str, str, str, str], ...] = ()
    # The import error, if those conflicts keep Ray's daemons from being imported.
    ray_failure: str | None = None


class Software(Frozen):
    gpu_report: GpuReport = GpuReport()
    pythons: tuple[Python, ...] = ()

    @property
    def python(self) -> Python | None:
        """The only Python that has Ray. None if there is none, or if the user must choose among several."""
        with_ray = [python for python in self.pythons if python.ray]
        return with_ray[0] if len(with_ray) == 1 else None


class Folder(Frozen):
    path: str
    filesystem: str
    source: str = ""
    device: int = 0
    inode: int = 0
    writable: bool = True
    free_bytes: int = 0

    @property
    def is_remote(self) -> bool:
        return self.filesystem.startswith(NETWORK_FILESYSTEMS) and "overlay" not in self.filesystem


class Limits(Frozen):
    # The hard limits; None is no limit.
    open_files: int | None = None
    processes: int | None = None
    locked_bytes: int | None = None
    cgroup_tasks: int | None = None


class Logind(Frozen):
    user: str
    uid: int
    lingers: bool
    lines: tuple[str, ...]


class Shell(Frozen):
    login_failure: str | None = None
    setup_failure: str | None = None


class Listener(Frozen):
    port: int
    key: str


class Node(Frozen):
    """A Ray node of this cluster that an earlier `up` started."""

    instance: str
    fingerprint: str
    is_head: bool
    running: bool
    # How many processes of ours live there, whether Ray works or not.
    processes: int
    address: str
    temp_dir: str
    ports: Ports
    # The cluster's hosts. Only the head stores them.
    members: tuple[Member, ...]
    # The members' SSH settings, for when they are no longer in the inventory. Only the first few hosts store them.
    roster: tuple[Host, ...] = ()
    name: str = ""
    head: str = ""
    # The jobs that have a process on this host.
    jobs: tuple[str, ...] = ()
    # Whether a task or actor runs there that belongs to none of our jobs.
    has_other_work: bool = False
    # Whether Ray runs on without the log monitor that it started with.
    has_lost_log_monitor: bool = False
    origin: str | None = None
    # When it was started, by the host's clock.
    started: float = 0
    # `LastHead` explains these two.
    epoch: int = 0
    voters: tuple[str, ...] = ()
    # The release of its service. None for the first release, which recorded none.
    release: str | None = None


class OtherCluster(Frozen):
    name: str
    origin: str | None = None


class ActiveJob(Frozen):
    id: str
    # None for a driver, whose work may be anywhere.
    hosts: tuple[str, ...] | None = None
    is_ours: bool = True
    recovers: bool = False
    is_running: bool = True


class RayView(Frozen):
    # None if Ray's dashboard did not answer.
    alive: frozenset[str] | None
    jobs: tuple[ActiveJob, ...]


class ExistingNodeState(Frozen):
    """What an earlier `up` has left on a host."""

    node: Node | None = None
    # Ray's live nodes and jobs. Set only on a head.
    ray: RayView | None = None
    other_clusters: tuple[OtherCluster, ...] = ()
    last_head: LastHead | None = None
    # Whether it has a copy of a job whose end it has not heard of, and whether such a job recovers.
    has_live_jobs: bool = False
    has_jobs_to_recover: bool = False
    own_container: OwnContainer | None = None


class Container(Frozen):
    has_own_network: bool = False
    # It was made for this connection, and ends with it.
    is_fleeting: bool = False


class Runtime(Frozen):
    # The runtime's Python, once it is built.
    python: str | None
    # The resolved set, as a requirements file.
    versions: str | None
    has_uv: bool
    base_version: str
    machine: str
    glibc: str


class HostFacts(Software, ExistingNodeState):
    # Its service's settings, if that runs.
    service: dict[str, Any] | None = None
    # This host's copy of the cluster's cordons.
    cordons: tuple[Cordon, ...] = ()
    hostname: str
    boot_id: str = ""
    shell: Shell = Shell()
    env: dict[str, str] = {}
    nccl_files: dict[str, str] = {}
    nics: tuple[Nic, ...] = ()
    rdma_ports: tuple[RdmaPort, ...] = ()
    efa_libraries: EfaLibraries = EfaLibraries()
    limits: Limits = Limits()
    logind: Logind | None = None
    home: Folder | None = None
    shared_memory: Folder | None = None
    hung_folders: tuple[str, ...] = ()
    ephemeral_ports: tuple[int, int] = (32768, 60999)
    used_ports: frozenset[int] = frozenset()
    temp_folders: tuple[Folder, ...] = ()
    folders: tuple[Folder, ...] = ()
    container: Container | None = None
    # Set if the host is to get a new container. What will be in that is not known yet.
    container_host: ContainerHost | None = None
    ray_overlay: RayOverlay | None = None
    runtime: Runtime | None = None
    listener: Listener | None = None

    @field_serializer("env")
    def _hide_values(self, env: dict[str, str]) -> dict[str, str]:
        return redacted(env)

    @field_serializer("nccl_files")
    def _hide_comments(self, files: dict[str, str]) -> dict[str, str]:
        return {path: redacted_nccl_file(text) for path, text in files.items()}


class Survey(NamedTuple):
    hosts: dict[str, HostFacts]
    dials: dict[Route, Dial]
    measured_mbit: dict[Route, float]
    # What each host's NCCL library printed under the planned environment.
    nccl: dict[str, CommandResult]
    # Members that are no longer listed; None for one that did not answer.
    dropped: Mapping[str, ExistingNodeState | None] = {}
    # None if the survey did not get as far as testing RDMA.
    rdma_paths: tuple[PathResult, ...] | None = None
