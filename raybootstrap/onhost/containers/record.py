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
from raybootstrap.onhost.system.files import DamagedRecord, read_record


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


def script_path(session: Session) -> Path:
    return Path.home() / entry_script(session.cluster, session.host)


def record_path(session: Session) -> Path:
    return script_path(session).with_suffix(".json")


def describe(session: Session) -> OwnContainer | None:
    with ignoring(DamagedRecord, because="`up` then starts a new container, in place of any with its label"):
        if record := read_record(record_path(session), ContainerRecord):
            return {**record, "is_inside": is_inside(), "missing": _missing(record) if is_inside() else []}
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


def _missing(record: ContainerRecord) -> list[str]:
    devices = [path for path in record["devices"] if not os.path.exists(path)]
    return [*devices, *(library for library in record["libraries"] if not can_load(library))]
