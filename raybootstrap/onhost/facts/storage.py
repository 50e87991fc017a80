"""Folders that could hold Ray's temporary files, and ones that hosts may share. Writes nothing."""

from __future__ import annotations

import os
import re
from functools import partial
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import boot_id, list_visible, read_text
from raybootstrap.onhost.system.timeouts import in_parallel

SECONDS = 5
MOST_FOLDERS = 64
SYSTEM = re.compile(r"/$|/(proc|sys|dev|run|boot|snap|etc|usr|var/lib)(/|$)")
REMOTE_FILE_SYSTEMS = re.compile(r"nfs|lustre|gpfs|ceph|beegfs|cifs|smb|wekafs|panfs|fuse\.|virtiofs|9p")


class FolderFacts(TypedDict):
    path: str
    filesystem: str
    source: str
    device: int
    inode: int
    writable: bool
    free_bytes: int


class Storage(TypedDict):
    temp_folders: list[FolderFacts]
    folders: list[FolderFacts]
    home: FolderFacts | None
    shared_memory: FolderFacts | None
    hung_folders: list[str]


class Mounted(TypedDict):
    boot_id: str
    folders: list[FolderFacts]


@operation()
def mounted(session: Session) -> Mounted:
    return Mounted(boot_id=boot_id(), folders=survey(None, {})["folders"])


def survey(temp_dir: str | None, env: dict[str, str]) -> Storage:
    temp = [temp_dir] if temp_dir else ["/tmp", "/var/tmp", env.get("TMPDIR"), "/scratch"]
    temp_paths = [os.path.expanduser(path) for path in temp if path]
    # An NFS server sees its exports as plain local folders.
    exports = ["/etc/exports", *(f"/etc/exports.d/{name}" for name in list_visible("/etc/exports.d"))]
    exported = [path for file in exports for path in re.findall(r"(?m)^/\S+", read_text(file))]
    mounted = [point for point, kind, _ in mount_table() if kind != "autofs" and not SYSTEM.match(point)]
    home = os.path.expanduser("~")
    paths = list(dict.fromkeys([home, *exported, *mounted]))[:MOST_FOLDERS]
    wanted, mounts = list(dict.fromkeys([*temp_paths, *paths, "/dev/shm"])), mount_table()
    answers = dict(zip(wanted, in_parallel([partial(_describe, path, mounts) for path in wanted], SECONDS)))
    found = {path: answer[0] for path, answer in answers.items() if answer}
    return Storage(
        temp_folders=[found[path] for path in temp_paths if path in found],
        folders=[found[path] for path in paths if path in found],
        home=found.get(home),
        shared_memory=found.get("/dev/shm"),
        hung_folders=[path for path, answer in answers.items() if answer is None],
    )


def mount_table() -> list[tuple[str, str, str]]:
    """Lists each mount's folder, file system and source."""
    rows = [line.split() for line in read_text("/proc/self/mounts").splitlines()]
    return [(row[1].replace("\\040", " "), row[2], row[0]) for row in rows]


def mount_of(real_path: str, mounts: list[tuple[str, str, str]]) -> tuple[str, str, str]:
    holders = [mount for mount in mounts if f"{real_path}/".startswith(mount[0].rstrip("/") + "/")]
    return max(reversed(holders), key=lambda mount: len(mount[0]), default=("", "", ""))


def is_remote(path: str) -> bool:
    _, filesystem, _ = mount_of(os.path.realpath(path), mount_table())
    return bool(REMOTE_FILE_SYSTEMS.match(filesystem))


def _describe(path: str, mounts: list[tuple[str, str, str]]) -> list[FolderFacts]:
    """Returns a folder's facts in a list, which is empty if the folder can't be read."""
    with ignoring(OSError, because="such a folder is of no use to us"):
        return [_folder_facts(path, mounts)]
    return []


def _folder_facts(path: str, mounts: list[tuple[str, str, str]]) -> FolderFacts:
    existing = os.path.realpath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    _, filesystem, source = mount_of(existing, mounts)
    status, space = os.stat(existing), os.statvfs(existing)
    return {
        "path": path,
        "filesystem": filesystem,
        "source": source,
        "device": status.st_dev,
        "inode": status.st_ino,
        "writable": os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK),
        "free_bytes": space.f_bavail * space.f_frsize,
    }
