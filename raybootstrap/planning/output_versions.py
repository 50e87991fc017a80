"""Decides which of the hosts' files of one name are the newest written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.checkpoints import drivers, names, namesakes
from raybootstrap.core.checkpoints.namesakes import OwnNames
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.save_names import with_parents
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.file_entries import Entry
from raybootstrap.model.jobs import Job

# Ranks of a file that no attempt wrote.
SHIPPED, BEFORE_THE_JOB = -2, -1
# How far the measured offset of a clock may be out.
CLOCK_ERROR_SECONDS = 2


class Run(NamedTuple):
    """An attempt of any job that ran in the folder."""

    # By rank.
    hosts: tuple[str, ...]
    # By the head's clock. What was written from then on is this run's.
    begins: float
    # Whether its ranks were ended, or still run, so that what they wrote last may be half of a save.
    is_unfinished: bool
    has_succeeded: bool = False
    # When the snapshot was saved that it started from.
    resumed_from: float | None = None
    # False for a driver, whose work may move from host to host.
    has_ranks: bool = True
    # As in an attempt's record.
    is_unprotected: bool = False
    # When its job was submitted, as in the order of a manifest.
    submitted_ms: float = math.inf

    @property
    def has_resumed(self) -> bool:
        return self.resumed_from is not None


class HostFiles(NamedTuple):
    entries: list[Entry]
    # These two are as in `artifacts.Listing`.
    shipped: Collection[str] = ()
    arrived_ns: Mapping[str, int] = {}
    # How many seconds its clock is ahead of the head's.
    offset: float = 0


class _Version(NamedTuple):
    holders: list[str]
    run: int
    # Whether it has been saved or restored, so that the job has gone on from it.
    is_carried: bool
    is_in_a_save: bool


def runs_of(jobs: Sequence[Job]) -> list[Run]:
    """Lists the attempts of these jobs, oldest first."""
    runs: list[Run] = []
    ended: float | None = None
    for job in jobs:
        for attempt in job.attempts:
            # The first attempt stands for every host that has the job's folder.
            of_workers = attempt.worker_hosts if attempt.worker_hosts and attempt.number else job.folders
            hosts = tuple(dict.fromkeys([*attempt.hosts, *(of_workers if job.launcher == "ray" else ())]))
            begins = attempt.started - CLOCK_ERROR_SECONDS
            if ended is not None:
                begins = max(begins, (min(ended, attempt.started) + attempt.started) / 2)
            is_unfinished = bool(attempt.failure) or attempt.ended is None or job.state == "lost"
            has_succeeded = job.state == "succeeded" and not is_unfinished
            run = Run(hosts, begins, is_unfinished, has_succeeded, attempt.resumed_from, job.launcher != "ray")
            runs.append(run._replace(is_unprotected=attempt.is_unprotected, submitted_ms=round(job.submitted * 1000)))
            ended = attempt.ended
        # The oldest records have no attempts.
        if not job.attempts and job.hosts_at_work:
            runs.append(Run(job.hosts_at_work, job.submitted - CLOCK_ERROR_SECONDS, job.state != "succeeded"))
    # Only a folder of the user's can have files from before the first job.
    if runs and not jobs[0].cwd:
        runs[0] = runs[0]._replace(begins=-math.inf)
    return runs


class Timeline:
    """Tells in which run a file was written."""

    def __init__(
        self, runs: Sequence[Run], manifests: Iterable[Manifest] = (), restored: Iterable[Manifest] = ()
    ) -> None:
        """`restored` has what each restart has noted of the files that it put in place."""
        restored = sorted(restored, key=lambda manifest: manifest.order)
        self.runs, self.own_names = runs, OwnNames(manifest.files for manifest in restored)
        self._restored_for = {
            (file.name, file.size, file.mtime_ns): file.writer for manifest in restored for file in manifest.files
        }
        self.last_run = {host: number for number, run in enumerate(runs) for host in run.hosts}
        self._saved_in: dict[tuple[str, int, int], int] = {}
        self._saves: set[tuple[str, int, int]] = set()
        for manifest in sorted(manifests, key=lambda manifest: manifest.order, reverse=True):
            run = self.run_at(manifest.saved)
            self._saved_in.update({(file.name, file.size, file.mtime_ns): run for file in manifest.files})
            self._saves.update((file.name, file.size, file.mtime_ns) for file in manifest.saved_files)

    @property
    def hosts(self) -> list[str]:
        """Lists the last run's hosts by rank, and then those of earlier runs."""
        return list(dict.fromkeys(host for run in reversed(self.runs) for host in run.hosts))

    @property
    def fallback_saved(self) -> float | None:
        """If the last run to resume took no snapshots, and was cut off: when the save was made that it began from."""
        last = next((run for run in reversed(self.runs) if run.has_resumed), None)
        return last.resumed_from if last and last.is_unprotected and last.is_unfinished else None

    @property
    def has_restored(self) -> bool:
        return len(self.runs) > 1 and bool(self._restored_for)

    def run_at(self, moment: float) -> int:
        return max((number for number, run in enumerate(self.runs) if run.begins <= moment), default=BEFORE_THE_JOB)

    def is_up_to_date(self, manifest: Manifest) -> bool:
        """What a job left is later than all snapshots if it succeeded or took none, until the next takes that over."""
        outdating = [number for number, run in enumerate(self.runs) if run.has_succeeded or run.is_unprotected]
        if not outdating or self.run_at(manifest.saved) > outdating[-1]:
            return True
        return len(manifest.order) > 1 and manifest.order[1] > self.runs[outdating[-1]].submitted_ms

    def saved_in(self, entry: Entry) -> int | None:
        return self._saved_in.get((entry.name, entry.size, entry.mtime_ns))

    def restored_for(self, entry: Entry) -> str | None:
        """Returns the host whose own file it was at the latest restart that put it in place."""
        return self._restored_for.get((entry.name, entry.size, entry.mtime_ns))

    def is_in_a_save(self, entry: Entry) -> bool:
        return (entry.name, entry.size, entry.mtime_ns) in self._saves

    def written_in(self, host: str, files: HostFiles, entry: Entry) -> int:
        if entry.name in files.shipped:
            return SHIPPED
        if entry.name in files.arrived_ns:
            # It was restored for the run in which it arrived, so an earlier one wrote it.
            run = max(0, self.run_at(files.arrived_ns[entry.name] / 1e9 - files.offset) - 1)
        else:
            run = self.run_at(entry.mtime_ns / 1e9 - files.offset)
        saved_in = self.saved_in(entry)
        return min(run, self.last_run.get(host, run), run if saved_in is None else saved_in)


