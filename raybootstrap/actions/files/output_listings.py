"""Asks a job's hosts which files and copies they have at a path."""

import time
from collections.abc import Sequence

from raybootstrap.actions.files.transfers import of_names_left
from raybootstrap.core.file_entries import Entry, FolderLink, points_inside, stays_inside
from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.core.held_copies import Copies
from raybootstrap.model.jobs import Job
from raybootstrap.onhost.jobs import artifacts
from raybootstrap.planning.output_versions import HostFiles, Timeline
from raybootstrap.transport.fleet import Fleet


class HostListings:
    def __init__(self, fleet: Fleet, job: Job, jobs: Sequence[Job], query: artifacts.Query) -> None:
        """`jobs` are all that ran in the job's folder."""
        self._fleet, self._job, self._jobs, self._query = fleet, job, jobs, query
        self.files: dict[str, HostFiles] = {}
        # By host, where its names start.
        self.bases: dict[str, str] = {}
        # Maps each host whose files can't be read to the reason.
        self.away: dict[str, str] = {}
        self._troubles: list[Finding] = []
        self._left_out: dict[str, list[Finding]] = {}
        # Their times are by their hosts' clocks.
        self._links: dict[str, FolderLink] = {}

    @property
    def findings(self) -> list[Finding]:
        # In the inventory's order, and not the one in which the hosts answered.
        return [*self._troubles, *(finding for host in self._fleet.hosts for finding in self._left_out.get(host, ()))]

    def list_files(self, timeline: Timeline) -> None:
        fleet, ran = self._fleet, timeline.hosts
        self.away = {host: "It is not in the inventory." for host in ran if host not in fleet.hosts}
        # A driver's actors may also have run on a host that joined later.
        joined = fleet.hosts if self._job.launcher == "ray" and not self._job.cwd else ()
        hosts = [host for host in dict.fromkeys([*ran, *joined]) if host in fleet.hosts]
        needs_clocks = len(hosts) > 1 and (len(timeline.runs) > 1 or bool(self._jobs and self._jobs[0].cwd))
        head_offset = self._clock_offset(fleet.inventory.head) if needs_clocks else None
        listed = fleet.each(hosts, lambda host: self._list(host, head_offset))
        self.files = {host: files for host, files in listed.values.items() if files}
        for host in (host for host in ran if host in fleet.hosts and host not in self.files):
            if failure := listed.failures.get(host):
                self.away[host] = " ".join(finding.message for finding in failure.findings)
                self._troubles += (finding for finding in failure.findings if finding.code == "internal-error")
            # A driver's `--cwd` need not be on the hosts that it excludes.
            elif not (self._job.launcher == "ray" and self._job.cwd):
                self.away[host] = "The job's folder is gone from it."

    def links(self) -> dict[str, FolderLink]:
        """Maps each host that has a link in the path to that link, with its time by the head's clock."""
        if not self._links:
            return {}
        head_offset = self._clock_offset(self._fleet.inventory.head)
        offsets = self._fleet.each([host for host in self.files if host in self._links], self._clock_offset).or_raise()
        return {
            host: self._links[host]._replace(made=self._links[host].made - (offset - head_offset))
            for host, offset in offsets.items()
        }

    def list_copies(self) -> dict[str, Copies]:
        """Asks the hosts for their copies. A host is no longer away if one that answers shares its folder."""
        fleet = self._fleet
        if self.away:
            # Hosts that never ran the job may keep its copies.
            keepers = {host for job in self._jobs for host in job.folders if host in fleet.hosts}
            fleet.each(keepers - {*self.bases, *self.away}, lambda host: self._list(host, None))
        asked = fleet.call_each(list(self.bases), artifacts.list_copies, query=self._query, others=list(self.away))
        self._troubles += (
            warning(finding.code, finding.hosts, f"Its copies can't be read. {finding.message}", finding.remedy)
            for finding in asked.findings
        )
        for host, answer in asked.values.items():
            for sharer in set(answer["shared_with"]) & self.away.keys():
                files = self.files.get(host) or self._list(host, None)
                if files and sharer != host:
                    self.files[host] = files
                    del self.away[sharer]
        if self.away:
            self.files.update({host: HostFiles([]) for host in asked.values if host not in {*self.files, *self.away}})
        return asked.values

    def _list(self, host: str, head_offset: float | None) -> HostFiles | None:
        """Returns None for a host that has no folder of the job."""
        got = self._fleet.call(host, artifacts.list_files, query=self._query)
        # One by one, so that a long listing is never in memory twice.
        entries = [Entry(*got["entries"].pop()) for _ in range(len(got["entries"]))][::-1]
        for entry in entries:
            if not is_safe(entry):
                raise Failure(error("host-refused", [host], f"It listed a file outside: {entry.name}", "Check it."))
        self.bases[host] = got["base"]
        if not got["has_folder"] and not entries:
            return None
        self._left_out[host] = of_names_left([host], got["skipped"], got["failed"])
        if link := got["link"]:
            self._links[host] = FolderLink(*link)
        offset = 0 if head_offset is None else self._clock_offset(host) - head_offset
        return HostFiles(entries, set(got["shipped"]), got["arrived_ns"], offset)

    def _clock_offset(self, host: str) -> float:
        """Measures how far its clock is ahead of this machine's. The login must have been made."""
        before = time.time()
        there = self._fleet.call(host, artifacts.clock)
        return there - (before + time.time()) / 2


def is_safe(entry: Entry) -> bool:
    """Whether its name, and what it leads to, stay inside the folder that is fetched to."""
    return stays_inside(entry.name) and (entry.kind != "link" or points_inside(entry))
