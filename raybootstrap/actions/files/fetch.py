"""`fetch`: brings a job's outputs back from all its hosts, merged into one tree."""

import os
from pathlib import Path

from raybootstrap.actions.files.output_search import OutputSearch
from raybootstrap.actions.files.transfers import Meter, no_room, of_names_left
from raybootstrap.core.findings import Failure, bad_usage, merged, warning
from raybootstrap.core.wording import some_of
from raybootstrap.model.events import Emit
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import FetchResult
from raybootstrap.model.transfers import FilesResult, JobFile
from raybootstrap.onhost.jobs import artifacts
from raybootstrap.onhost.transfer import room, trees
from raybootstrap.onhost.transfer.receiver import Receiver
from raybootstrap.planning.outputs import Output
from raybootstrap.transport.fleet import Fleet


def fetch(fleet: Fleet, job: Job, path: str, destination: Path, force: bool, emit: Emit) -> FetchResult:
    return _Fetch(fleet, job, path, destination, emit).run(force)


def list_files(fleet: Fleet, job: Job, path: str, emit: Emit) -> FilesResult:
    search = OutputSearch(fleet, job, path, emit)
    files = [
        JobFile(
            name=output.name,
            bytes=output.entry.size,
            modified=output.entry.mtime_ns / 1e9,
            host=output.host,
            origin="copy" if output.copy else "shipped" if output.is_shipped else "written",
        )
        for output in sorted(search.find())
        if output.entry.kind != "folder"
    ]
    size = sum(file.bytes for file in files)
    return FilesResult(job=job.id, files=tuple(files), bytes=size, findings=merged(search.findings))


class _Fetch:
    def __init__(self, fleet: Fleet, job: Job, path: str, destination: Path, emit: Emit) -> None:
        self._fleet, self._job, self._path, self._destination, self._emit = fleet, job, path, destination, emit
        self._prefix = "" if destination == Path() else os.path.join(destination, "")
        self._search = OutputSearch(fleet, job, path, emit)

    def run(self, force: bool) -> FetchResult:
        fleet, found = self._fleet, self._search.find()
        by_host: dict[str, list[Output]] = {}
        for output in found:
            by_host.setdefault(output.host, []).append(output)
        due = fleet.each(by_host, lambda host: self._not_here(host, by_host[host])).or_raise()
        all_due = [output for own in due.values() for output in own]
        self._refuse_if_unfit(all_due, force)
        meter = Meter(f"Fetching {self._path}", sum(output.entry.size for output in all_due), self._emit)
        copied = fleet.each(filter(due.get, due), lambda host: self._copy(host, due[host], meter))
        findings = [*self._search.findings, *copied.findings]
        missed = {output.name for host in copied.failures for output in due[host]}
        for host, failed in copied.values.items():
            findings += of_names_left([host], [], failed)
            missed.update(name for name, _ in failed)
        unfinished = {output.entry.name for output in found if output.name in missed}
        hosts = [host for host in self._search.accounted_for if host not in copied.failures]
        for why in fleet.each(hosts, lambda host: self._record(host, unfinished)).findings:
            message = f"It could not record the fetch, so `clean` will keep these files. {why.message}"
            findings.append(warning("not-recorded", why.hosts, message, why.remedy))
        arrived = [output for output in found if output.entry.kind != "folder" and output.name not in missed]
        size = sum(output.entry.size for output in arrived)
        unchanged = len({output.name for output in arrived} - {output.name for output in all_due})
        return FetchResult(
            job=self._job.id,
            files=tuple(map(self._here, arrived)),
            bytes=size,
            unchanged=unchanged,
            findings=merged(findings),
        )

    def _here(self, output: Output) -> str:
        return self._prefix + output.name

    def _not_here(self, host: str, outputs: list[Output]) -> list[Output]:
        def has_like(output: Output) -> bool:
            path, entry = self._here(output), output.entry
            if entry.kind == "file":
                return os.path.isfile(path) and os.path.getsize(path) == entry.size
            return os.path.isdir(path) if entry.kind == "folder" else _is_link_to(path, entry.target)

        alike = list(filter(has_like, outputs))
        files = [output for output in alike if output.entry.kind == "file"]
        theirs = self._search.digests(host, [output.copy or output.entry.name for output in files])
        same = {output.name for output in alike}
        for output, digest in zip(files, theirs, strict=True):
            if trees.digest(self._here(output)) != (output.sha256 or digest):
                same.remove(output.name)
        return [output for output in outputs if output.name not in same]

    def _refuse_if_unfit(self, due: list[Output], force: bool) -> None:
        clashes = list(filter(os.path.lexists, map(self._here, due)))
        if clashes and not force:
            message = f"Fetching would overwrite {some_of(clashes, 5)}."
            raise bad_usage(message, "Choose another folder with --to, or pass --force.")
        sizes = {output.name: output.entry.size for output in due if output.entry.kind == "file"}
        needed = room.bytes_needed(sizes, lambda name: room.size_on_disk(self._prefix + name))
        free = room.free_bytes(self._destination)
        if free is not None and needed > free:
            remedy = "Free some space, choose another folder with --to, or fetch less."
            raise Failure(no_room([], os.path.abspath(self._destination), needed, free, remedy))

    def _copy(self, host: str, due: list[Output], meter: Meter) -> list[tuple[str, str]]:
        """Returns the names that did not arrive, each with why."""
        fleet = self._fleet
        # A host may send its own file and a copy of another host's of that name. No name of its own starts with /.
        offered = {output.copy or output.entry.name: output for output in due}
        entries = [output.entry._replace(name=name) for name, output in offered.items()]
        renamed = {name: output.name for name, output in offered.items() if name != output.name}
        fleet.speed_up(host, sum(entry.size for entry in entries))
        copies = {output.copy: output.copy for output in due if output.copy}
        fleet.call(host, artifacts.send, query=self._search.query, copies=copies)
        with fleet.logins.agent(host).wire() as wire:
            # What the user named may be a link of their own here.
            receiver = Receiver(wire, self._destination, follows=Path(self._path).name, advance=meter)
            report = receiver.take(entries, renamed)
            receiver.finish()
        failed = {offered[name].name: why for name, why in report["failed"]}
        for output in offered.values():
            if output.sha256 and output.name not in failed and trees.digest(self._here(output)) != output.sha256:
                os.unlink(self._here(output))
                failed[output.name] = "it is no longer what the snapshot saved"
        # Two files of a snapshot may have had one source.
        for output in due:
            if offered[output.copy or output.entry.name] is not output:
                failed[output.name] = "the host has only one file of that name"
        return list(failed.items())

    def _record(self, host: str, unfinished: set[str]) -> None:
        search = self._search
        entries = (entry for entry in search.accounted_for[host] if entry.kind == "file")
        if files := [(entry.name, entry.size, entry.mtime_ns) for entry in entries if entry.name not in unfinished]:
            self._fleet.call(host, artifacts.record_fetched, query=search.query, base=search.base_on(host), files=files)


def _is_link_to(path: str, target: str) -> bool:
    return os.path.islink(path) and os.readlink(path) == target
