"""Where things live on a host, and how they are written so that a power cut loses nothing."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from pathlib import Path
from typing import IO, Any, Callable, Iterable, TypeVar

from raybootstrap.core import codec
from raybootstrap.onhost.system.refusal import Refusal

T = TypeVar("T")
# Only a node's record has format 2. By that, the first release refuses a cluster whose services are not its own.
FORMAT, NODE_FORMAT = 1, 2


class DamagedRecord(Refusal):
    def __init__(self, path: Path) -> None:
        super().__init__(f"the record {path} is damaged", "Run `raybootstrap down --force`, then `up`.")


def state_root() -> Path:
    return Path.home() / ".raybootstrap"


def cluster_dir(cluster: str) -> Path:
    return state_root() / "clusters" / cluster


def make_private_dir(path: Path) -> Path:
    if not path.parent.exists():
        make_private_dir(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def unshared_bytes(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Maps those of the files that have no other hard link to their sizes. To delete any other would free nothing."""
    sizes = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            if (status := os.lstat(f"{folder}/{name}")).st_nlink == 1:
                sizes[name] = status.st_size
    return sizes


def write_private(path: Path, content: str | bytes, *, sync: bool = True) -> None:
    """Readers see the old file or the new one, never a part. With `sync`, that holds after a power cut too."""
    make_private_dir(path.parent)
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(content))
        if sync:
            sync_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if sync:
        sync_to_disk(path.parent)


def write_and_flush(stream: IO[bytes], data: bytes) -> None:
    stream.write(data)
    stream.flush()


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some shares can't sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def make_folder_once(folder: Path, fill: Callable[[Path], None], mark: str = ".") -> None:
    """Makes a folder that appears whole or not at all. Hosts that share a home race for it, and any may win.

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


def write_record(path: Path, record: object, *, sync: bool = True, version: int = FORMAT) -> None:
    write_private(path, json.dumps({**codec.encode(record), "format": version}, indent=1), sync=sync)


def read_record(path: Path, shape: type[T], complete: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> T | None:
    """Reads a JSON record, or returns None if there is no such file.

    For a TypedDict, `complete` adds the keys that were not always there.
    """
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError):
        raise DamagedRecord(path) from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise DamagedRecord(path)
    if record.pop("format") > NODE_FORMAT:
        raise Refusal(f"the record {path} was written by a newer raybootstrap", "Upgrade this one.")
    try:
        return codec.decode(shape, complete(record))
    except codec.WrongShape:
        raise DamagedRecord(path) from None


def require_record(path: Path, shape: type[T], complete: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> T:
    record = read_record(path, shape, complete)
    if record is None:
        remedy = "Keep whatever cleans that folder away from it, then run `raybootstrap down --force` and `up`."
        raise Refusal(f"the record {path} has been deleted", remedy)
    return record


def read_text(path: str | Path) -> str:
    """Reads a file of /proc or /sys, or returns "" if it can't.

    sysfs answers EINVAL for what a driver does not know.
    """
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def boot_id() -> str:
    """Returns an id that changes whenever this machine starts."""
    return read_text("/proc/sys/kernel/random/boot_id")


def list_dir(path: str | Path) -> list[str]:
    """Lists a folder, sorted. A missing folder is empty, but one that can't be read raises."""
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
        return []


def list_visible(path: str) -> list[str]:
    """Lists a folder of /proc or /sys. It is empty if a container or another user hides it."""
    try:
        return list_dir(path)
    except PermissionError:
        return []
