"""Finds what a job has left in this home that was never fetched, for `clean`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, NamedTuple, TypedDict

from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.onhost.jobs.artifacts import is_as_submitted
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import fetch_records, job_files, legacy_copies, log_segments
from raybootstrap.onhost.store.fetch_records import FileVersion, portable
from raybootstrap.onhost.store.snapshot_store import SnapshotStore, path_of
from raybootstrap.onhost.system.files import list_dir
from raybootstrap.onhost.transfer import trees
from raybootstrap.onhost.transfer.operations import in_home

SECONDS = 3600
# What raybootstrap itself puts beside `work`, besides the log.
OUR_NAMES = re.compile(
    r"files|work|set-aside|snapshots|copies|fetched|(job|state|stop|restaging)\.json|\.raybootstrap-.+"
)
# What one of those is called while it is written.
DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}")


class JobPaths(TypedDict):
    cwd: str | None
    checkpoints: str | None


class Spare(NamedTuple):
    """A copy, or a file that was set aside. Another host may have sent the file that it stands for."""

    original: FileVersion
    # A whole save can only be replaced by itself, since a later write of it may have been cut short.
    is_save: bool


class Unfetched(TypedDict):
    # The name of one such file in the job's folder. It is empty if there is none.
    example: str
    has_folder: bool
    spares: list[Spare]


@operation(SECONDS, is_long=True)
def find(session: Session, *, jobs: dict[str, JobPaths]) -> dict[str, Unfetched]:
    return {job: _of_job(session.cluster, job, paths) for job, paths in jobs.items()}


@operation(SECONDS, is_long=True)
def replaced(session: Session, *, spares: dict[str, list[Spare]]) -> dict[str, list[int]]:
    """Lists, for each job, the positions of the spares that a fetch from this host has made needless."""
    found = {}
    for job, own in spares.items():
        fetched = fetch_records.read(session.cluster, job)
        newest = {file.path: file.mtime_ns for file in sorted(fetched, key=lambda file: file.mtime_ns)}
        rows = ((FileVersion(*original), is_save) for original, is_save in own)
        found[job] = [
            position
            for position, (file, is_save) in enumerate(rows)
            if file in fetched or (not is_save and newest.get(file.path, -1) >= file.mtime_ns)
        ]
    return found


def is_ours(name: str) -> bool:
    """Whether raybootstrap, and not the job, made an entry of this name beside `work`."""
    if draft := DRAFT.fullmatch(name):
        name = draft[1]
    return bool(OUR_NAMES.fullmatch(name) or log_segments.PART.fullmatch(name))


def _of_job(cluster: str, job: str, paths: JobPaths) -> Unfetched:
    job_dir, fetched = job_files.job_dir(cluster, job), fetch_records.read(cluster, job)
    folder = str(in_home(paths["cwd"]) if paths["cwd"] else job_dir / "work")
    work, start = trees.scan(job_dir / "work", without=["__pycache__"]), portable(job_dir / "work")
    # What can't be read may be anything.
    names = [name for name, _ in work.failed]
    for entry in work.entries:
        is_fetched = FileVersion(f"{start}/{entry.name}", entry.size, entry.mtime_ns) in fetched
        if entry.kind == "file" and not is_fetched and not is_as_submitted(entry, f"{job_dir}/files/{entry.name}"):
            names.append(entry.name)
    names += _written_beside(job_dir, fetched)
    set_aside = trees.scan(job_dir / "set-aside")
    names += (f"../set-aside/{name}" for name, _ in set_aside.failed)
    top = paths["checkpoints"] or "."
    spares = [
        *_set_aside(set_aside, fetched, folder, top),
        *_snapshot_copies(cluster, job, folder, top),
        *_legacy_copies(cluster, job, path_of(folder, top, top)),
    ]
    return Unfetched(example=min(names, default=""), has_folder=Path(folder).is_dir(), spares=spares)


def _written_beside(job_dir: Path, fetched: set[FileVersion]) -> Iterator[str]:
    """Lists the unfetched files of a script that saves to a path such as `../outputs`."""
    for tree in (trees.scan(job_dir, name) for name in list_dir(job_dir) if not is_ours(name)):
        yield from (f"../{name}" for name, _ in tree.failed)
        for entry in (entry for entry in tree.entries if entry.kind == "file"):
            if FileVersion(portable(tree.path(entry.name)), entry.size, entry.mtime_ns) not in fetched:
                yield f"../{entry.name}"


def _set_aside(tree: trees.Tree, fetched: set[FileVersion], folder: str, top: str) -> Iterator[Spare]:
    """Yields the unfetched files that were set aside. Each restart has a folder, where they keep their old names."""
    for entry in (entry for entry in tree.entries if entry.kind == "file"):
        if FileVersion(portable(tree.path(entry.name)), entry.size, entry.mtime_ns) not in fetched:
            original = portable(path_of(folder, entry.name.partition("/")[2] or entry.name, top))
            yield Spare(FileVersion(original, entry.size, entry.mtime_ns), is_save=False)


def _snapshot_copies(cluster: str, job: str, folder: str, top: str) -> Iterator[Spare]:
    """Yields the newest snapshot's files, if there are copies here. Fetching those supersedes all copies."""
    store = SnapshotStore(cluster, job)
    manifests = list(store.manifests())
    if any(store.copy_of(file) for manifest in manifests for file in manifest.files):
        files = (file for file in manifests[0].files if file.role == "save" or store.copy_of(file))
        yield from (_as_spare(file, folder, top) for file in files if not file.target)


def _legacy_copies(cluster: str, job: str, protected: str) -> Iterator[Spare]:
    parts = legacy_copies.parts(cluster, job)
    parts.sort(key=lambda part: (part["version"]["attempt"], part["version"]["serial"]))
    newest = {part["version"]["entry"]: part["version"]["id"] for part in parts}
    for part in (part for part in parts if part["version"]["id"] in newest.values()):
        yield from (_as_spare(file, protected, ".") for file in part["files"] if not file.target)


def _as_spare(file: SavedFile, start: str, top: str) -> Spare:
    path = portable(path_of(start, file.name, top))
    return Spare(FileVersion(path, file.size, file.mtime_ns), is_save=not file.has_its_own_pace)
