"""Finds, pulls, saves and loads an image on a bare host. `source` names what the inventory asked for."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.names import image_folder
from raybootstrap.onhost.containers.survey import Engine
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import make_private_dir
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import room, trees

SECONDS = 6 * 3600
ARCHIVE, SIF = "image.tar", "image.sif"
LOADED = re.compile(r"(?m)^Loaded image(?: ID|\(s\))?: *([^\s,]+)")
# Docker takes any other name to be on its hub. Podman, as Debian sets it up, refuses such a name.
HAS_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)/")
PULL_REMEDY = "Check the name, and that the head reaches the registry and is logged in to it. Or give `image` a file."
ROOM_REMEDY = "Free some space there, as with `docker image prune`."
DISK_IS_FULL = re.compile(r"(?i)no space left on device|disk quota exceeded")


class Found(TypedDict):
    id: str
    bytes: int


class Room(TypedDict):
    # Free bytes. None where that is not known.
    home: int | None
    store: int | None
    is_one_disk: bool


@operation(120)
def find(session: Session, *, engine: Engine, source: str, name: str) -> Found | None:
    """Looks for an image on this host, by its name or its id."""
    if engine["kind"] == "apptainer":
        path = _folder(source) / SIF
        return Found(id=trees.digest_of_ends(path), bytes=path.stat().st_size) if path.exists() else None
    outcome = timeouts.run([engine["path"], "image", "inspect", "-f", "{{.Id}} {{.Size}}", name], _env(session), 100)
    if outcome["status"] != 0:
        return None
    image_id, size = outcome["stdout"].split()
    return Found(id=image_id, bytes=int(size))


@operation(SECONDS, is_long=True)
def pull(session: Session, *, engine: Engine, source: str, name: str) -> Found:
    if name.startswith("/"):
        return _load(session, engine, source, Path(name))
    if engine["kind"] == "apptainer":
        _build_sif(session, engine, source, name if "://" in name else f"docker://{name}", PULL_REMEDY)
    else:
        name = name if HAS_REGISTRY.match(name) else f"docker.io/{name}"
        _run(session, engine, ["pull", "--quiet", name], PULL_REMEDY)
    return _require(session, engine, source, name)


@operation(SECONDS, is_long=True)
def load(session: Session, *, engine: Engine, source: str) -> Found:
    """Takes in the file that has arrived in the image's folder."""
    if engine["kind"] == "apptainer" and not (_folder(source) / ARCHIVE).exists():
        return _require(session, engine, source, "")
    return _load(session, engine, source, _folder(source) / ARCHIVE)


@operation(SECONDS, is_long=True)
def save(session: Session, *, engine: Engine, source: str, image_id: str) -> str:
    """Puts the image in its folder as one file, unless that has just arrived. Returns the file's name."""
    if engine["kind"] == "apptainer":
        return SIF
    if not (archive := make_private_dir(_folder(source)) / ARCHIVE).exists():
        options = []
        if engine["kind"] == "podman":
            # Its id changes with its format.
            kind = _run(session, engine, ["image", "inspect", "-f", "{{.ManifestType}}", image_id], "")
            options = ["--format", "oci-archive" if "oci" in kind else "docker-archive"]
        draft = archive.with_suffix(".part")
        draft.unlink(missing_ok=True)
        _run(session, engine, ["save", *options, "-o", str(draft), image_id], "Check that its home has room.")
        draft.rename(archive)
    return ARCHIVE


@operation()
def measure_room(session: Session, *, engine: Engine) -> Room:
    found = Room(home=room.free_bytes(Path.home()), store=None, is_one_disk=False)
    with ignoring(OSError, because="the engine itself says so if its store is full"):
        if engine["store"]:
            found["store"] = room.free_bytes(engine["store"])
            found["is_one_disk"] = os.stat(engine["store"]).st_dev == Path.home().stat().st_dev
    return found


@operation()
def measure_file(session: Session, *, path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError as problem:
        remedy = "Put the image's file on your machine, or at that path on the head."
        raise Refusal(f"{path} can't be read: {problem.strerror}", remedy, "image-failed") from problem


@operation(300)
def delete_archive(session: Session, *, source: str) -> None:
    for name in (ARCHIVE, "image.part"):
        (_folder(source) / name).unlink(missing_ok=True)
    with ignoring(OSError, because="it holds Apptainer's image, or a transfer to resume"):
        _folder(source).rmdir()


def _load(session: Session, engine: Engine, source: str, file: Path) -> Found:
    remedy = "Give a file that `docker save` or `podman save` wrote, or for Apptainer a .sif."
    if engine["kind"] == "apptainer":
        _build_sif(session, engine, source, str(file) if file.suffix == ".sif" else f"docker-archive:{file}", remedy)
        return _require(session, engine, source, "")
    names = LOADED.findall(_run(session, engine, ["load", "-i", str(file)], remedy))
    found = {image["id"]: image for image in (_require(session, engine, source, name) for name in names)}
    if len(found) != 1:
        raise Refusal(f"the image's file holds {len(found)} images", "Save just one in it.", "image-failed")
    return found.popitem()[1]


def _build_sif(session: Session, engine: Engine, source: str, origin: str, remedy: str) -> None:
    draft = make_private_dir(_folder(source)) / "image.part"
    _run(session, engine, ["--quiet", "build", "--force", str(draft), origin], remedy)
    draft.rename(draft.with_name(SIF))


def _require(session: Session, engine: Engine, source: str, name: str) -> Found:
    if not (found := find(session, engine=engine, source=source, name=name)):
        raise Refusal(f"{engine['kind']} does not have the image that it has just taken", "Try again.", "image-failed")
    return found


def _run(session: Session, engine: Engine, words: list[str], remedy: str) -> str:
    outcome = timeouts.run([engine["path"], *words], _env(session), SECONDS)
    if outcome["status"] != 0:
        said = "\n  ".join(outcome["stderr"].strip().splitlines()[-4:]) or "it took too long"
        verb = next(word for word in words if not word.startswith("-"))
        # An image's size is not known before it is pulled.
        remedy = ROOM_REMEDY if DISK_IS_FULL.search(outcome["stderr"]) else remedy
        raise Refusal(f"`{engine['kind']} {verb}` failed:\n  {said}", remedy, "image-failed")
    return outcome["stdout"]


def _env(session: Session) -> dict[str, str]:
    return session.login_env or dict(os.environ)


def _folder(source: str) -> Path:
    return Path.home() / image_folder(source)
