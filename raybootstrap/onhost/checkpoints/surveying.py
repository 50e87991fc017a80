"""A host's record of whose its protected files are: what it shows before a restore, and what it says after one."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any, TypedDict

from raybootstrap.core.checkpoints import names, scope
from raybootstrap.core.checkpoints.authors import Authors
from raybootstrap.core.checkpoints.ownership import Ownership, unowned
from raybootstrap.core.checkpoints.samples import Listing, Stamp, listing_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses
from raybootstrap.onhost.checkpoints.scanning import written_since
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import boot_id
from raybootstrap.onhost.transfer import trees

SURVEY_SECONDS = 3600
# A job that was last seen on a host may have written there for so much longer.
UNSEEN_SECONDS = 150


class Survey(TypedDict):
    # Where the job writes.
    path: str
    # Where its snapshots are kept.
    store: str
    # The newest first.
    snapshots: list[str]
    ownership: Ownership | None
    has_rebooted: bool
    # Whether it has watched the job's files in that attempt, and how long ago the job was last known to be at work.
    has_watched: bool
    unseen_seconds: float
    # What somebody else has changed or deleted since the job was here.
    touched: list[str]
    deleted: list[str]
    # Whether weights have been written since then, even in a folder that is the job's alone.
    has_later_weights: bool
    # Apart from those, the settings and source that were edited in a `--cwd`: each one's size, time, mode and hash.
    edits: dict[str, tuple[int, int, int, str]]
    # Another job that has run in its folder, and the weights that may be either's.
    other_job: str
    doubtful: dict[str, Stamp | None]
    others_weights: list[str]
    # Whether it is on a network's file system. If only the job's claims count in a `--cwd`, these are they.
    is_remote: bool
    claims: list[str] | None


@operation(SURVEY_SECONDS, is_long=True)
def survey(session: Session, *, protected: Protected) -> Survey:
    folder = ProtectedFolder(session, protected)
    ownership, touched, edits, authors, doubtful = folder.ownership(), [], {}, Authors(), {}
    if folder.is_shared_cwd:
        folder.claims.take_in_journals()
    needs_scan = ownership and (protected["is_borrowed"] or ownership["job"] != protected["job"])
    now = folder.scan_afresh(ownership) if ownership and (needs_scan or ownership["is_shared"]) else {}
    others = _written_by_others(folder, ownership, now) if ownership and now else {}
    missing: list[str] = []
    if ownership and needs_scan:
        missing = [name for name in ownership["left"] or () if name not in now]
        if ownership["job"] != protected["job"] and ownership["left"] is None:
            missing = _deleted_by_others(folder, ownership, session.host)
        touched = [*others, *missing]
        ownership["before"].update(others)
        if folder.is_shared_cwd:
            # Other jobs may add to the same results, which makes no new checkpoint.
            edits = _edits(folder, {name: one for name, one in others.items() if not names.is_state(name, one.size)})
            touched = [name for name in touched if names.is_state(name, now.get(name, Stamp(0)).size)]
        elif protected["is_borrowed"]:
            edits = _edits(folder, {name: one for name, one in others.items() if name.endswith(scope.EDITED_ENDINGS)})
            # Changing or deleting one of those makes no new checkpoint.
            touched = [name for name in touched if not name.endswith(scope.EDITED_ENDINGS)]
            written = folder.written(listing_of(ownership["before"]), now)
            authors = _settle_authors(folder, JobProcesses(protected["job"], session.host), written, others)
            doubtful = authors.doubtful_weights(written) if authors.record["other_job"] else {}
            touched = [name for name in touched if not authors.record["other_job"] or authors.is_own(name)]
    return Survey(
        path=folder.path(folder.top),
        store=str(folder.store.folder),
        snapshots=folder.store.manifest_ids(),
        ownership=ownership,
        has_rebooted=bool(ownership and not ownership["is_shared"] and ownership["boot_id"] != boot_id()),
        has_watched=bool(ownership and folder.deletion_mark(ownership).exists()),
        unseen_seconds=time.time() - _last_seen(folder) if ownership else 0,
        touched=touched,
        deleted=missing,
        has_later_weights=any(names.is_state(name, one.size) and not one.is_folder for name, one in others.items()),
        edits=edits,
        other_job=authors.record["other_job"],
        doubtful=doubtful,
        others_weights=authors.others_weights(),
        is_remote=storage.is_remote(str(folder.nearest_folder)),
        claims=list(folder.claims.read()) if folder.is_shared_cwd else None,
    )


@operation(SURVEY_SECONDS, is_long=True)
def begin(
    session: Session,
    *,
    protected: Protected,
    order: list[int],
    since: list[int],
    before: dict[str, Any],
    given: dict[str, Any],
    is_shared: bool,
) -> dict[str, Any]:
    """Records whose the files are as an attempt begins. Returns those that are the job's."""
    folder = ProtectedFolder(session, protected)
    record = Ownership(
        order=order,
        since=since,
        job=protected["job"],
        boot_id=boot_id(),
        is_shared=is_shared,
        before=before,
        given=given,
        left=None,
    )
    folder.store_ownership(record)
    if is_shared:
        folder.store.shared_copies.place_in(folder.beside, protected["owner"])
    if folder.is_shared_cwd:
        folder.claims.begin_journal()
        folder.claims.take_in_journals()
    if protected["is_borrowed"]:
        folder.claims.add(given)
    earlier = listing_of(before)
    return folder.authors().without_others(folder.written(earlier, folder.scan(earlier)))


