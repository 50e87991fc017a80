"""An inventory once it is resolved: every host with all its settings."""

from collections.abc import Container
from ipaddress import IPv4Network

from raybootstrap.core.findings import Finding
from raybootstrap.model.base import Frozen
from raybootstrap.model.containers import Image
from raybootstrap.model.inventory_file import RaySettings, RuntimeSettings

LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


class Host(Frozen):
    name: str
    hostname: str
    user: str | None = None
    port: int | None = None
    key: str | None = None
    jump: str | None = None
    proxy_command: str | None = None
    config: str | None = None
    options: dict[str, str] = {}
    python: str | None = None
    setup: str | None = None
    enter: str | None = None
    gpus: int | None = None
    # The number of CPUs that a scheduler has allocated.
    cpus: int | None = None
    interface: str | None = None
    env: dict[str, str] = {}

    @property
    def is_local(self) -> bool:
        ssh_settings = (self.user, self.port, self.key, self.jump, self.proxy_command, self.config)
        return self.hostname in LOCAL_NAMES and not any(ssh_settings)

    @property
    def ssh_settings(self) -> "Host":
        """A copy of the host without the settings that play no part in logging in to it."""
        return self.model_copy(update={"setup": None, "gpus": None, "interface": None, "env": {}})


class Allocation(Frozen):
    """Slurm's job, whose nodes are reached through its helper step."""

    job: str
    key: str = ""
    ports: dict[str, int] = {}
    has_ended: bool = False


class Inventory(Frozen):
    name: str
    hosts: tuple[Host, ...]
    head: str
    networks: tuple[IPv4Network, ...] = ()
    encrypt: bool | None = None
    ray: RaySettings = RaySettings()
    runtime: RuntimeSettings | None = None
    image: Image | None = None
    ignore: tuple[str, ...] = ()
    notify: str | None = None
    # Findings from the inventory's source, such as AWS.
    findings: tuple[Finding, ...] = ()
    # True if the inventory names no head. The head is then wherever it already runs.
    head_may_move: bool = False
    # The order of discovered hosts means nothing, so there the head also stays where it last ran.
    is_discovered: bool = False
    # The file that it came from.
    origin: str | None = None
    allocation: Allocation | None = None

    @property
    def names(self) -> list[str]:
        return [host.name for host in self.hosts]

    def ignoring(self, codes: tuple[str, ...]) -> "Inventory":
        return self.model_copy(update={"ignore": (*self.ignore, *codes)})

    def only(self, names: Container[str]) -> "Inventory | None":
        """Returns the inventory with only these hosts, or None if none is left.

        If the head is not among them, the first host becomes the head.
        """
        if not (hosts := tuple(host for host in self.hosts if host.name in names)):
            return None
        return self.model_copy(update={"hosts": hosts, "head": self.head if self.head in names else hosts[0].name})
