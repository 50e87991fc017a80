"""Which hosts need a new container, with which engine, and what stands in the way."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping

from raybootstrap.core.findings import Finding, error
from raybootstrap.core.names import image_folder
from raybootstrap.model.containers import Commands, ContainerChange, ContainerHost, Engine
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.inventory_file import EngineKind
from raybootstrap.model.variables import shown
from raybootstrap.planning import storage
from raybootstrap.planning.engines import ENGINES, Wanted

LOST_GPUS = "it has lost its GPUs"
ASSIGNMENT = re.compile(r"(-e|--env=|)([A-Za-z_]\w*)=(.*)", re.DOTALL)
NO_RIGHT: dict[EngineKind, str] = {
    "docker": "Start its daemon, and add your login to the group `docker`: sudo usermod -aG docker $USER",
    "podman": "Make `podman info` work there. Your login needs lines in /etc/subuid and /etc/subgid, and a local disk.",
    "apptainer": "Make `apptainer version` work there.",
}
TOOLKIT = "Install NVIDIA's container toolkit there"
NO_TOOLKIT: dict[EngineKind, str] = {
    "docker": f"{TOOLKIT}, and restart Docker.",
    "podman": f"{TOOLKIT}, and run: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml",
}


def fingerprint(inventory: Inventory, name: str) -> str:
    """Changes with the settings that need a new container. What a host offers does not count."""
    image, host = inventory.image, next(host for host in inventory.hosts if host.name == name)
    assert image
    settings = [
        name,
        image.source,
        image.engine,
        image.mounts,
        image.args,
        image.user,
        inventory.ray.temp_dir,
        host.gpus != 0,
    ]
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]


def allowed_engines(inventory: Inventory) -> list[EngineKind]:
    """Lists the engines that may be used. Under Slurm, only Apptainer's containers are held to the allocation."""
    image = inventory.image
    if image and image.engine:
        return [image.engine]
    return ["apptainer"] if inventory.allocation or (image and image.name.endswith(".sif")) else list(ENGINES)


def image_in_use(inventory: Inventory, hosts: Mapping[str, HostFacts]) -> str | None:
    """Returns the id of the image that the cluster was started from. Its tag may have moved since."""
    source = inventory.image and inventory.image.source
    own = [facts.own_container for _, facts in sorted(hosts.items(), key=lambda item: item[0] != inventory.head)]
    same = [container for container in own if container and container.source == source]
    return next((container.image_id for container in sorted(same, key=lambda one: not one.is_inside)), None)


def reasons_to_start(inventory: Inventory, hosts: Mapping[str, HostFacts]) -> dict[str, str]:
    """Maps each host that needs a new container to why."""
    image_id = image_in_use(inventory, hosts)

    def reason(name: str) -> str | None:
        if not (own := hosts[name].own_container):
            return "it has none"
        if own.fingerprint != fingerprint(inventory, name) or own.image_id != image_id:
            return "`image` has changed"
        if not own.is_inside:
            return "it has stopped"
        return LOST_GPUS if len(hosts[name].gpu_report.parse()[0]) < own.gpus else None

    return {name: why for name in hosts if inventory.image and (why := reason(name))}