@operation(SURVEY_SECONDS, is_long=True)
def disown(session: Session, *, protected: Protected) -> Ownership:
    """Records that nothing here is the job's so far, and so that none of it may be touched."""
    folder = ProtectedFolder(session, protected)
    record = unowned(protected["job"], dict(folder.first_scan()), boot_id())
    folder.store_ownership(record)
    return record


def _settle_authors(folder: ProtectedFolder, processes: JobProcesses, written: Listing, others: Listing) -> Authors:
    """Records whose the files are, since other jobs may write on during the restore."""
    authors = folder.authors()
    processes.refresh()
    other_job = min(processes.other_jobs_in(folder.base), default=None)
    if not other_job and not authors.record["other_job"]:
        return authors
    if not authors.record["is_there"]:
        # The job was alone when it was last seen here, and if it is now, then it has been all along.
        alone_until = _last_seen(folder) * 1e9 if other_job else math.inf
        authors.claim(name for name, stamp in written.items() if not stamp.is_folder and stamp.mtime_ns <= alone_until)
    authors.see(other_job or (authors.record["other_job"] if authors.record["is_there"] else None))
    authors.disclaim(name for name, stamp in others.items() if not stamp.is_folder)
    folder.store_authors(authors)
    return authors


def _written_by_others(folder: ProtectedFolder, ownership: Ownership, now: Listing) -> Listing:
    if ownership["left"] is not None:
        return written_since(listing_of(ownership["left"]), now)
    last_seen = _last_seen(folder) + UNSEEN_SECONDS
    unknown = written_since(listing_of(ownership["before"]), now)
    return {name: stamp for name, stamp in unknown.items() if stamp.mtime_ns > last_seen * 1e9}


def _deleted_by_others(folder: ProtectedFolder, ownership: Ownership, host: str) -> list[str]:
    """Lists what is missing of the newest snapshot after a host was lost, unless the job may have deleted it."""
    mark, store = folder.deletion_mark(ownership), folder.store
    newest = next(store.manifests(), None)
    if not newest or not mark.exists() or mark.stat().st_mtime >= store.stored_at(newest.id):
        return []
    # A snapshot that the attempt resumed from may name other writers, whose files this host was given.
    has_all = ownership["is_shared"] or newest.order <= (*ownership["order"], 0)
    own = (file.name for file in newest.files if not file.has_its_own_pace and (has_all or file.writer == host))
    return [name for name in own if not folder.stamp(name) and _was_deleted_later(folder, name)]


def _was_deleted_later(folder: ProtectedFolder, name: str) -> bool:
    """Whether its folder has changed since even a host that was cut off could have deleted it."""
    parent = next(path for path in Path(folder.path(name)).parents if path.is_dir())
    return parent.stat().st_mtime > _last_seen(folder) + UNSEEN_SECONDS


def _last_seen(folder: ProtectedFolder) -> float:
    return max(path.stat().st_mtime for path in folder.record_path.parent.glob("*.json"))


def _edits(folder: ProtectedFolder, others: Listing) -> dict[str, tuple[int, int, int, str]]:
    edits = {}
    for name, stamp in others.items():
        if not stamp.is_folder and not stamp.target:
            with ignoring(FileNotFoundError, PermissionError, because="it is then no version of the job's file"):
                edits[name] = (stamp.size, stamp.mtime_ns, stamp.mode, trees.digest(folder.path(name)))
    return edits
