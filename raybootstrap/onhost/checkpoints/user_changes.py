"""In a restore: what a user's changes to the job's files mean for its snapshots."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Iterator, Mapping, TypedDict

from raybootstrap.core.checkpoints import amendments, footprint, resuming, trial_names
from raybootstrap.core.checkpoints.amendments import Amendment
from raybootstrap.core.checkpoints.changes import Changes
from raybootstrap.core.checkpoints.save_names import with_parents
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.wording import some_of
from raybootstrap.onhost.checkpoints import signs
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
        edits, ownership = survey["changes"]["edits"], survey["ownership"]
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


def amend(holders: Holders, newest: Manifest, surveys: Mapping[str, Survey]) -> list[Amendment]:
    """`surveys` are of the hosts where the job ran last, and `newest` has its files by those hosts. Raises Failure."""
    # Of hosts that share a folder, one speaks for all.
    speakers = {holders.group_of(host)[0]: host for host in reversed(newest.hosts) if host in surveys}.values()
    job = holders.protected["job"]
    changes = {host: _changes(newest, surveys[host], job) for host in speakers if surveys[host]["changes"]["touched"]}
    each = amendments.of_each_trial(newest, changes, holders.protected["is_borrowed"])
    wanted = {host: files for host in changes if (files := [name for one in each for name in one.wanted(host)])}
    # A file on shared storage goes to no other host. Its hash only shows whether its content has changed.
    with_hash = {file.name for file in newest.files if file.sha256}

    def ask(host: str) -> Described:
        unread = [name for name in wanted[host] if holders.is_on_shared_storage and name not in with_hash]
        return holders.hosts.call(host, describe, protected=holders.protected, files=wanted[host], unread=unread)

    answers = holders.hosts.each(wanted, ask).or_raise()
    found: dict[str, list[SavedFile]] = {}
    for file in (file for answer in answers.values() for file in files_of(answer["files"])):
        found.setdefault(trial_names.judge_of(newest, file.name), []).append(file)
    torn = {name for answer in answers.values() for name in answer["torn"]}
    texts = {(host, name): text for host, answer in answers.items() for name, text in answer["pointers"].items()}
    for amendment in each:
        amendment.apply(found.get(amendment.trial, []), torn, texts)
    return each


def _changes(newest: Manifest, survey: Survey, job: str) -> Changes:
    found, ownership = survey["changes"], survey["ownership"]
    times = {file.name: file.mtime_ns for file in sorted(newest.files, key=lambda file: file.mtime_ns)}
    own_pace = {file.name for file in newest.files if file.has_its_own_pace}
    # An edit of a file that the snapshot has is in it already.
    written = {*found["touched"], *(found["edits"].keys() - times.keys())}.difference(found["deleted"])
    unproven = {name for name, mtime_ns in found["written_at"].items() if mtime_ns > times.get(name, 0)} - own_pace
    return Changes(
        set(found["deleted"]),
        written,
        unproven,
        found["earlier_times"],
        has_seen_the_end=bool(ownership and ownership["left"] is not None),
        is_restart=bool(ownership and ownership["job"] == job),
    )


def obstacle(amendment: Amendment, surveys: Mapping[str, Survey]) -> str:
    """Says why the job can't resume from what the user has left, if it can't."""
    folders = {parent for file in amendment.saves.newest for parent in with_parents(file.name)[:-1]}
    for host, survey in surveys.items():
        if folder := min(folders.intersection(survey["changes"]["links"]), default=None):
            return f"{folder} on {host} has become a link. Submit the job with `--checkpoints {folder}`"
    if not amendment.mixed_shards:
        return ""
    new, old = amendment.mixed_shards
    other = (
        f"{old.name} on {old.writer} was not" if old.writer in surveys else f"{old.writer}, with {old.name}, is down"
    )
    return f"{new.name} was replaced on {new.writer}, but {other}. Put that shard beside it too, or the saves would mix"


def in_words(amendment: Amendment) -> Iterator[str]:
    lead = amendment.saves.lead
    for host, name in amendment.put_back.items():
        if amendment.is_swept:
            yield f"{name} was deleted on {host} between two attempts, and comes back, so that all hosts agree"
        elif host == lead:
            yield f"{name} was deleted on {host} after a cut save had changed it, so its last whole version comes back"
        else:
            yield f"{name} was deleted on {host}, and comes back. To drop that save, delete it on {lead}"
    if unproven := sorted({name for _, name in amendment.unproven}):
        yield f"changed since the last snapshot, but of a save that was never proven whole: {some_of(unproven)}"
    if stale := sorted({name for _, name in amendment.stale}):
        hosts = fold({host for host, _ in amendment.stale})
        yield f"changed on {hosts}, which had only an old copy, and so not taken in: {some_of(stale)}"
    written = {file.name for file in amendment.written}
    if deleted := [file for file in amendment.deleted if file.name not in written]:
        yield f"deleted since the last snapshot, so every host goes on without: {_listed(deleted)}"
    if written:
        hosts = fold({file.writer for file in amendment.written})
        yield f"changed on {hosts} since the last snapshot, and taken into it: {_listed(amendment.written)}"


def _listed(files: Iterable[SavedFile]) -> str:
    return some_of(list(dict.fromkeys(file.name for file in sorted(files, key=lambda file: (-file.save, file.name)))))


class Described(TypedDict):
    # As a snapshot would list them.
    files: list[SavedFile]
    torn: list[str]
    # What those like `latest` say.
    pointers: dict[str, str]


@operation(ENDLESS_SECONDS, is_long=True)
def describe(session: Session, *, protected: Protected, files: list[str], unread: list[str]) -> Described:
    """Those in `unread` get no hash."""
    folder, without_hash = ProtectedFolder(session, protected), set(unread)
    described = Described(files=[], torn=[], pointers={})
    for name in files:
        if not (stamp := folder.stamp(name)) or stamp.is_folder:
            continue
        path, identity = folder.path(name), file_id(session.host, name + stamp.target, stamp.size, stamp.mtime_ns)
        sha256 = "" if stamp.target or name in without_hash else trees.digest(path)
        described["files"].append(SavedFile(name, *stamp, session.host, identity, sha256=sha256))
        described["torn"] += [name] * (not stamp.target and signs.is_cut(path))
        described["pointers"].update(signs.read_pointers(folder.path, {name: stamp}))
    return described
