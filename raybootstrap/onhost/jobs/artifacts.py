"""Reads what a job wrote, and the copies of it, for `fetch`."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Iterable, TypedDict

from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import Entry, FolderLink
from raybootstrap.core.held_copies import Copies
from raybootstrap.core.jobs.folders import owner_of
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.jobs import job_status, job_store
from raybootstrap.onhost.jobs.path_patterns import PathPattern, is_within
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import fetch_records, job_files, legacy_copies, node_state
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.store.fetch_records import FileVersion
from raybootstrap.onhost.store.snapshot_store import SECOND_NS, SnapshotStore, path_of
from raybootstrap.onhost.transfer import sender, trees
from raybootstrap.onhost.transfer.operations import LastTree, in_home, take_over

SECONDS = 3600


class Query(TypedDict):
    job: str
    cwd: str | None
    continues: str | None
    checkpoints: str | None
    # A path or a glob.
    path: str


class Listing(TypedDict):
    """The first three are as in `trees.Tree`."""

    entries: list[Entry]
    skipped: list[tuple[str, str]]
    failed: list[tuple[str, str]]
    # Where the names start.
    base: str
    has_folder: bool
    # The names that are still as they were submitted.
    shipped: list[str]
    # When each file arrived whose time is later than that, and so is by another host's clock.
    arrived_ns: dict[str, int]
    link: FolderLink | None


@operation(120)
def jobs_in_folder(session: Session, *, job: str, first: str) -> list[job_store.JobView]:
    return [job_store.as_view(record) for record in job_status.family(session, job, first)]


@operation()
def clock(session: Session) -> float:
    return time.time()


@operation(SECONDS, is_long=True)
def list_files(session: Session, *, query: Query) -> Listing:
    folder = _folder(session, query)
    pattern = PathPattern(folder, query["path"])
    tree = session.state(LastTree).tree = pattern.scan()
    owner_dir = job_files.job_dir(session.cluster, _owner(session, query))
    submitted = None
    if is_within(tree.folder, str(owner_dir / "work")):
        submitted = os.path.join(owner_dir, "files", os.path.relpath(tree.folder, owner_dir / "work"))
    entries, shipped, arrived_ns = [], [], {}
    for entry in tree.entries:
        if entry.kind != "folder":
            with ignoring(OSError, because="the transfer names a file that has gone"):
                status = os.stat(tree.path(entry.name), follow_symlinks=entry.kind == "file")
                if entry.kind == "link":
                    entry = entry._replace(mtime_ns=status.st_mtime_ns)
                if submitted and is_as_submitted(entry, os.path.join(submitted, entry.name)):
                    shipped.append(entry.name)
                elif entry.mtime_ns > status.st_ctime_ns + SECOND_NS:
                    arrived_ns[entry.name] = status.st_ctime_ns
        entries.append(entry)
    return Listing(
        entries=entries,
        skipped=tree.skipped,
        failed=tree.failed,
        base=tree.folder,
        has_folder=os.path.isdir(folder),
        shipped=shipped,
        arrived_ns=arrived_ns,
        link=pattern.folder_link(),
    )


@operation(SECONDS, is_long=True)
def list_copies(session: Session, *, query: Query, others: list[str]) -> Copies:
    """Lists the snapshots' copies of the selected files. `others` are the hosts that may share this one's folder."""
    folder = _folder(session, query)
    top = query["checkpoints"] or "."
    pattern, protected = PathPattern(folder, query["path"]), path_of(folder, top, top)

    def selected(files: Iterable[SavedFile], start: str) -> list[SavedFile]:
        named = ((pattern.name_of(path_of(start, file.name, top)), file) for file in files)
        return [file._replace(name=name) for name, file in named if name]

    manifests, left_behind, held, legacy = [], [], {}, []
    for job in _keepers(session, query):
        store = SnapshotStore(session.cluster, job)
        for manifest in store.manifests():
            files = selected(manifest.files, folder)
            manifests.append(replace(manifest, files=files).to_json())
            held.update({file.id: path for file in files if (path := store.copy_of(file))})
        for manifest in store.left_behind():
            left_behind.append(replace(manifest, files=selected(manifest.files, folder)).to_json())
        for part in legacy_copies.parts(session.cluster, job):
            part["files"] = selected(part["files"], protected)
            legacy.append(part)
    protects_all = is_within(pattern.root, protected)
    return Copies(
        manifests=manifests,
        left_behind=left_behind,
        held=held,
        legacy=legacy,
        protected="" if protects_all else _name_from(pattern.base, protected),
        protects_all=protects_all,
        shared_with=_sharers(session, query, pattern.root, others),
    )


def _sharers(session: Session, query: Query, path: str, others: list[str]) -> list[str]:
    """Picks the hosts that see the same files at this path as this one does."""
    folder = _folder(session, query)
    if is_within(folder, str(job_files.job_dir(session.cluster, _owner(session, query)))):
        return [host for host in others if node_state.record_path(session.cluster, host).exists()]
    # A link in a shared `--cwd` may lead to each host's own disk.
    is_in_the_cwd = is_within(os.path.realpath(path), os.path.realpath(folder))
    stores = (SnapshotStore(session.cluster, job) for job in _keepers(session, query))
    was_shared = any(Claims(store, session.host, folder).is_folder_shared for store in stores)
    return others if is_in_the_cwd and (was_shared or storage.is_remote(path)) else []


@operation(SECONDS, is_long=True)
def digests(session: Session, *, base: str, paths: list[str]) -> list[str]:
    """Hashes files. The digest is empty for one that can't be read."""
    found = []
    for path in paths:
        digest = ""
        with ignoring(OSError, because="the transfer names it"):
            digest = trees.digest(os.path.join(base, path))
        found.append(digest)
    return found


