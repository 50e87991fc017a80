"""Reads what a job wrote, for `fetch`."""

from __future__ import annotations

import base64
import hashlib
import os
from pathlib import Path
from typing import TypedDict

from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.rpc.session import Session, operation


class Listing(TypedDict):
    base: str
    sizes: dict[str, int]


@operation()
def list_files(session: Session, *, job: str, cwd: str | None, path: str) -> Listing:
    """Names are relative to `base`, and begin with the last part of the path."""
    folder = Path.home() / os.path.expanduser(cwd) if cwd else job_files.job_dir(session.cluster, job) / "work"
    wanted = Path(os.path.normpath(folder / path))
    base = wanted if wanted == folder else wanted.parent
    found = [wanted, *(Path(parent, name) for parent, _, names in os.walk(wanted) for name in names)]
    sizes = {str(file.relative_to(base)): file.stat().st_size for file in found if file.is_file()}
    return {"base": str(base), "sizes": sizes}


@operation(600)
def digests(session: Session, *, base: str, names: list[str]) -> list[str]:
    return [digest(Path(base, name)) for name in names]


def digest(path: Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


@operation(600)
def read_pieces(session: Session, *, base: str, pieces: list[tuple[str, int, int]]) -> list[str]:
    contents = []
    for name, offset, length in pieces:
        with open(Path(base, name), "rb") as file:
            file.seek(offset)
            contents.append(base64.b64encode(file.read(length)).decode())
    return contents
