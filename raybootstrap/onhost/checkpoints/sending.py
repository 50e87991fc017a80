"""A host's part in moving copies: it offers its own, and fetches those of another host."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.file_entries import Entry
from raybootstrap.onhost.checkpoints import disk_room, intake
from raybootstrap.onhost.checkpoints.copies import Rows, files_of, path_of
from raybootstrap.onhost.checkpoints.disk_room import NO_ROOM
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.priority import give_way
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import peers, small_files, trees
from raybootstrap.onhost.transfer.receiver import Receiver
from raybootstrap.onhost.transfer.wire import Sent, Wire


@operation(300, is_long=True)
def offer(session: Session, *, protected: Protected, files: Rows, gives_way: bool) -> peers.Offer:
    if gives_way:
        give_way()
    folder = ProtectedFolder(session, protected)
    paths = {file.id: path for file in files_of(files) if (path := path_of(folder, file, originals=True))}
    entries = [Entry(identity, "file") for identity in paths]
    node = node_state.require(session)
    return peers.offer(trees.Tree("", entries, [], [], paths), node["address"], node_state.key(node), once=True)


@operation(ENDLESS_SECONDS, is_long=True)
def take(
    session: Session,
    *,
    protected: Protected,
    files: Rows,
    source: peers.Offer,
    sender: str,
    save_bytes: int,
    due_bytes: int,
) -> list[str]:
    """Fetches copies from another host. Returns the ids of those that it no longer has as they were saved.

    It refuses unless there is room for `due_bytes`, which counts the batches still to come too.
    """
    give_way()
    folder, wanted = ProtectedFolder(session, protected), files_of(files)
    incoming = intake.fresh_folder(folder, f"{session.host} from {sender}")
    if due_bytes > disk_room.for_copies(folder, save_bytes):
        raise Refusal("its home has no room for copies, beside what the job needs", "Free some space there.", NO_ROOM)
    try:
        spoiled = pull(session, source, wanted, incoming)
        intake.adopt(folder, incoming, [file.id for file in wanted if file.id not in spoiled])
    finally:
        trees.remove(incoming)
    return sorted(spoiled)


def pull(session: Session, source: peers.Offer, files: Sequence[SavedFile], to: Path) -> set[str]:
    """Fetches them under their ids. Returns those that the sender lacks, or has in another state."""
    by_id = {file.id: file for file in files}

    def is_expected(entry: Entry, sent: Sent) -> bool:
        file = by_id[entry.name]
        return sent.sha256 == file.sha256 if file.sha256 else sent.mtime_ns == file.mtime_ns

    def talk(wire: Wire) -> set[str]:
        entries = [Entry(file.id, "file", file.size, file.mtime_ns, file.mode) for file in files]
        rest = small_files.take(wire, to, entries, {file.id: file.sha256 for file in files})
        receiver = Receiver(wire, to, is_expected=is_expected)
        report = receiver.take(rest)
        receiver.finish()
        return {name for name, _ in report["failed"]}

    return peers.pull(source, node_state.key(node_state.require(session)), talk)
