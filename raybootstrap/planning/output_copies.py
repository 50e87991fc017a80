"""Decides what copies can stand in for the files of hosts that are away."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from raybootstrap.core.checkpoints import drivers
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.file_entries import Entry
from raybootstrap.core.held_copies import Copies, LegacyVersion
from raybootstrap.planning.output_versions import BEFORE_THE_JOB, HostFiles, Timeline

# The order of the manifest that stands for release 0.1.0's copies.
LEGACY_ORDER = (-1,)


class Source(NamedTuple):
    host: str
    # Of a copy. None for the file in the job's folder there.
    path: str | None


@dataclass
class Substitution:
    # The files to take in place of the hosts' own.
    taken: list[tuple[SavedFile, Source]] = field(default_factory=list)
    # Files of a snapshot that no host which answered has.
    missing: list[SavedFile] = field(default_factory=list)
    # By host, the names that must not arrive beside those.
    withheld: dict[str, set[str]] = field(default_factory=dict)
    # When the snapshot was saved that takes the place of the hosts' own checkpoints, if one does.
    saved: float | None = None
    # The absent hosts that may have more than is known.
    uncovered: list[str] = field(default_factory=list)


class KnownCopies:
    """Joins what the hosts know of a job's snapshots."""

    def __init__(self, answers: Mapping[str, Copies], attempts: Mapping[int, tuple[str, ...]]) -> None:
        """`attempts` has the hosts of each attempt, by its number."""
        found = (Manifest.from_json(value) for answer in answers.values() for value in answer["manifests"])
        self._sources = {id_: Source(host, path) for host, own in answers.items() for id_, path in own["held"].items()}
        by_id = {manifest.id: manifest for manifest in (*found, *self._legacy(answers, attempts))}
        self.manifests = sorted(by_id.values(), key=lambda manifest: manifest.order, reverse=True)
        left = [Manifest.from_json(value) for answer in answers.values() for value in answer["left_behind"]]
        self.left_behind = sorted(left, key=lambda manifest: manifest.order, reverse=True)
        self.restored = [manifest for manifest in left if not manifest.hosts]
        self.protects_all = bool(answers) and all(answer["protects_all"] for answer in answers.values())
        self._protected = next((answer["protected"] for answer in answers.values()), None)

    def source_of(self, file: SavedFile) -> Source | None:
        return self._sources.get(file.id)

    def protects(self, name: str) -> bool:
        top = self._protected
        return top is not None and (not top or f"{name}/".startswith(f"{top}/"))

    def _legacy(self, answers: Mapping[str, Copies], attempts: Mapping[int, tuple[str, ...]]) -> Iterator[Manifest]:
        """Makes one manifest from the newest whole version of each entry."""
        versions: dict[str, LegacyVersion] = {}
        parts: dict[str, dict[int, list[SavedFile]]] = {}
        for host, answer in answers.items():
            for part in answer["legacy"]:
                version, number = part["version"], part["number"]
                writer = dict(enumerate(attempts.get(version["attempt"], ()))).get(number, f"part{number}")
                files = [SavedFile(*row)._replace(writer=writer) for row in part["files"]]
                # Hosts have the same paths, and either's copy will do.
                self._sources.update({file.id: Source(host, file.id) for file in files})
                versions[version["id"]] = version
                parts.setdefault(version["id"], {})[number] = files
        whole = [version for version in versions.values() if parts[version["id"]].keys() >= set(version["parts"])]
        whole.sort(key=lambda version: (version["attempt"], version["serial"]))
        newest = {version["entry"]: version["id"] for version in whole}
        files = [file for id_ in newest.values() for own in parts[id_].values() for file in own]
        if files:
            saved = max(file.mtime_ns for file in files) / 1e9
            yield Manifest(LEGACY_ORDER, saved, list(attempts.get(whole[-1]["attempt"], ())), files)


def substitute(
    away: Collection[str], listings: Mapping[str, HostFiles], copies: KnownCopies, timeline: Timeline, name: str
) -> Substitution:
    """Chooses the copies to fetch for the hosts that are away. `name` is the last part of the path or glob."""
    return _Substitute(away, listings, copies, timeline, name).run()


