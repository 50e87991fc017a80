"""Hosts that are each a home folder and a real agent on this machine, with jobs that never ran."""

import hashlib
import os
import shutil
import time
from dataclasses import replace
from unittest import mock

from raybootstrap.actions.files import clean, fetch
from raybootstrap.actions.jobs import job_control
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, JobRecord, JobState
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.store import record_store
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.transport.fleet import Fleet
from raybootstrap.transport.stream import open_local
from tests.bed.records import job_spec

JOB = "job-20260101-000000-aaaa"
# Times in these tests are seconds from here. Attempt N runs from 100 N to 100 N + 90.
START = int(time.time()) - 10_000


class LocalHosts(Fleet):
    """`h` is the head."""

    def __init__(self, root, names="habc"):
        super().__init__(Inventory(name="lab", head="h", hosts=[Host(name=n, hostname="localhost") for n in names]))
        self.root, self.skew, self.to, self._whole = root, {}, root / "fetched", self.inventory
        for name in names:
            (root / name).mkdir(exist_ok=True)

    def reset(self):
        self.use(self._whole)
        self.give_up_on(())
        self.skew, self.prompt = {}, None
        for folder in [*self.root.glob("?/*"), *self.root.glob("fetched")]:
            shutil.rmtree(folder)
        for name in self.hosts:
            (self.root / name / ".raybootstrap").mkdir()

    def open_stream(self, host):
        return open_local({**os.environ, "HOME": str(self.root / host.name)})

    def exchange(self, host, request, seconds):
        reply = super().exchange(host, request, seconds)
        if request["function"] == "clock":
            reply["value"] += self.skew.get(host, 0)
        return reply

    def logged_in(self, host):
        return mock.patch.dict(os.environ, HOME=str(self.root / host))

    def job_dir(self, host, job=JOB):
        return self.root / host / ".raybootstrap/clusters/lab/jobs" / job

    def remove_from_inventory(self, host):
        self.use(self.inventory.only(self.hosts.keys() - {host}))

    def ran(self, *attempts, job=JOB, state="succeeded", first=0, shipped=None, workers=(), **options):
        """Each attempt is a string of its hosts, and so are a driver's `workers` in each."""
        records = []
        for number, hosts in enumerate(attempts):
            has_failed = number < len(attempts) - 1 or state == "failed"
            started, failure = START + 100 * (first + number), FailureRecord("lost") if has_failed else None
            record = AttemptRecord(number, list(hosts), started, started + 90, failure=failure)
            record = replace(record, worker_hosts=list(workers[number])) if workers else record
            records.append(replace(record, resumed_from=started - 50) if number and options.get("recover") else record)
        status = {"succeeded": 0, "waiting": None}.get(state, 1)
        ending = JobState(state, exit_status=status, hosts=list(attempts[-1]) if attempts else [], attempts=records)
        folders = dict.fromkeys(self.hosts, "")
        spec = job_spec(job, tuple(self.hosts), folders=folders, submitted=START + 100 * first - 1, **options)
        with self.logged_in("h"):
            record_store.write("lab", JobRecord(spec, ending))
        for host in () if spec.cwd else self.hosts:
            for folder in ("files", "work"):
                (self.job_dir(host, job) / folder).mkdir(parents=True, exist_ok=True)
                for name, text in (shipped or {}).items():
                    # The submitter's clock may be far ahead.
                    self.write(host, f"../{folder}/{name}", text, 5000, job=job, clock="")

    def write(self, host, name, text, at, job=JOB, clock=None):
        """`clock` is the host whose clock stamps it, for a file that was restored."""
        path = self.job_dir(host, job) / "work" / name
        path = type(path)(os.path.normpath(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (START + at + self.skew.get(host if clock is None else clock, 0),) * 2)
        return path

    def snapshot(self, at, hosts, files, keepers="hc", roles=None, order=None):
        """`files` are pairs of a writer and a name, as they are now."""
        saved = []
        for writer, name in files:
            path = self.job_dir(writer) / "work" / name
            status, sha256 = path.stat(), hashlib.sha256(path.read_bytes()).hexdigest()
            identity = file_id(writer, name, status.st_size, status.st_mtime_ns)
            role = (roles or {}).get(name, "save")
            saved.append(
                SavedFile(name, status.st_size, status.st_mtime_ns, 0o644, "", writer, identity, 1, role, sha256)
            )
            for keeper in keepers if role != "older" else ():
                (self.job_dir(keeper) / "snapshots/files").mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, self.job_dir(keeper) / "snapshots/files" / identity)
        for host in {*hosts, *keepers}:
            with self.logged_in(host):
                SnapshotStore("lab", JOB).add_manifest(
                    Manifest(order or (0, 1, at // 100, at), START + at, list(hosts), saved)
                )

    def fetch(self, path=".", job=JOB, force=False):
        return fetch.fetch(self, job_control.find(self, job), path, self.to, force, lambda event: None)

    def list_files(self, path=".", job=JOB):
        return fetch.list_files(self, job_control.find(self, job), path, lambda event: None)

    def fetched(self):
        return {str(path.relative_to(self.to)): path.read_text() for path in self.to.rglob("*") if path.is_file()}

    def clean(self, days=0, outputs=False):
        return clean.clean(self, days, True, lambda event: None, outputs)

    def holders(self, job=JOB):
        return "".join(host for host in "habc" if self.job_dir(host, job).exists())


def codes(result, severity):
    return {finding.code: "".join(finding.hosts) for finding in result.findings if finding.severity == severity}
