"""In a restore: what a user's changes to the job's files mean for its snapshots."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Iterator, Mapping

from raybootstrap.core.checkpoints import footprint, resuming
from raybootstrap.core.checkpoints.amendments import Amendment
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.wording import some_of
from raybootstrap.onhost.checkpoints.copies import files_of
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.surveying import Survey
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.transfer import trees


def with_edits(manifest: Manifest, surveys: Mapping[str, Survey]) -> Manifest:
    """Puts the user's edit of one of its settings or source files in place of the job's version.

    If the host of the edit wrote a file of that name, the edit is of that one alone.
    """
    files = manifest.files
    for host, survey in surveys.items():
        edits, ownership = survey["edits"], survey["ownership"]
        # On a host that the job had left before this snapshot, the edit is of an earlier version.
        if not edits or not ownership or tuple(ownership["order"]) < manifest.order[:-1]:
            continue
        own = {file.name for file in manifest.files if file.writer == host}
        files = [
            resuming.as_edited(file, *edits[file.name])
            if file.name in edits and (file.writer == host or file.name not in own)
            else file
            for file in files
        ]
    return manifest if files is manifest.files else replace(manifest, files=files)


def with_logs(manifest: Manifest, surveys: Mapping[str, Survey], touched: set[str], is_shared_cwd: bool) -> Manifest:
    """Counts the notes and lists that others may add to as logs, which a restore leaves as they are."""
    if is_shared_cwd:
        return resuming.as_logs(manifest, footprint.notes_apart_from(manifest, touched))
    has_neighbours = any(survey["other_job"] for survey in surveys.values())
    return resuming.as_logs(manifest, resuming.lists_that_stay(manifest, has_neighbours))


def amend(holders: Holders, newest: Manifest, surveys: Mapping[str, Survey]) -> Amendment:
    """`surveys` are of the hosts where the job ran last, and `newest` has its files by those hosts. Raises Failure."""
    # Of hosts that share a folder, one speaks for all.
    speakers = {holders.group_of(host)[0]: host for host in reversed(newest.hosts) if host in surveys}.values()
    changed = {host: surveys[host] for host in speakers if surveys[host]["touched"]}
    deleted = {host: set(survey["deleted"]) for host, survey in changed.items()}
    written = {host: {*survey["touched"], *survey["edits"]} - deleted[host] for host, survey in changed.items()}
    amendment = Amendment(newest)
    amendment.delete(deleted, written)
    # An edit of a file that the snapshot has is in it already.
    known = {file.name for file in newest.files}
    wanted = {
        host: amendment.belonging(written[host] - known.intersection(survey["edits"]))
        for host, survey in changed.items()
    }

    def ask(host: str) -> list[SavedFile]:
        # A file on shared storage goes to no other host, and so needs no hash.
        files, hashes = sorted(wanted[host]), not holders.is_on_shared_storage
        return holders.hosts.call(host, describe, protected=holders.protected, files=files, hashes=hashes)

    answers = holders.hosts.each([host for host in wanted if wanted[host]], ask)
    amendment.replace([file for rows in answers.or_raise().values() for file in files_of(rows)])
    return amendment


def in_words(amendment: Amendment) -> Iterator[str]:
    for host, name in amendment.put_back.items():
        yield f"{name} was deleted on {host}, and comes back. To do without that save, delete it on {amendment.lead}"
    written = {file.name for file in amendment.written}
    if deleted := [file for file in amendment.deleted if file.name not in written]:
        yield f"deleted since the last snapshot, so every host goes on without: {_listed(deleted)}"
    if written:
        hosts = fold({file.writer for file in amendment.written})
        yield f"changed on {hosts} since the last snapshot, and taken into it: {_listed(amendment.written)}"


def _listed(files: Iterable[SavedFile]) -> str:
    return some_of(list(dict.fromkeys(file.name for file in sorted(files, key=lambda file: (-file.save, file.name)))))


@operation(ENDLESS_SECONDS, is_long=True)
def describe(session: Session, *, protected: Protected, files: list[str], hashes: bool) -> list[SavedFile]:
    """Returns these files of the job's folder as a snapshot would list them."""
    folder, described = ProtectedFolder(session, protected), []
    for name in files:
        if (stamp := folder.stamp(name)) and not stamp.is_folder:
            identity = file_id(session.host, name + stamp.target, stamp.size, stamp.mtime_ns)
            sha256 = trees.digest(folder.path(name)) if hashes and not stamp.target else ""
            described.append(SavedFile(name, *stamp, session.host, identity, sha256=sha256))
    return described
