"""Takes a host that joins while a driver runs into the job's snapshots."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple, Sequence, TypedDict

from raybootstrap.core.checkpoints.ownership import Ownership, unowned
from raybootstrap.core.checkpoints.samples import Listing, listing_of
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.onhost.checkpoints import surveying
from raybootstrap.onhost.checkpoints.clearing import Clearing
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.scanning import is_same
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.transfer import sharing


class Earlier(TypedDict):
    folder: str
    # The protected files that were here before the attempt's actors could be.
    listing: dict[str, Any]


class Newcomer(NamedTuple):
    host: str
    folder: str
    # The first of the hosts that share its protected folder, which may be itself.
    writer: str
    # The job's files there that this attempt did not write.
    listing: Listing


def prepare(
    holders: Holders, host: str, order: tuple[int, ...], attempt_seconds: float, newest: Sequence[SavedFile]
) -> Newcomer:
    """Records on the host whose its files are. `newest` has those of the job's newest snapshot. Raises Failure."""
    hosts, protected = holders.hosts, holders.protected
    earlier = hosts.call(host, list_earlier, protected=protected, attempt_seconds=attempt_seconds)
    writer, ownership = _find_writer(holders, host)
    if ownership and writer == host:
        # A host that comes back may have the shards of a cut save, which an actor would load with the others'.
        vouched = {(file.name, file.size, file.mtime_ns) for file in newest}
        staying = [name for name, stamp in earlier["listing"].items() if (name, *stamp[:2]) in vouched]
        hosts.call(
            host, clear_earlier, protected=protected, earlier=earlier["listing"], staying=staying, ownership=ownership
        )
    written = _begin(holders, host, order, ownership or unowned(protected["job"], earlier["listing"]), writer != host)
    leftovers = {name: stamp for name, stamp in earlier["listing"].items() if name in written}
    return Newcomer(host, earlier["folder"], writer, listing_of(leftovers))


def prepare_holder(holders: Holders, host: str, order: tuple[int, ...]) -> str:
    """For a host that will only take copies. Returns the first of the hosts that share its folder. Raises Failure."""
    writer, ownership = _find_writer(holders, host)
    if ownership and writer != host:
        _begin(holders, host, order, ownership, is_shared=True)
    return writer


def _begin(holders: Holders, host: str, order: tuple[int, ...], earlier: Ownership, is_shared: bool) -> dict[str, Any]:
    return holders.hosts.call(
        host,
        surveying.begin,
        protected=holders.protected,
        order=list(order),
        since=earlier["since"],
        before=earlier["before"],
        given=earlier["given"],
        replicas=earlier["replicas"],
        is_shared=is_shared,
    )


def _find_writer(holders: Holders, host: str) -> tuple[str, Ownership | None]:
    """Returns the first of the hosts that share this one's folder, and its record of whose the files there are."""
    known = [writer for writer in holders.writers if writer in holders.answering]
    surveys = holders.hosts.call_each([*known, host], surveying.survey, protected=holders.protected).or_raise()
    groups, troubles = sharing.groups(holders.hosts, {name: survey["path"] for name, survey in surveys.items()})
    if unreachable := [trouble for trouble in troubles if trouble.code == "host-unreachable"]:
        raise Failure(*unreachable)
    writer = next((group[0] for group in groups if host in group), host)
    return writer, surveys[writer]["ownership"]


@operation(surveying.SURVEY_SECONDS, is_long=True)
def list_earlier(session: Session, *, protected: Protected, attempt_seconds: float) -> Earlier:
    """Lists the files that were here before the attempt could write. No actor starts before the job is staged."""
    folder = ProtectedFolder(session, protected)
    staged = job_files.private_dir(node_state.require(session), protected["job"]) / "staged.json"
    since = max(staged.stat().st_mtime, time.time() - attempt_seconds)
    listing = {}
    for name, stamp in folder.scan().items():
        with ignoring(FileNotFoundError, because="the job has deleted it"):
            # A shipped file has the time that it had on another machine, so the time of its inode decides.
            if os.lstat(folder.path(name)).st_ctime <= since:
                listing[name] = stamp
    return Earlier(folder=folder.base, listing=listing)


@operation(surveying.SURVEY_SECONDS, is_long=True)
def clear_earlier(
    session: Session, *, protected: Protected, earlier: dict[str, Any], staying: list[str], ownership: Ownership
) -> None:
    """Sets aside what earlier attempts left. Actors may already run here, so what has changed since stays."""
    folder, before, old = ProtectedFolder(session, protected), listing_of(ownership["before"]), listing_of(earlier)
    written = folder.written(before, folder.scan(before))
    changed = [name for name, stamp in written.items() if name not in old or not is_same(old[name], stamp)]
    clearing = Clearing(session, protected, folder, before, listing_of(ownership["given"]))
    clearing.clear(written, {*staying, *changed}, notes_ahead={}, read=())
