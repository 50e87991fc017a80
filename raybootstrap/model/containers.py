"""What `image` asks for, what a host offers a container, and the commands that start one."""

import hashlib
from typing import Literal

from raybootstrap.model.base import Frozen
from raybootstrap.model.inventory_file import EngineKind, ImageSettings
from raybootstrap.model.nvidia_smi import GpuReport


class Image(ImageSettings):
    # Set if `name` is a file on this machine. It changes with the file's content.
    digest: str | None = None

    @property
    def source(self) -> str:
        """Names what was asked for. A running cluster keeps its image for as long as this stays the same."""
        return hashlib.sha256((self.digest or self.name).encode()).hexdigest()[:12]


class Engine(Frozen):
    kind: EngineKind
    path: str
    # What it said if this login can't use it.
    problem: str = ""
    is_rootless: bool = False
    has_crun: bool = False
    # Where it keeps images.
    store: str = ""


class ContainerHost(Frozen):
    """A bare host, as its login sees it."""

    engines: tuple[Engine, ...]
    gpu_report: GpuReport
    user: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str
    # The two ways in which NVIDIA's container toolkit offers GPUs to an engine.
    has_toolkit: bool = False
    has_cdi: bool = False
    # Those of RDMA and EFA.
    devices: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    # The site's settings for NCCL, and the files that hold or are named by them.
    settings: dict[str, str] = {}
    files: tuple[str, ...] = ()
    # The sources in `image.mounts` that are not there.
    absent_mounts: tuple[str, ...] = ()


class OwnContainer(Frozen):
    """The container that an earlier `up` started on a host."""

    # Of the settings that it was started with.
    fingerprint: str
    source: str
    image_id: str
    engine: EngineKind
    # How many its host had for it.
    gpus: int
    # Whether it runs, and these facts were gathered in it.
    is_inside: bool
    # The devices and libraries that its host has, and it lacks.
    missing: tuple[str, ...] = ()


class RayOverlay(Frozen):
    """The Ray that is laid over an image which has none, and the platform that it must fit."""

    folder: str
    is_laid: bool
    python: str
    machine: str
    glibc: str


class Commands(Frozen):
    """Lines of sh."""

    start: str
    # Runs once as the container's root, and may fail.
    prepare: str = ":"
    is_running: str
    # Goes before a command.
    enter: str
    remove: str


class ContainerChange(Frozen):
    action: Literal["start", "replace", "remove"]
    why: str
    engine: EngineKind | None = None
    # The line that starts it, with the image's name in place of its id.
    command: str | None = None
