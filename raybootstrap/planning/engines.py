"""Each container engine's command lines, as a pure function of a host's facts."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import NamedTuple

from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.model.containers import Commands, ContainerHost, Engine, Image
from raybootstrap.model.inventory_file import EngineKind
from raybootstrap.model.variables import HIDDEN, shown

# The container's first process. A shell also reaps orphans, which `sleep` alone would not.
STAY = "while :; do sleep 3600; done"
# PyTorch's images ask for a stack of this size.
STACK_BYTES = 64 << 20
# Apptainer passes its caller's variables in, and these would put the host's software before the image's.
# Its --cleanenv would also drop what Slurm and the user's batch script have set.
HOSTS_SOFTWARE = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "LD_PRELOAD")
SHM_SIZE = re.compile(r"(?<!\S)--shm-size[= ]\w+")


class Wanted(NamedTuple):
    name: str
    image: Image
    # The image's id, or the path of Apptainer's file.
    reference: str
    host: ContainerHost
    engine: Engine
    has_gpus: bool
    # Seen at the same paths inside, beside the home.
    folders: tuple[str, ...]

    @property
    def mounts(self) -> list[str]:
        """Each as SOURCE:TARGET[:ro]. Of two for one target, the user's own wins."""
        home = self.host.home
        # Images keep code in /root, which root's own home would hide.
        of_home = f"{home}/.raybootstrap" if home == "/root" else home
        by_target = {path: f"{path}:{path}" for path in (of_home, *self.folders)}
        by_target |= {path: f"{path}:{path}:ro" for path in self.host.files if not path.startswith(f"{of_home}/")}
        for mount in self.image.mounts:
            source, *rest = (home + part[1:] if part.startswith("~") else part for part in mount.split(":"))
            target, *mode = rest or [source]
            by_target[target.rstrip("/")] = ":".join([source, target, *mode])
        return list(by_target.values())

    @property
    def variables(self) -> list[str]:
        """The home's own Python packages are kept out of the image's. No secret goes into a command line."""
        own = {"HOME": self.host.home, "USER": self.host.user, "PYTHONNOUSERSITE": "1", CONTAINER_VARIABLE: "1"}
        site = {name: value for name, value in self.host.settings.items() if shown(name, value) != HIDDEN}
        return [f"{name}={value}" for name, value in (site | own).items()]


def docker(wanted: Wanted) -> Commands:
    host, is_rootless = wanted.host, wanted.engine.is_rootless
    # A rootless daemon's root is the login.
    user = wanted.image.user or ("0:0" if is_rootless else f"{host.uid}:{host.gid}")
    options = ["--user", user, *_each("--group-add", map(str, host.groups))]
    options += [] if is_rootless else ["--ulimit", "memlock=-1", "--ulimit", f"stack={STACK_BYTES}"]
    options += ["--ulimit", "nofile=1048576"] * (not is_rootless)
    if wanted.has_gpus:
        options += ["--gpus", "all"] if host.has_toolkit else ["--device", "nvidia.com/gpu=all"]
    return _run_detached(wanted, options, is_as_the_login=not wanted.image.user or is_rootless)


def podman(wanted: Wanted) -> Commands:
    engine, user = wanted.engine, wanted.image.user
    # Rootless, only the login can write its records, and the login's number means another user inside.
    is_as_the_login = engine.is_rootless or not user or user.partition(":")[0] in ("root", "0")
    options = ["--security-opt", "label=disable", "--ulimit", "host"]
    options += ["--userns", "keep-id"] if engine.is_rootless and not user else []
    options += ["--user", user or f"{wanted.host.uid}:{wanted.host.gid}"]
    options += ["--group-add", "keep-groups"] if engine.is_rootless and engine.has_crun else []
    options += ["--device", "nvidia.com/gpu=all"] if wanted.has_gpus else []
    # Frameworks' guides have `--shm-size`, which Podman refuses beside the host's IPC, and Docker passes over.
    args = tuple(shlex.split(SHM_SIZE.sub("", shlex.join(wanted.image.args))))
    return _run_detached(
        wanted._replace(image=wanted.image.model_copy(update={"args": args})), options, is_as_the_login
    )


def apptainer(wanted: Wanted) -> Commands:
    program, instance = wanted.engine.path, f"instance://{wanted.name}"
    options = ["--nv"] * wanted.has_gpus + _each("--bind", wanted.mounts)
    is_running = shlex.join([program, "exec", instance, "true"])
    stop = shlex.join([program, "instance", "stop", "--force", wanted.name])
    enter = ["env", *_each("-u", HOSTS_SOFTWARE), program, "exec", "--pwd", wanted.host.home, instance]
    return Commands(
        start=shlex.join([program, "instance", "start", *options, *wanted.image.args, wanted.reference, wanted.name]),
        is_running=is_running,
        # Its own --env splits a value at commas.
        enter=shlex.join([*enter, "env", *wanted.variables]),
        # Stopping one that is not there fails too.
        remove=f"{stop} || ! {is_running} 2>/dev/null",
    )


ENGINES: dict[EngineKind, Callable[[Wanted], Commands]] = {"docker": docker, "podman": podman, "apptainer": apptainer}


def _run_detached(wanted: Wanted, options: list[str], is_as_the_login: bool) -> Commands:
    """For Docker and Podman, which take the same words but for `options`."""
    program, name, host, label = wanted.engine.path, wanted.name, wanted.host, f"raybootstrap={wanted.name}"
    words = [program, "run", "--detach", "--name", name, "--label", label, "--pids-limit", "-1"]
    words += ["--network", "host", "--ipc", "host", "--uts", "host", *options, *_each("--device", host.devices)]
    words += [*_each("--volume", wanted.mounts), *_each("--env", wanted.variables), "--workdir", host.home]
    words += [*wanted.image.args, "--entrypoint", "/bin/sh", wanted.reference, "-c", STAY]
    as_root = [program, "exec", "--user", "0", name]
    force = "--force --time 0" if wanted.engine.kind == "podman" else "--force"
    listing = shlex.join([program, "ps", "--all", "--quiet", "--filter", f"label={label}"])
    remove = f'ours=$({listing}) && {{ [ -z "$ours" ] || {shlex.quote(program)} rm {force} $ours; }}'
    is_running = shlex.join([program, "exec", name, "true"])
    if not is_as_the_login:
        # Only the container can read its records, so it is started again when needed, and hands them over at its end.
        is_running = shlex.join([program, "start", name])
        hand_over = shlex.join([*as_root, "chown", "-R", f"{host.uid}:{host.gid}", f"{host.home}/.raybootstrap"])
        remove = f"{is_running} >/dev/null 2>&1 && {hand_over}; {remove}"
    return Commands(
        start=shlex.join(words),
        prepare=shlex.join([*as_root, "/bin/sh", "-c", _preparation(host)]),
        is_running=is_running,
        enter=shlex.join([program, "exec", "--interactive", name]),
        remove=remove,
    )


def _preparation(host: ContainerHost) -> str:
    """Gives the login a name, and the code that some images keep under /root.

    NVIDIA's images set up CUDA's compatibility libraries when root first runs bash.
    """
    entry = shlex.quote(f"{host.user}:x:{host.uid}:{host.gid}::{host.home}:/bin/sh")
    open_root = [] if host.home == "/root" else ["grep -q ' /root ' /proc/mounts || chmod o+rx /root"]
    return "; ".join([f"getent passwd {host.uid} || echo {entry} >> /etc/passwd", *open_root, "bash -c true"])


def _each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
