"""Looks for checkpoints that a job writes to this host's own disk, outside what its snapshots protect."""

from __future__ import annotations

import itertools
import os
import re
import time
from typing import Container, Iterable, Iterator

from raybootstrap.core.checkpoints import names, scope
from raybootstrap.core.checkpoints.authors import series_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.folder import Protected
from raybootstrap.onhost.checkpoints.sampling import Sampler, sampler_of
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import list_dir

MOST_FILES_A_FOLDER = 2000
# Memory, packages, compiled kernels, Ray's own files, and what SageMaker uploads by itself.
NO_CHECKPOINTS = re.compile(
    r"^/(dev|proc|sys|run|opt/ml)/|^/memfd:|/site-packages/|triton|torchinductor|\(deleted\)$"
    r"|/session_\d(?!.*/(working_dir_files|artifacts)/)"
)
# Actors run in such a folder if their driver gives `ray.init` a `working_dir`. Ray unpacks the user's files there.
RAYS_WORKING_DIR = "/runtime_resources/working_dir_files/"
UNPACKING_SECONDS = 5
# Ray Train and Ray Tune move their workers to such a folder.
RAYS_RUN_DIR = re.compile(r"/session_\d[^/]*/artifacts/")
HUBS_DOWNLOAD = re.compile(r"cache.*/(hub/|models--)")
# Any other file in a cache may be a download, until it is saved again.
CHECKPOINTS_IN_A_CACHE = re.compile(r"cache.*(ckpt|checkpoint)")


class _CachedWeights:
    def __init__(self) -> None:
        self._first_written: dict[str, int] = {}

    def is_saved_again(self, path: str, mtime_ns: int) -> bool:
        """Whether the file has been written over, or follows one that differs only in its step."""
        is_named_so = _is_in_rays_folder(path) or names.is_named_as_save(names.base_name(path).split(".")[0])
        if not names.WEIGHTS_SUFFIX.search(path) or not is_named_so:
            return False
        first = self._first_written.setdefault(series_of(path), mtime_ns)
        return abs(mtime_ns - first) > UNPACKING_SECONDS * 1e9 * (RAYS_WORKING_DIR in path)


@operation(120, is_long=True)
def find(session: Session, *, protected: Protected, mentioned: list[str], since_seconds: float) -> dict[str, int]:
    """Maps each such file to its inode. `mentioned` has the job's arguments, which may name where it saves."""
    sampler, cached = sampler_of(session, protected), session.state(_CachedWeights)
    own = sampler.written_elsewhere.copy()
    paths = own.union(map(os.path.realpath, _search(sampler, mentioned)))
    weights = dict(_unwatched_weights(sampler, paths, own, since=time.time() - since_seconds))
    sampler.written_elsewhere, open_files = set(weights), sampler.processes.open_for_writing()

    def is_a_save(path: str) -> bool:
        if not _is_in_rays_folder(path) and ("cache" not in path or CHECKPOINTS_IN_A_CACHE.search(path)):
            return True
        return path not in open_files and cached.is_saved_again(path, weights[path].st_mtime_ns)

    return {path: status.st_ino for path, status in weights.items() if is_a_save(path)}


@operation()
def sees(session: Session, *, files: dict[str, int]) -> list[str]:
    """Lists those of another host's files that this one has too, through shared storage."""
    return [path for path, inode in files.items() if os.path.isfile(path) and os.stat(path).st_ino == inode]


def may_be_a_checkpoint(path: str) -> bool:
    return not (scope.is_tools_own(path) or HUBS_DOWNLOAD.search(path) or NO_CHECKPOINTS.search(path))


def _is_in_rays_folder(path: str) -> bool:
    return RAYS_WORKING_DIR in path or bool(RAYS_RUN_DIR.search(path))


def _search(sampler: Sampler, mentioned: list[str]) -> list[str]:
    folder, paths = sampler.folder, (word.rpartition("=")[2] for word in mentioned if "/" in word)
    places = {folder.base, *(folder.path(os.path.expanduser(path)) for path in paths)}
    places.update(cwd for cwd in sampler.processes.working_folders() if _is_in_rays_folder(f"{cwd}/"))
    # A link in the job's folder often leads to where it saves.
    places.update(filter(os.path.islink, map(folder.path, list_dir(folder.base))))
    local = [place for place in places if not storage.is_remote(place)]
    return [path for place in local for path in itertools.islice(_walk(place), MOST_FILES_A_FOLDER)]


def _unwatched_weights(
    sampler: Sampler, paths: Iterable[str], own: Container[str], since: float
) -> Iterator[tuple[str, os.stat_result]]:
    """`own` are the paths that the job was seen to write."""
    top = os.path.realpath(sampler.folder.path(sampler.folder.top))
    for path in filter(may_be_a_checkpoint, paths):
        is_inside = f"{path}/".startswith(f"{top}/")
        if is_inside and sampler.watches(path[len(top) + 1 :]):
            continue
        with ignoring(OSError, because="it has been deleted"):
            if os.path.isfile(path) and (status := os.stat(path)).st_mtime > since:
                # Any other large file in a hidden folder is more likely an editor's or an installer's.
                is_large = status.st_size >= names.LARGE_BYTES and (path in own or not is_inside)
                if (is_large or names.WEIGHTS_SUFFIX.search(path)) and not (
                    names.is_log(path) or storage.is_remote(path)
                ):
                    yield path, status


def _walk(place: str) -> Iterator[str]:
    yield place
    for parent, folders, files in os.walk(place):
        folders[:] = [name for name in folders if not scope.is_tools_own(f"{parent}/{name}")]
        yield parent
        yield from (os.path.join(parent, name) for name in files)
