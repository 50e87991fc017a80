"""For `resubmit --in-place` after a job that has no snapshots: takes its files as they lie for the first."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any, Mapping, NamedTuple, Sequence, TypedDict

from raybootstrap.core.checkpoints import drivers, left_files, names
from raybootstrap.core.checkpoints.left_files import LeftOnHost
from raybootstrap.core.checkpoints.ownership import Ownership, unchanged_replicas, unowned
from raybootstrap.core.checkpoints.samples import Listing, listing_of
from raybootstrap.core.checkpoints.save_names import with_parents
from raybootstrap.core.checkpoints.snapshots import Manifest, order_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import signs
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.surveying import SURVEY_SECONDS, Survey
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import boot_id


class Predecessor(NamedTuple):
    """An earlier job that has succeeded, or that took no snapshots."""

    # Of its last attempt.
    order: tuple[int, ...]
    hosts: Sequence[str]
    ranks: int
    # In a folder that is the job's alone: the time since which all was written by it. Otherwise None.
    began: float | None
    has_succeeded: bool
    # Where a driver's tasks may have run.
    staged_on: Sequence[str] = ()

    @property
    def last_void_order(self) -> tuple[int, ...]:
        """A host that was away at its end may still have its snapshots."""
        return (*self.order, sys.maxsize - 1)


class Absences(NamedTuple):
    awaited: list[str]
    # Nothing says where a driver with no snapshots has saved, and any host of a large cluster may be down.
    passed_over: list[str]


class Left(TypedDict):
    ownership: Ownership | None
    written: dict[str, Any]
    replicas: dict[str, str]
    torn: list[str]
    pointers: dict[str, str]


def is_due(predecessor: Predecessor, surveys: Mapping[str, Survey]) -> bool:
    """Whether no later attempt has taken its files over."""
    attempts = (tuple(record["order"]) for survey in surveys.values() if (record := survey["ownership"]))
    snapshots = (order_of(snapshot) for survey in surveys.values() for snapshot in survey["snapshots"])
    return max([*attempts, *snapshots], default=()) <= predecessor.last_void_order


def absences(holders: Holders, surveys: Mapping[str, Survey], predecessor: Predecessor, is_driver: bool) -> Absences:
    """Finds the hosts that are away, and may have files of its last save."""
    away = [host for host in (predecessor.staged_on if is_driver else predecessor.hosts) if host not in surveys]
    if not away or holders.is_on_shared_storage:
        return Absences([], [])
    last = _last_manifest(holders, surveys)
    if last.order[:-1] == predecessor.order:
        # A driver that has lost a host keeps its whole snapshot when it succeeds.
        idle = set(away) - drivers.savers(last.files) if is_driver and last.files else last.idle_hosts
        return Absences([host for host in away if host not in idle], [])
    return Absences([], away) if is_driver else Absences(away, [])


def take_over(holders: Holders, surveys: Mapping[str, Survey], predecessor: Predecessor, is_driver: bool) -> bool:
    """Stores that snapshot on the hosts, and adds it to their surveys. Returns whether it has any files.

    Raises CutSave.
    """
    orders = {host: tuple(record["order"]) for host, survey in surveys.items() if (record := survey["ownership"])}
    may_have_written = surveys if is_driver or holders.is_on_shared_storage else predecessor.hosts
    current = [host for host in may_have_written if host in surveys and orders.get(host, ()) in ((), predecessor.order)]
    # Of hosts that share a folder, one speaks for all.
    speakers = {holders.group_of(host)[0]: host for host in reversed(current)}.values()
    may_be_cut = not predecessor.has_succeeded
    answers = holders.hosts.call_each(
        speakers, list_left, protected=holders.protected, began=predecessor.began, may_be_cut=may_be_cut
    )
    left = {}
    for host, answer in answers.or_raise().items():
        survey, written = surveys[host], listing_of(answer["written"])
        if (record := survey["ownership"]) and record["left"] is None and holders.protected["is_borrowed"]:
            written = {name: written[name] for name in written.keys() - {*survey["changes"]["touched"]}}
        left[host] = LeftOnHost(written, answer["replicas"], answer["torn"], answer["pointers"])
        for member in surveys.keys() & set(holders.group_of(host)):
            # Its files have no hashes, and must be trusted as they would be without raybootstrap.
            surveys[member].update({"ownership": record or answer["ownership"], "has_rebooted": False})
    hosts = list(dict.fromkeys([*predecessor.hosts, *left]))
    known = replace(_last_manifest(holders, surveys), order=(*predecessor.order, sys.maxsize), hosts=hosts)
    lead = "" if is_driver else predecessor.hosts[0]
    manifest = left_files.manifest_of(left, replace(known, idle_hosts=[]), predecessor.ranks, lead, may_be_cut)
    if may_be_cut:
        _spare_last_copies(surveys, manifest)
    if manifest.files:
        holders.hosts.each(surveys, lambda host: holders.send_manifest(host, manifest)).or_raise()
        for survey in surveys.values():
            survey["snapshots"].insert(0, manifest.id)
    return bool(manifest.files)


def _spare_last_copies(surveys: Mapping[str, Survey], manifest: Manifest) -> None:
    """Has a restore set aside, and not delete, what an earlier one gave to a host and its writer no longer has."""
    kept = {file.name for file in manifest.files}
    for record in filter(None, (survey["ownership"] for survey in surveys.values())):
        record["given"] = {name: row for name, row in record["given"].items() if name in kept}


def _last_manifest(holders: Holders, surveys: Mapping[str, Survey]) -> Manifest:
    """A job that succeeds leaves one with its habits."""
    stored = [(order_of(snapshot), host, snapshot) for host in surveys for snapshot in surveys[host]["snapshots"]]
    found = (holders.read_manifest(host, snapshot) for _, host, snapshot in sorted(stored, reverse=True))
    return next(filter(None, found), Manifest((), 0, [], []))


@operation(SURVEY_SECONDS, is_long=True)
def list_left(session: Session, *, protected: Protected, began: float | None, may_be_cut: bool) -> Left:
    folder = ProtectedFolder(session, protected)
    ownership = folder.ownership()
    if not ownership and began is not None:
        ownership = unowned(protected["job"], dict(_from_before(began, folder)), boot_id())
        folder.store_ownership(ownership)
    if not ownership:
        return Left(ownership=None, written={}, replicas={}, torn=[], pointers={})
    before = listing_of(ownership["before"])
    listing = folder.scan(before) if ownership["left"] is None else listing_of(ownership["left"])
    written = folder.authors().without_others(folder.written(before, listing))
    replicas = unchanged_replicas(ownership, written)
    files = (name for name, stamp in written.items() if not stamp.is_folder and not names.is_log(name))
    torn = [name for name in files if signs.is_whole(folder.path(name)) is False] if may_be_cut else []
    pointers = signs.read_pointers(folder.path, written)
    return Left(ownership=ownership, written=dict(written), replicas=replicas, torn=torn, pointers=pointers)


def _from_before(began: float, folder: ProtectedFolder) -> Listing:
    """A listing has no times for folders. One that the job made must go with its files, or a script may pick it."""
    listing = folder.scan()
    earlier = {name: stamp for name, stamp in listing.items() if not stamp.is_folder and stamp.mtime_ns < began * 1e9}
    parents = {parent for name in earlier for parent in with_parents(name)[:-1]}
    for name in (name for name, stamp in listing.items() if stamp.is_folder):
        with ignoring(FileNotFoundError, because="it has just been deleted"):
            if name in parents or os.stat(folder.path(name)).st_mtime < began:
                earlier[name] = listing[name]
    return earlier