def superseded(
    listings: Mapping[str, HostFiles], digests: Mapping[str, Mapping[str, str]], timeline: Timeline
) -> dict[str, set[str]]:
    """Maps each host to the names that another host has since written or deleted. One run's are equally new."""
    holders: dict[str, dict[str, Entry]] = {}
    for host, files in listings.items() if len(listings) > 1 else ():
        for entry in files.entries:
            if entry.kind != "folder":
                holders.setdefault(entry.name, {})[host] = entry
    old = _deleted_by_their_writers(listings, timeline)
    for name, entries in holders.items():
        if len(entries) == 1:
            continue
        alike: dict[tuple[Entry, str], list[str]] = {}
        for host, entry in entries.items():
            alike.setdefault((entry._replace(mode=0), digests.get(host, {}).get(name, "")), []).append(host)
        versions = [_version(entry, hosts, listings, timeline) for (entry, _), hosts in alike.items()]
        newest = _holders_of_newest(versions, timeline)
        for host in entries.keys() - newest - _holders_of_their_own(name, versions, newest, timeline):
            old[host].add(name)
    return old


def _deleted_by_their_writers(listings: Mapping[str, HostFiles], timeline: Timeline) -> dict[str, set[str]]:
    """Finds copies that a restart has spread, of files that the job has then deleted where it had written them."""
    deleted: dict[str, set[str]] = {host: set() for host in listings}
    # A job that has failed may have deleted its last whole save to make way for one that was cut.
    if not timeline.has_restored or not (timeline.runs[-1].has_ranks and timeline.runs[-1].has_succeeded):
        return deleted
    present = {host: {entry.name for entry in files.entries} for host, files in listings.items()}
    latest = {
        host: max(
            (timeline.written_in(host, files, entry) for entry in files.entries if entry.kind == "file"),
            default=SHIPPED,
        )
        for host, files in listings.items()
    }
    for host, files in listings.items():
        for entry in files.entries:
            writer = timeline.restored_for(entry)
            # Only later work shows that the writer's disk has not been wiped.
            is_gone = writer in present and entry.name not in present[writer]
            if writer and is_gone and latest[writer] > timeline.written_in(host, files, entry):
                deleted[host].update(set(with_parents(entry.name)) - present[writer])
        kept = (entry.name for entry in files.entries if deleted[host] and entry.name not in deleted[host])
        deleted[host] -= {parent for name in kept for parent in with_parents(name)[:-1]}
    return deleted