class _Substitute:
    def __init__(
        self,
        away: Collection[str],
        listings: Mapping[str, HostFiles],
        copies: KnownCopies,
        timeline: Timeline,
        name: str,
    ) -> None:
        self._name = name
        self._away, self._listings, self._copies, self._timeline = away, listings, copies, timeline
        self._result = Substitution(withheld={host: set() for host in listings})
        self._live = [
            (host, entry, timeline.written_in(host, files, entry))
            for host, files in listings.items()
            for entry in files.entries
            if entry.kind != "folder"
        ]
        self._holders = {(*identity(entry), host) for host, entry, _ in self._live}

    def run(self) -> Substitution:
        last = len(self._timeline.runs) - 1
        current = [host for host in self._away if self._timeline.last_run[host] == last]
        if current and not self._take_snapshot():
            self._result.uncovered += current
            self._take_results(current)
        for host in self._away:
            if host not in current and not self._take_left_behind(host):
                self._result.uncovered.append(host)
        return self._result

    def _take_snapshot(self) -> bool:
        """Puts one snapshot in the place of all protected files. Returns whether nothing else can be expected."""
        timeline = self._timeline
        manifests = [each for each in self._copies.manifests if each.files and timeline.is_up_to_date(each)]
        if not manifests:
            return False
        whole = (manifest for manifest in manifests if all(map(self._source_of, manifest.needed)))
        manifest = next(whole, manifests[0])
        for file in manifest.files:
            if not file.has_its_own_pace or file.writer not in self._listings:
                self._take(file)
        self._result.saved = manifest.saved
        saves = {file.name for file in manifest.files if not file.has_its_own_pace}
        logs = {file.name for file in manifest.files if file.has_its_own_pace}
        has_gaps = False
        for host, entry, run in self._live:
            is_output = run > BEFORE_THE_JOB and self._copies.protects(entry.name) and entry.name not in logs
            # Release 0.1.0 copied only the latest saves, so the absent host's part of an older one is nowhere.
            is_older = manifest.order == LEGACY_ORDER and entry.mtime_ns / 1e9 < manifest.saved
            if entry.name in saves or (is_output and not is_older):
                self._result.withheld[host].add(entry.name)
            elif is_output:
                has_gaps = True
        for host, files in self._listings.items():
            # The empty folder of a later save would pass for a checkpoint.
            folders = (entry.name for entry in files.entries if entry.kind == "folder")
            self._result.withheld[host].update(filter(self._copies.protects, folders))
        return self._copies.protects_all and self._timeline.runs[-1].is_unfinished and not has_gaps

    def _take_results(self, hosts: Collection[str]) -> None:
        """Takes the results of the hosts that a driver has outlasted. Their checkpoints would mix with later ones."""
        run, manifest = self._timeline.runs[-1], next(iter(self._copies.manifests), None)
        if run.has_ranks or not run.has_succeeded or not manifest:
            return
        present = {entry.name for _, entry, written_in in self._live if written_in > BEFORE_THE_JOB}
        for file in manifest.files:
            is_result = not drivers.is_resumed_from(file.name, file.size)
            if file.writer in hosts and is_result and (file.has_its_own_pace or file.name not in present):
                self._take(file)

    def _take_left_behind(self, host: str) -> bool:
        """Takes what only a host of an earlier run has. Returns whether all of that is known."""
        known = [*self._copies.manifests, *self._copies.left_behind]
        manifest = next((manifest for manifest in known if host in manifest.hosts), None)
        present = {entry.name for _, entry, run in self._live if run > BEFORE_THE_JOB}
        present.update(file.name for file, _ in self._result.taken)
        left = [file for file in (manifest.files if manifest else ()) if file.writer == host]
        last_run, runs = self._timeline.last_run[host], self._timeline.runs
        saved_in = [self._timeline.run_at(each.saved) for each in self._copies.manifests]
        if runs[-1].has_succeeded or max(saved_in, default=last_run) > last_run:
            # The job went on from this save, so it has itself deleted what is gone of it.
            left = [file for file in left if file.role != "save"]
        absent = {file.name: file for file in left if file.name not in present}
        for file in absent.values():
            self._take(file)
        for holder, entry, _ in self._live:
            if entry.name in absent:
                self._result.withheld[holder].add(entry.name)
        if manifest and self._copies.protects_all and runs[last_run].is_unfinished:
            return True
        written = [run for _, _, run in self._live if run > BEFORE_THE_JOB]
        is_all_later = bool(written) and min(written) > last_run
        # What the host had saved under this path was restored, so the job has since replaced all of it.
        was_restored = self._copies.protects_all and runs[last_run + 1].has_resumed
        return is_all_later and (was_restored or self._is_one_file())

    def _is_one_file(self) -> bool:
        return {entry.name for files in self._listings.values() for entry in files.entries} == {self._name}

    def _take(self, file: SavedFile) -> None:
        if source := self._source_of(file):
            self._result.taken.append((file, source))
        else:
            self._result.missing.append(file)

    def _source_of(self, file: SavedFile) -> Source | None:
        if file.target:
            # A link is made from its manifest, over any host's connection.
            return next((Source(host, None) for host in self._listings), None)
        hosts = (host for host in (file.writer, *self._listings) if (*identity(file), host) in self._holders)
        return self._copies.source_of(file) or next((Source(host, None) for host in hosts), None)


def as_entry(file: SavedFile) -> Entry:
    if file.target:
        return Entry(file.name, "link", target=file.target)
    return Entry(file.name, "file", file.size, file.mtime_ns, file.mode)


def identity(file: SavedFile | Entry) -> tuple[str, int, int]:
    return file.name, file.size, file.mtime_ns
