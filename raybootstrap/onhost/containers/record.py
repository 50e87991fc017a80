"""What a host keeps of the container that `up` started there, and what is seen of it from inside."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.names import CONTAINER_VARIABLE, entry_script
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import DamagedRecord, boot_id, read_record, read_text


class ContainerRecord(TypedDict):
    """`containers/HOST.json`. `model.containers.OwnContainer` explains the fields."""

    fingerprint: str
    source: str
    image_id: str
    engine: str
    gpus: int
    # What the host had when the container was started.
    devices: list[str]
    libraries: list[str]
    # A line of sh.
    remove: str


class OwnContainer(ContainerRecord):
    is_inside: bool
    missing: list[str]


def is_inside() -> bool:
    return CONTAINER_VARIABLE in os.environ


def signature() -> str:
    """Returns the script's first line, which tells this machine's script from the others in a shared home."""
    return f"# {os.uname().nodename} {boot_id()}\n"


def script_path(session: Session) -> Path:
    """Finds this host's entry script, even under an earlier name. `transport.bootstrap` searches in the same way."""
    own, first_line = Path.home() / entry_script(session.cluster, session.host), signature()
    others = () if own.exists() else own.parent.glob("*.sh")
    return next((script for script in others if read_text(str(script)).startswith(first_line)), own)


def record_path(session: Session) -> Path:
    return script_path(session).with_suffix(".json")


def describe(session: Session) -> OwnContainer | None:
    with ignoring(DamagedRecord, because="`up` then starts a new container, in place of any with its label"):
        if record := read_record(record_path(session), ContainerRecord):
            missing = missing_of(record, session.login_env) if is_inside() else []
            return {**record, "is_inside": is_inside(), "missing": missing}
    return None


@operation()
def ends_with_the_container(session: Session, *, path: str) -> bool:
    """Whether a path lies outside all of the mounted folders."""
    real_path = os.path.realpath(Path.home() / os.path.expanduser(path))
    return is_inside() and storage.mount_of(real_path, storage.mount_table())[0] == "/"


def can_load(library: str) -> bool:
    with ignoring(OSError, because="it is not installed"):
        return bool(ctypes.CDLL(library))
    return False


def missing_of(record: ContainerRecord, env: dict[str, str]) -> list[str]:
    """`env` is the jobs' own, in which `setup` may have named more folders than our loader knows."""
    folders = [folder for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]

    def is_there(library: str) -> bool:
        return any(os.path.exists(f"{folder}/{library}") for folder in folders) or can_load(library)

    devices = [path for path in record["devices"] if not os.path.exists(path)]
    return [*devices, *(library for library in record["libraries"] if not is_there(library))]