def latest_of_moved(listings: Mapping[str, HostFiles], timeline: Timeline) -> set[Place]:
    """For a driver, whose tasks may save one checkpoint on host after host. Finds its last writer's files there."""
    if not timeline.runs or timeline.runs[-1].has_ranks:
        return set()
    times: dict[str, list[tuple[float, str]]] = {}
    for host, files in listings.items():
        for entry in (entry for entry in files.entries if entry.kind == "file" and namesakes.may_move(entry.name)):
            times.setdefault(entry.name, []).append((entry.mtime_ns / 1e9 - files.offset, host))
    moved = [(*max(own), name) for name, own in times.items() if max(own)[0] - min(own)[0] > drivers.TOGETHER_SECONDS]
    writers = {names.folder_name(name): host for _, host, name in sorted(moved)}
    places = ((host, entry.name) for host, files in listings.items() for entry in files.entries)
    return {(host, name) for host, name in places if writers.get(names.folder_name(name)) == host}


def _version(entry: Entry, holders: list[str], listings: Mapping[str, HostFiles], timeline: Timeline) -> _Version:
    run = min(timeline.written_in(host, listings[host], entry) for host in holders)
    is_foreign = run >= 0 and any(host not in timeline.runs[run].hosts for host in holders)
    is_spread = len(holders) > 1 or timeline.saved_in(entry) is not None
    return _Version(holders, run, run >= 0 and (is_foreign or is_spread), timeline.is_in_a_save(entry))


def _holders_of_their_own(name: str, versions: list[_Version], newest: set[str], timeline: Timeline) -> set[str]:
    """Finds the hosts whose older file is their own share of the work, which a later run did not have to do again."""
    number = max(version.run for version in versions if not newest.isdisjoint(version.holders))
    runs, known = timeline.runs, timeline.own_names

    def is_own(host: str, written_in: int) -> bool:
        if not runs[number].has_ranks:
            return name in known.differing and known.is_own(host, name)
        has_kept_its_rank = (runs[number].hosts.index(host), host) in enumerate(runs[written_in].hosts)
        is_no_copy = known.was_never_spread(name) or not any(run.has_resumed for run in runs)
        return known.is_own(host, name) or (has_kept_its_rank and is_no_copy)

    older = ((host, version.run) for version in versions if 0 <= version.run < number for host in version.holders)
    return {host for host, written_in in older if host in runs[number].hosts and is_own(host, written_in)}


def _holders_of_newest(versions: list[_Version], timeline: Timeline) -> set[str]:
    def last_used(version: _Version) -> int:
        return max(timeline.last_run.get(host, len(timeline.runs) - 1) for host in version.holders)

    # A lost host may hold a later write than the one that the job resumed from. That is a cut save.
    resumed = max((last_used(version) for version in versions if version.is_carried), default=SHIPPED)
    succeeded = {number for number, run in enumerate(timeline.runs) if run.has_succeeded}
    current = [version for version in versions if last_used(version) >= resumed or version.run in succeeded]
    newest = max(version.run for version in current)
    current = [version for version in current if version.run == newest]
    if newest < len(timeline.runs) - 1:
        # So is what an earlier run wrote after its last snapshot, on a host that the job still uses.
        current = [version for version in current if version.is_in_a_save] or current
    return {host for version in current for host in version.holders}
