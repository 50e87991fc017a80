"""Where things live on a host, and how they are written safely."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Callable

FORMAT = 1
# How the ids of jobs begin: those of users, and those of the collective test.
JOB_PREFIX, CHECK_PREFIX = "job-", "check-"
NODE_DIR_VARIABLE = "RAYBOOTSTRAP_NODE_DIR"
JOB_VARIABLE = "RAYBOOTSTRAP_JOB"
RELAY_VARIABLE = "RAYBOOTSTRAP_RELAY"


def state_root() -> Path:
    return Path.home() / ".raybootstrap"


def cluster_dir(cluster: str) -> Path:
    return state_root() / "clusters" / cluster


def make_private_dir(path: Path) -> Path:
    if not path.parent.exists():
        make_private_dir(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_private(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    make_private_dir(path.parent)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(content))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder_once(folder: Path, fill: Callable[[Path], None], mark: str = ".") -> None:
    """It appears whole or not at all. Hosts that share a home race for it, and any of them may win.

    The draft's name starts with `mark`.
    """
    if folder.exists():
        return
    import shutil

    draft = make_private_dir(folder.with_name(f"{mark}{folder.name}.{os.urandom(4).hex()}"))
    try:
        fill(draft)
        draft.rename(folder)
    except OSError:
        if not folder.exists():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_private(path, json.dumps({**record, "format": FORMAT}, indent=1))


def read_record(path: Path) -> Any:
    """None where there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise OSError(f"{path} is damaged ({error}). Delete it.") from None
    if record.pop("format") > FORMAT:
        raise OSError(f"{path} was written by a newer raybootstrap. Upgrade this one.")
    return record


def read_text(path: str | Path) -> str:
    """Empty where unreadable: sysfs answers EINVAL for what a driver does not know."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def list_dir(path: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
