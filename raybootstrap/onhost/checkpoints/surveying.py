"""A host's record of whose its protected files are: what it shows before a restore, and what it says after one."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, TypedDict

from raybootstrap.core.checkpoints import names, scope
from raybootstrap.core.checkpoints.authors import Authors
from raybootstrap.core.checkpoints.ownership import Ownership, unowned
from raybootstrap.core.checkpoints.samples import Listing, Stamp, listing_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import read_watch
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses
from raybootstrap.onhost.checkpoints.scanning import written_since
from raybootstrap.onhost.checkpoints.unseen_changes import UnseenChanges, last_seen
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import boot_id
from raybootstrap.onhost.transfer import trees

SURVEY_SECONDS = 3600


class UsersChanges(TypedDict):
    """What somebody else has done since the job was here."""

    # Changed or deleted.
    touched: list[str]
    deleted: list[str]
    # When the job had written those.
    written_at: dict[str, int]
    # The times that they had before, whoever wrote them.
    earlier_times: dict[str, int]
    # The links among them, on a local disk.
    links: list[str]
    # Apart from those, the settings and source that were edited in a `--cwd`: each one's size, time, mode and hash.
    edits: dict[str, tuple[int, int, int, str]]
    # Whether weights have been written, even in a folder that is the job's alone.
    has_later_weights: bool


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
    changes: UsersChanges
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
    ownership, authors, doubtful = folder.ownership(), Authors(), {}
    changes = UsersChanges(
        touched=[], deleted=[], written_at={}, earlier_times={}, links=[], edits={}, has_later_weights=False
    )
    if folder.is_shared_cwd:
        folder.claims.take_in_journals()
    is_open_to_others = ownership and _is_open_to_others(ownership, protected)
    if ownership and (is_open_to_others or ownership["is_shared"]):
        now = folder.scan_afresh(ownership)
        others, missing, written_at = _compare(folder, ownership, now, session.host, protected["job"])
        changes["has_later_weights"] = any(
            names.is_state(name, one.size) for name, one in others.items() if not one.is_folder
        )
        if is_open_to_others:
            earlier = ownership["left"] or {**ownership["before"], **ownership["given"]}
            changes["earlier_times"] = {name: earlier[name][1] for name in others if name in earlier}
            ownership["before"].update(others)
            is_an_edit = _edits_in(folder, protected["is_borrowed"], now)
            changes["touched"] = [name for name in [*others, *missing] if not is_an_edit(name)]
            changes["deleted"], changes["written_at"] = missing, written_at
            changes["links"] = [name for name, one in others.items() if one.target and not ownership["is_shared"]]
            changes["edits"] = _described(folder, {name: one for name, one in others.items() if is_an_edit(name)})
        if protected["is_borrowed"] and not folder.is_shared_cwd:
            written = folder.written(listing_of(ownership["before"]), now)
            authors = _settle_authors(folder, JobProcesses(protected["job"], session.host), written, others)
            if authors.record["other_job"]:
                doubtful = authors.doubtful_weights(written)
                changes["touched"] = list(filter(authors.is_own, changes["touched"]))
    return Survey(
        path=folder.path(folder.top),
        store=str(folder.store.folder),
        snapshots=folder.store.manifest_ids(),
        ownership=ownership,
        has_rebooted=bool(ownership and not ownership["is_shared"] and ownership["boot_id"] != boot_id()),
        has_watched=bool(ownership and folder.deletion_mark(ownership).exists()),
        unseen_seconds=time.time() - last_seen(folder) if ownership else 0,
        changes=changes,
        other_job=authors.record["other_job"],
        doubtful=doubtful,
        others_weights=authors.others_weights(),
        is_remote=storage.is_remote(str(folder.nearest_folder)),
        claims=list(folder.claims.read()) if folder.is_shared_cwd else None,
    )


def _is_open_to_others(ownership: Ownership, protected: Protected) -> bool:
    """In the job's own folder, all that changes between two of its attempts is its doing."""
    is_named_share = ownership["is_shared"] and protected["path"] != "."
    return protected["is_borrowed"] or is_named_share or ownership["job"] != protected["job"]


def _compare(
    folder: ProtectedFolder, ownership: Ownership, now: Listing, host: str, job: str
) -> tuple[Listing, list[str], dict[str, int]]:
    """Returns what others have written and deleted since the job was here, and when the job had written those."""
    if ownership["left"] is None:
        unseen = UnseenChanges(folder, ownership, now, is_restart=ownership["job"] == job)
        return unseen.written, unseen.deleted(host), unseen.written_at()
    left = listing_of(ownership["left"])
    # With another `--checkpoints`, a scan lists other names.
    others, missing = written_since(left, now), [name for name in left if name not in now and not folder.stamp(name)]
    own = folder.written(
        listing_of(ownership["before"]), {name: left[name] for name in [*others, *missing] if name in left}
    )
    return others, missing, {name: stamp.mtime_ns for name, stamp in own.items()}


def _edits_in(folder: ProtectedFolder, is_borrowed: bool, now: Listing) -> Callable[[str], bool]:
    """Returns a test for the files of a `--cwd` whose change makes no new checkpoint."""

    def is_an_edit(name: str) -> bool:
        if not folder.is_shared_cwd:
            return is_borrowed and name.endswith(scope.EDITED_ENDINGS)
        # Other jobs may add to the same results.
        stamp = now.get(name, Stamp(0))
        return not (stamp.target or names.is_state(name, stamp.size) or names.is_pointer(name))

    return is_an_edit


@operation(SURVEY_SECONDS, is_long=True)
def begin(
    session: Session,
    *,
    protected: Protected,
    order: list[int],
    since: list[int],
    before: dict[str, Any],
    given: dict[str, Any],
    replicas: dict[str, list[Any]],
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
        replicas=replicas,
    )
    folder.store_ownership(record)
    read_watch.forget(session, protected)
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
        alone_until = last_seen(folder) * 1e9 if other_job else math.inf
        authors.claim(name for name, stamp in written.items() if not stamp.is_folder and stamp.mtime_ns <= alone_until)
    authors.see(other_job or (authors.record["other_job"] if authors.record["is_there"] else None))
    authors.disclaim(name for name, stamp in others.items() if not stamp.is_folder)
    folder.store_authors(authors)
    return authors


def _described(folder: ProtectedFolder, others: Listing) -> dict[str, tuple[int, int, int, str]]:
    edits = {}
    for name, stamp in others.items():
        if not stamp.is_folder and not stamp.target:
            with ignoring(FileNotFoundError, PermissionError, because="it is then no version of the job's file"):
                edits[name] = (stamp.size, stamp.mtime_ns, stamp.mode, trees.digest(folder.path(name)))
    return edits
