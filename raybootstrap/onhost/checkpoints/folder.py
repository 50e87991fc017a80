"""The folder or file that a job's snapshots protect on this host, and the record of whose its files are."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from raybootstrap.core.checkpoints.authors import Authors, AuthorsRecord
from raybootstrap.core.checkpoints.ownership import Ownership, latest
from raybootstrap.core.checkpoints.samples import Listing, listing_of
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobSpec
from raybootstrap.onhost.checkpoints.scanning import ScannedFolder
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.system.files import FORMAT, list_dir, read_record, write_private
from raybootstrap.onhost.system.refusal import Refusal


class Protected(TypedDict):
    job: str
    # The job in whose folder the snapshots are kept.
    owner: str
    # From the job's folder.
    path: str
    # True for `--cwd` with no `--checkpoints`: others may write there too.
    is_borrowed: bool


def protected_by(spec: JobSpec) -> Protected:
    return Protected(
        job=spec.id, owner=spec.continues or spec.id, path=spec.checkpoints or ".", is_borrowed=spec.borrows_its_folder
    )


class ProtectedFolder(ScannedFolder):
    def __init__(self, session: Session, protected: Protected) -> None:
        self.store = SnapshotStore(session.cluster, protected["owner"])
        self.record_path = self.store.folder / "hosts" / f"{quote(session.host, safe='')}.json"
        self._authors_path = self.store.folder / "authors" / self.record_path.name
        base = job_files.staged(node_state.require(session), protected["job"]).folder
        super().__init__(base, protected["path"], protected["is_borrowed"], Claims(self.store, session.host, base))

    @property
    def beside(self) -> Path:
        """A folder on the disk that the job saves to, for hidden folders of ours.

        It is not one that was named with `--checkpoints`, where a script may take each entry for a save.
        """
        top, job_dir = Path(self.path(self.top)).resolve(), self.store.folder.parent
        if job_dir.resolve() in top.parents:
            return job_dir
        return top if self.top == "." else top.parent

    def scan_afresh(self, ownership: Ownership) -> Listing:
        """Scans between two attempts, with all that other hosts have claimed and written."""
        before = listing_of(ownership["before"])
        if self.is_shared_cwd:
            self.claims.take_in_journals()
            # The record may be another host's, from after the journals were deleted.
            left = listing_of(ownership["left"] or {})
            self.claims.add(name + "/" * stamp.is_folder for name, stamp in left.items())
        # An NFS client keeps a file's size and time for up to a minute, unless the file is opened.
        for name, stamp in self.scan(before).items() if ownership["is_shared"] else ():
            if not stamp.target:
                with ignoring(OSError, because="it has been deleted"):
                    os.close(os.open(self.path(name), os.O_RDONLY | os.O_NONBLOCK))
        return self.scan(before)

    def ownership(self) -> Ownership | None:
        """Reads which files here are the job's. Hosts that share home and folder go by their latest record."""
        records = []
        for path in (self.record_path.with_name(name) for name in list_dir(self.record_path.parent) if name[0] != "."):
            with ignoring(Refusal, because="the files here then count as the user's, and are left alone"):
                record = read_record(path, Ownership, lambda stored: {"replicas": {}, **stored})
                records += [record] if record and (path == self.record_path or record["is_shared"]) else []
        return latest(records) if records else None

    def store_ownership(self, record: Ownership) -> None:
        write_private(self.record_path, json.dumps({**record, "format": FORMAT}))

    def note_presence(self) -> None:
        """Records that the job may still be writing here."""
        with ignoring(OSError, because="later files then only count as somebody else's"):
            os.utime(self.record_path)

    def deletion_mark(self, ownership: Ownership) -> Path:
        """Returns the file whose time is when this attempt was last seen to delete weights."""
        return self.store.folder / "deletions" / "-".join(map(str, ownership["order"]))

    def authors(self) -> Authors:
        """Reads which files here are other jobs'. Raises Refusal if that record is damaged."""
        return Authors(read_record(self._authors_path, AuthorsRecord))

    def store_authors(self, authors: Authors) -> None:
        write_private(self._authors_path, json.dumps({**authors.record, "format": FORMAT}))
