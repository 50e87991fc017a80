"""Chooses the version of each of a job's outputs that counts, among its hosts' files and their copies."""

import posixpath
from collections.abc import Collection

from raybootstrap.actions.files.output_listings import HostListings, is_safe
from raybootstrap.actions.files.transfers import of_names_left
from raybootstrap.core.file_entries import Entry
from raybootstrap.core.findings import Failure, Finding, error, info
from raybootstrap.core.jobs.folders import owner_of
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import Job
from raybootstrap.onhost.jobs import artifacts
from raybootstrap.planning import (
    last_whole_save,
    output_copies,
    output_findings,
    output_links,
    output_versions,
    outputs,
)
from raybootstrap.planning.output_copies import KnownCopies, Substitution
from raybootstrap.planning.output_versions import HostFiles, Timeline
from raybootstrap.planning.outputs import Output
from raybootstrap.transport.fleet import Fleet


class OutputSearch:
    def __init__(self, fleet: Fleet, job: Job, path: str, emit: Emit) -> None:
        self._fleet, self._emit = fleet, emit
        first = owner_of(fleet.inventory.name, job.cwd) or job.continues or job.id
        views = fleet.ask_head(artifacts.jobs_in_folder, job=job.id, first=first)
        self._jobs = [Job.model_validate(view) for view in views]
        self._job = next((other for other in self._jobs if other.id == job.id), job)
        spec = next((view for view in views if view["id"] == job.id), {})
        self._has_snapshots = any(spec.get(option) for option in ("recover", "max_restarts", "checkpoints"))
        self.query = artifacts.Query(
            job=job.id, cwd=job.cwd, continues=job.continues, checkpoints=spec.get("checkpoints"), path=path
        )
        self._timeline = Timeline(output_versions.runs_of(self._jobs))
        self.findings: list[Finding] = []
        # By host, the files that the outputs are, equal or supersede.
        self.accounted_for: dict[str, list[Entry]] = {}
        self._hosts = HostListings(fleet, self._job, self._jobs, self.query)
        self._copies = KnownCopies({}, {})

    def find(self) -> list[Output]:
        asked = _last_name(self.query["path"])
        self._hosts.list_files(self._timeline)
        real = self._follow_links()
        substitution = self._consult_copies()
        self.findings += self._hosts.findings
        listings = {
            host: files._replace(entries=_without(files.entries, substitution.withheld.get(host, ())))
            for host, files in self._hosts.files.items()
        }
        self.accounted_for = {host: files.entries for host, files in listings.items()}
        alike = outputs.to_compare(self.accounted_for)
        digests = self._fleet.each(alike, lambda host: self._digests_by_name(host, alike[host])).or_raise()
        old = output_versions.superseded(listings, digests, self._timeline)
        newest = {host: _without(files.entries, old[host]) for host, files in listings.items()}
        found = self._merge(newest, digests, substitution)
        self.findings += output_findings.of_choices(found, old, self._hosts.files, self._timeline)
        if substitution.saved is None:
            found += self._last_whole_versions(newest, found)
        if all(output.entry.kind == "folder" for output in found):
            message = f"{self._job.id} has no files at {self.query['path']} on the hosts that answered."
            raise Failure(*self.findings, error("output-not-found", [], message, "Paths start in the job's folder."))
        if real and _last_name(real) != asked:
            return [output._replace(name=asked + output.name.removeprefix(_last_name(real))) for output in found]
        return found

    def base_on(self, host: str) -> str:
        """Returns the folder in which the names of a host's files start."""
        return self._hosts.bases[host]

    def digests(self, host: str, paths: list[str]) -> list[str]:
        if not paths:
            return []
        self._emit(Note("Comparing files", passing=True))
        return self._fleet.call(host, artifacts.digests, base=self.base_on(host), paths=paths)

    def _digests_by_name(self, host: str, names: list[str]) -> dict[str, str]:
        return dict(zip(names, self.digests(host, names), strict=True))

    def _follow_links(self) -> str | None:
        """Lists the hosts again if the path stands for another, and returns that."""
        submitted = min(job.submitted for job in [self._job, *self._jobs])
        links, files = self._hosts.links(), self._hosts.files
        real, findings = output_links.real_path(self.query["path"], links, files, self._timeline, submitted)
        self.findings += findings
        if real:
            self.query["path"] = real
            self._hosts = HostListings(self._fleet, self._job, self._jobs, self.query)
            self._hosts.list_files(self._timeline)
        return real

    @property
    def _may_be_cut(self) -> bool:
        return self._has_snapshots and self._job.state != "succeeded" and bool(self._timeline.runs)

    @property
    def _may_have_a_cut_save(self) -> bool:
        """Its own, or that of a job with no snapshots which went on in its folder."""
        return self._may_be_cut or self._timeline.fallback_saved is not None

    def _consult_copies(self) -> Substitution:
        hosts, path, substitution = self._hosts, self.query["path"], Substitution()
        if not hosts.away and not self._may_be_cut and len(self._timeline.runs) < 2:
            return substitution
        attempts = {attempt.number: attempt.hosts for attempt in self._job.attempts}
        copies = self._copies = KnownCopies(hosts.list_copies(), attempts)
        self._timeline = Timeline(self._timeline.runs, copies.manifests, copies.restored)
        if hosts.away:
            substitution = output_copies.substitute(hosts.away, hosts.files, copies, self._timeline, _last_name(path))
            self.findings += output_findings.of_absences(path, hosts.away, substitution, hosts.files)
        if self._may_have_a_cut_save and copies.manifests and substitution.saved is None:
            self.findings += output_findings.of_writes_after(copies.manifests[0], hosts.files, self._timeline)
        return substitution

    def _last_whole_versions(self, newest: dict[str, list[Entry]], found: list[Output]) -> list[Output]:
        """A job that still runs may be about to finish the save that has replaced them."""
        savers = [self._job, *(job for job in self._jobs if job.continues and job.attempts)]
        if not self._may_have_a_cut_save or any(job.exit_status is None for job in savers):
            return []
        lost = last_whole_save.lost_files(self._copies, self._timeline, newest)
        added = last_whole_save.as_outputs(lost, self._copies, self._hosts.files, found)
        added = [output for output in added if is_safe(output.entry)]
        for output in added:
            self.accounted_for.setdefault(output.host, []).append(output.entry)
        self.findings += output_findings.of_last_whole_versions(added, self._timeline)
        return added

    def _merge(
        self, newest: dict[str, list[Entry]], digests: dict[str, dict[str, str]], substitution: Substitution
    ) -> list[Output]:
        """Merges the hosts' files into one tree. A snapshot's file counts as its writer's, whichever host sends it."""
        stand_ins = {}
        names = {file.name for file, _ in substitution.taken}
        names.update(entry.name for entries in newest.values() for entry in entries)
        for file, source in substitution.taken:
            entry = output_copies.as_entry(file)
            if not is_safe(entry) or (entry.kind == "link" and not _leads_to_any(entry, names)):
                why = f"it is a link to {entry.target}; name that by itself to copy it"
                self.findings += of_names_left([], [(entry.name, why)], [])
                continue
            stand_ins[file.writer, file.name] = Output("", entry, source.host, source.path, file.sha256)
            newest.setdefault(file.writer, []).append(entry)
            digests.setdefault(file.writer, {})[file.name] = file.sha256
            self.accounted_for.setdefault(source.host, []).append(entry)
        order = dict.fromkeys([*self._timeline.hosts, *newest])
        listings = {host: newest[host] for host in order if newest.get(host)}
        timed = {host: self._hosts.files.get(host, HostFiles([]))._replace(entries=listings[host]) for host in listings}
        first, found = output_versions.latest_of_moved(timed, self._timeline), []
        for host, share in outputs.merge(listings, digests, first).items():
            shipped = self._hosts.files[host].shipped if host in self._hosts.files else ()
            for entry in share.entries:
                name = share.renamed.get(entry.name, entry.name)
                if stand_in := stand_ins.get((host, entry.name)):
                    found.append(stand_in._replace(name=name))
                else:
                    found.append(Output(name, entry, host, is_shipped=entry.name in shipped))
            if any(entry.name in share.renamed for entry in share.entries):
                message = "Hosts have different files of the same name. This one's copies end in its name."
                self.findings.append(info("outputs-differ", [host], message))
        return found


def _without(entries: list[Entry], names: Collection[str]) -> list[Entry]:
    return [entry for entry in entries if entry.name not in names]


def _last_name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(path))


def _leads_to_any(link: Entry, names: Collection[str]) -> bool:
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.target))
    return reached == "." or reached in names or any(name.startswith(f"{reached}/") for name in names)
