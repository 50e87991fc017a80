"""What a bare host has that a container needs: engines, GPUs, devices and the site's settings."""

from __future__ import annotations

import glob
import json
import os
import pwd
import re
from typing import Any, Literal, TypedDict

from raybootstrap.core.gpu.report import GpuAnswers
from raybootstrap.core.names import CUDA_DRIVER
from raybootstrap.onhost.containers.record import can_load
from raybootstrap.onhost.facts import gpus, shell
from raybootstrap.onhost.facts.pythons import which
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import read_text

SECONDS = 60
PROGRAMS = ("docker", "podman", "apptainer")
SITE_SETTING = re.compile(r"(NCCL|FI)_\w+|CUDA_VISIBLE_DEVICES")
FILE_SETTING = re.compile(r"(?m)^NCCL_(?:TOPO|GRAPH|CONF)_FILE=(/.*)$")
TOOLKIT = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
# libibverbs sees a device only with the library for its kernel driver.
RDMA_PROVIDERS = {"mlx5_core": "libmlx5.so.1", "efa": "libefa.so.1"}
Kind = Literal["docker", "podman", "apptainer"]


class Engine(TypedDict):
    """`model.containers.Engine` explains the fields."""

    kind: Kind
    path: str
    problem: str
    is_rootless: bool
    has_crun: bool
    store: str


class ContainerHost(TypedDict):
    """`model.containers.ContainerHost` explains the fields."""

    engines: list[Engine]
    gpu_report: GpuAnswers
    user: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    has_toolkit: bool
    has_cdi: bool
    devices: list[str]
    libraries: list[str]
    settings: dict[str, str]
    files: list[str]
    absent_mounts: list[str]


@operation(400, is_long=True)
def gather(session: Session, *, log_in: bool, mounts: list[str], kinds: list[Kind]) -> ContainerHost:
    """Surveys the bare host. It tries only engines of these `kinds`, since `podman info` leaves a process running."""
    env = session.login_env = shell.capture(None, log_in)[0]
    answers = timeouts.Task(lambda: gpus.query(env, session=session))
    programs = {path: _kind(path, env) for path in filter(None, (which(name, env) for name in PROGRAMS))}
    engines = [_engine(kind, path, env) for path, kind in programs.items() if kind in kinds]
    settings = {name: value for name, value in shell.relevant(env).items() if SITE_SETTING.fullmatch(name)}
    texts = [*shell.nccl_files(env).values(), *(f"{name}={value}" for name, value in settings.items())]
    files = ["/etc/nccl.conf", os.path.expanduser("~/.nccl.conf"), *FILE_SETTING.findall("\n".join(texts))]
    devices = sorted([*glob.glob("/dev/infiniband/uverbs*"), *glob.glob("/dev/infiniband/rdma_cm")])
    cdi_files = [file for folder in ("/etc/cdi", "/var/run/cdi") for file in glob.glob(f"{folder}/*")]
    gpu_report = answers.wait(gpus.SECONDS + SECONDS)
    assert gpu_report
    return ContainerHost(
        engines=engines,
        gpu_report=gpu_report,
        user=env.get("USER") or pwd.getpwuid(os.getuid()).pw_name,
        uid=os.getuid(),
        gid=os.getgid(),
        groups=sorted(set(os.getgroups()) - {os.getgid()}),
        home=os.path.expanduser("~"),
        has_toolkit=any(which(name, env) for name in TOOLKIT),
        has_cdi=any("nvidia.com/gpu" in read_text(file) for file in cdi_files),
        devices=[*devices, *glob.glob("/dev/gdrdrv")],
        libraries=[library for library in libraries_for_the_hardware() if can_load(library)],
        settings=settings,
        files=[path for path in dict.fromkeys(files) if os.path.isfile(path)],
        absent_mounts=[path for path in mounts if not os.path.exists(os.path.expanduser(path))],
    )


def libraries_for_the_hardware(root: str = "") -> list[str]:
    """Lists the libraries that a container needs in order to use this host's GPUs and RDMA devices."""
    libraries = [CUDA_DRIVER] if os.path.exists(f"{root}/dev/nvidiactl") else []
    if glob.glob(f"{root}/dev/infiniband/uverbs*"):
        links = glob.glob(f"{root}/sys/class/infiniband/*/device/driver")
        drivers = {os.path.basename(os.path.realpath(link)) for link in links}
        libraries += ["libibverbs.so.1", *(library for name, library in RDMA_PROVIDERS.items() if name in drivers)]
    return libraries


def _kind(path: str, env: dict[str, str]) -> Kind:
    if path.endswith("apptainer"):
        return "apptainer"
    # Some systems call Podman `docker`.
    is_podman = path.endswith("podman") or "podman" in timeouts.run([path, "--version"], env, SECONDS)["stdout"].lower()
    return "podman" if is_podman else "docker"


def _engine(kind: Kind, path: str, env: dict[str, str]) -> Engine:
    engine = Engine(kind=kind, path=path, problem="", is_rootless=True, has_crun=False, store="")
    words = {"docker": ["info", "--format", "{{json .}}"], "podman": ["info", "--format", "json"]}
    outcome = timeouts.run([path, *words.get(engine["kind"], ["version"])], env, SECONDS)
    info: Any = json.loads(outcome["stdout"]) if outcome["stdout"].startswith("{") else {}
    # Docker's client may exit with 0 although it has not reached the daemon.
    if outcome["status"] != 0 or info.get("ServerErrors"):
        said = [*(info.get("ServerErrors") or ()), *outcome["stderr"].strip().splitlines()[-1:]]
        engine["problem"] = said[0][:300] if said else f"it did not answer in {SECONDS} s"
    elif engine["kind"] == "docker":
        engine["is_rootless"] = "name=rootless" in (info.get("SecurityOptions") or ())
        engine["store"] = info.get("DockerRootDir", "")
    elif engine["kind"] == "podman":
        engine["is_rootless"] = info["host"]["security"]["rootless"]
        engine["has_crun"], engine["store"] = info["host"]["ociRuntime"]["name"] == "crun", info["store"]["graphRoot"]
    return engine
