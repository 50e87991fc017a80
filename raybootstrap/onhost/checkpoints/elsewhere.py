"""Looks for checkpoints that a job writes to this host's own disk, outside what its snapshots protect."""

from __future__ import annotations

import itertools
import os
import re
import time
from typing import Iterator

from raybootstrap.core.checkpoints import names, scope
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.folder import Protected
from raybootstrap.onhost.checkpoints.sampling import sampler_of
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import list_dir

MOST_FILES_A_FOLDER = 2000
# Memory, packages, compiled kernels, Ray's own files, and what SageMaker uploads by itself.
NO_CHECKPOINTS = re.compile(
    r"^/(dev|proc|sys|run|opt/ml)/|^/memfd:|/site-packages/|triton|torchinductor|/session_\d|\(deleted\)$"
)
# A cache counts only where it is said to hold checkpoints, and they are not a hub's downloads.
CHECKPOINTS_IN_A_CACHE = re.compile(r"cache(?!.*/hub/|.*/models--).*(ckpt|checkpoint)")
REMOTE_FILE_SYSTEMS = re.compile(r"nfs|lustre|gpfs|ceph|beegfs|cifs|smb|wekafs|panfs|fuse\.|virtiofs|9p")


@operation(120, is_long=True)
def find(session: Session, *, protected: Protected, mentioned: list[str], since_seconds: float) -> dict[str, int]:
    """Maps each such file to its inode. `mentioned` has the job's arguments, which may name where it saves."""
    sampler = sampler_of(session, protected)
    folder = sampler.folder
    top, since = os.path.realpath(folder.path(folder.top)), time.time() - since_seconds
    places = {folder.base, *(folder.path(word.rpartition("=")[2]) for word in mentioned if "/" in word)}
    # A link in the job's folder often leads to where it saves.
    places.update(filter(os.path.islink, map(folder.path, list_dir(folder.base))))
    local = [place for place in places if not _is_remote(place)]
    seen = [path for place in local for path in itertools.islice(_walk(place), MOST_FILES_A_FOLDER)]
    found = {}
    for path in {*map(os.path.realpath, seen), *list(sampler.written_elsewhere)}:
        is_inside = f"{path}/".startswith(f"{top}/")
        is_candidate = not (is_inside and folder.is_watched(path[len(top) + 1 :])) and may_be_a_checkpoint(path)
        with ignoring(OSError, because="it has been deleted"):
            if is_candidate and os.path.isfile(path) and (status := os.stat(path)).st_mtime > since:
                # In a hidden folder, a large file is more likely an editor's or an installer's.
                is_large = status.st_size >= names.LARGE_BYTES and not names.is_log(path) and not is_inside
                if (is_large or names.WEIGHTS_SUFFIX.search(path)) and not _is_remote(path):
                    found[path] = status.st_ino
    sampler.written_elsewhere = set(found)
    return found


@operation()
def sees(session: Session, *, files: dict[str, int]) -> list[str]:
    """Lists those of another host's files that this one has too, through shared storage."""
    return [path for path, inode in files.items() if os.path.isfile(path) and os.stat(path).st_ino == inode]


def may_be_a_checkpoint(path: str) -> bool:
    is_cached = "cache" in path and (scope.is_tools_own(path, False) or not CHECKPOINTS_IN_A_CACHE.search(path))
    return not is_cached and not NO_CHECKPOINTS.search(path)


def _walk(place: str) -> Iterator[str]:
    yield place
    for parent, folders, files in os.walk(place):
        folders[:] = [name for name in folders if not scope.is_tools_own(f"{parent}/{name}", True)]
        yield parent
        yield from (os.path.join(parent, name) for name in files)


def _is_remote(path: str) -> bool:
    _, filesystem, _ = storage.mount_of(os.path.realpath(path), storage.mount_table())
    return bool(REMOTE_FILE_SYSTEMS.match(filesystem))