@operation(600)
def send(session: Session, *, query: Query, copies: dict[str, str]) -> None:
    """Offers the selected files, and `copies`, which maps more names to their paths."""
    # This may be another session than the one that listed them.
    own = session.state(LastTree).tree or PathPattern(_folder(session, query), query["path"]).scan()
    tree = own._replace(entries=[*own.entries, *(Entry(name, "file") for name in copies)], paths=copies)
    take_over(session, lambda wire: sender.serve(wire, tree))


@operation(600)
def record_fetched(session: Session, *, query: Query, base: str, files: list[tuple[str, int, int]]) -> None:
    """Records that these files were fetched. Each is a name, a size and a time."""
    start = fetch_records.portable(base)
    versions = [FileVersion(os.path.join(start, name), size, mtime_ns) for name, size, mtime_ns in files]
    for job in _keepers(session, query):
        # A record must not bring back the folder of a job that `clean` has deleted.
        if job_files.job_dir(session.cluster, job).is_dir():
            fetch_records.add(session.cluster, job, versions)


def is_as_submitted(entry: Entry, original: str) -> bool:
    """Whether a file is unchanged. A job's folder starts as a copy of the submitted files, with their times."""
    try:
        if entry.kind == "link":
            return os.path.islink(original) and os.readlink(original) == entry.target
        status = os.stat(original)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns)


def _name_from(base: str, path: str) -> str | None:
    return os.path.relpath(path, base) if is_within(path, base) else None


def _owner(session: Session, query: Query) -> str:
    return owner_of(session.cluster, query["cwd"]) or query["job"]


def _keepers(session: Session, query: Query) -> list[str]:
    """Lists the jobs under which the files or their copies may be stored."""
    return list(dict.fromkeys([_owner(session, query), query["continues"] or query["job"]]))


def _folder(session: Session, query: Query) -> str:
    cwd = query["cwd"]
    return os.path.normpath(in_home(cwd) if cwd else job_files.job_dir(session.cluster, query["job"]) / "work")