class ContainerPlanner:
    def __init__(self, inventory: Inventory, hosts: Mapping[str, HostFacts]) -> None:
        self._inventory, self._hosts, self._allowed = inventory, hosts, allowed_engines(inventory)
        self._gpus_wanted = {host.name: host.gpus != 0 for host in inventory.hosts}
        # The hosts that are to get a new container.
        self.bare = {name: facts.container_host for name, facts in hosts.items() if facts.container_host}
        self.kind = self._choose_engine()

    def changes(self) -> dict[str, ContainerChange]:
        if not (image := self._inventory.image):
            removal = ContainerChange(action="remove", why="the inventory has no `image`")
            return {name: removal for name, facts in self._hosts.items() if facts.own_container}
        reasons, without_secrets = reasons_to_start(self._inventory, self._hosts), tuple(map(_hidden, image.args))
        return {
            name: ContainerChange(
                action="replace" if self._hosts[name].own_container else "start",
                why=reasons.get(name, LOST_GPUS),
                engine=self.kind,
                command=self.commands(name, image.name, without_secrets).start,
            )
            for name in self.bare
        }

    def commands(self, name: str, image_id: str, args: tuple[str, ...] | None = None) -> Commands:
        inventory, host, image = self._inventory, self.bare[name], self._inventory.image
        engine = self.engine_of(host)
        assert image and engine
        facts, temp_dir = self._hosts[name], inventory.ray.temp_dir or "/tmp"
        remote = (folder.path for folder in facts.folders if folder.is_remote)
        folders = [re.sub(r"^~", host.home, temp_dir), *storage.shared_folders(self._hosts), *remote]
        wanted = Wanted(
            name=f"raybootstrap-{inventory.name}-{name}-{host.uid}",
            image=image if args is None else image.model_copy(update={"args": args}),
            reference=f"{host.home}/{image_folder(image.source)}/image.sif" if engine.kind == "apptainer" else image_id,
            host=host,
            engine=engine,
            has_gpus=bool(self.gpus_of(name)),
            # The engines read these characters as separators. Images keep their Python and MPI in /opt.
            folders=tuple(path for path in folders if not re.search("[:,]", path) and path != "/opt"),
        )
        return ENGINES[engine.kind](wanted)

    def gpus_of(self, name: str) -> int:
        return len(self.bare[name].gpu_report.parse()[0]) if self._gpus_wanted[name] else 0

    def engine_of(self, host: ContainerHost) -> Engine | None:
        return next((engine for engine in host.engines if engine.kind == self.kind), None)

    def findings(self) -> Iterator[Finding]:
        for name, host in self.bare.items():
            if finding := self._engine_finding(name, host):
                yield finding
            for path in host.absent_mounts:
                yield error("mount-missing", [name], f"{path} is not there.", "Make it, or take it off `image.mounts`.")

    def _engine_finding(self, name: str, host: ContainerHost) -> Finding | None:
        image = self._inventory.image
        assert image
        if not (engine := self.engine_of(host)):
            wanted = self.kind if len(self._allowed) == 1 or self._is_known else "Docker, Podman or Apptainer"
            remedy = "Install it, or have your login load its module. All hosts need the same engine."
            return error("engine-missing", [name], f"`image` needs {wanted}, which is not on its PATH.", remedy)
        if engine.problem:
            message = f"Your login can't use {engine.kind} there: {engine.problem.rstrip('.')}."
            return error("engine-refused", [name], message, NO_RIGHT[engine.kind])
        if self.gpus_of(name) and not _offers_gpus(engine, host):
            message = f"{engine.kind} can't give its GPUs to a container."
            return error("toolkit-missing", [name], message, NO_TOOLKIT[engine.kind])
        if engine.kind == "apptainer" and image.user:
            return error("engine-refused", [name], "Apptainer runs only as your login.", "Remove `image.user`.")
        return None

    @property
    def _is_known(self) -> bool:
        return any(self.engine_of(host) for host in self.bare.values())

    def _choose_engine(self) -> EngineKind:
        """Takes the one that runs the other hosts' containers, or else the first that works on the most hosts."""
        running = (facts.own_container for name, facts in self._hosts.items() if name not in self.bare)
        if in_use := next((container.engine for container in running if container), None):
            return in_use

        def merit(kind: EngineKind) -> tuple[int, int, int]:
            found = [(name, one) for name, host in self.bare.items() for one in host.engines if one.kind == kind]
            usable = [(name, engine) for name, engine in found if not engine.problem]
            ready = {name for name, engine in usable if not self.gpus_of(name) or _offers_gpus(engine, self.bare[name])}
            return len(ready), len(dict(usable)), len(dict(found))

        return max(self._allowed, key=merit)


def _offers_gpus(engine: Engine, host: ContainerHost) -> bool:
    return engine.kind == "apptainer" or host.has_cdi or (engine.kind == "docker" and host.has_toolkit)


def _hidden(word: str) -> str:
    found = ASSIGNMENT.fullmatch(word)
    return f"{found[1]}{found[2]}={shown(found[2], found[3])}" if found and found[2].isupper() else word
