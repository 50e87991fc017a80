"""Hosts as folders, on a clock that a test moves. Only the job's processes and the disks' sizes are not real."""

import json
import os
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from raybootstrap.core import debug
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.samples import ProcessSigns
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord
from raybootstrap.onhost.checkpoints import (
    claiming,
    committing,
    folder,
    gathering,
    intake,
    rewrites,
    sampling,
    surveying,
)
from raybootstrap.onhost.checkpoints.guard import Guard
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.job_processes import WriteCount
from raybootstrap.onhost.checkpoints.restoring import Restorer
from raybootstrap.onhost.checkpoints.witnesses import PastAttempt
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.hosts import Hosts, Outcomes
from raybootstrap.onhost.store import job_files, node_state, snapshot_store
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.system import files
from raybootstrap.onhost.transfer import peers
from raybootstrap.transport import keys
from tests.bed.records import job_spec

START = 1_700_000_000
KEY = keys.new_key()


class World(Hosts):
    def __init__(self, root, patch, hosts="abcd", shared=False, shares_cwd=False, **options):
        self.shares_cwd, self.tools_bytes, self.has_hook = shares_cwd, Counter(), True
        # This job's, and the other's.
        self.commands = ["python train.py"] * 2
        self.root, self.now, self.shared = root, float(START), shared
        self.up, self.all, self.unheard = list(hosts), list(hosts), set()
        self.spec = job_spec("job", hosts, recover=True, folders=dict.fromkeys(hosts, ""), **options)
        self.attempts, self.log, self.safe, self.guard = [], [], None, None
        self.open, self.disk_bytes, self.boots = set(), {}, dict.fromkeys(hosts, 0)
        self.collectives, self.work = dict.fromkeys(hosts, 0), dict.fromkeys(hosts, 0)
        # Whether training steps a torch optimizer, and when it has. OPTIMIZER=1 gives every test one.
        self.has_optimizer, self.steps = bool(os.environ.get("OPTIMIZER")), []
        self.has_a_second_thread = self.may_meet_unseen = False
        self.is_saving, self.other_job, self.ranks, self._next_sample = False, None, [], 0
        for host in hosts:
            self.folder(host).mkdir(parents=True, exist_ok=True)
        self._counters, self._unclosed = [], {}
        # What the other job wrote last, and by host and side how many bytes have been written.
        self.others_files, self.bytes_written = set(), Counter()
        self._stand_in(patch)

    def _stand_in(self, patch):
        world = self

        class Processes:
            are_gone = True

            def __init__(self, job, host):
                self._host = host

            def refresh(self):
                pass

            def has_ended(self, pid):
                return False

            def open_for_writing(self, jobs=None):
                mine = (name for host, name in world.open if host == self._host)
                sides = (name for name in mine if (name in world.others_files) == (jobs is not None))
                return {str(world.folder(self._host) / name) for name in sides}

            def bytes_written(self, counter, jobs=None):
                if jobs is None:
                    return {1: world.bytes_written[self._host, False]}
                return {2: world.bytes_written[self._host, True]} if jobs else {}

            def ended_logins(self):
                return []

            def write_counts(self, counter, folder):
                own, others = (world.bytes_written[self._host, side] for side in (False, True))
                users = world.bytes_written[self._host, "user"]
                return {
                    1: WriteCount(True, own, world.tools_bytes[self._host]),
                    2: WriteCount(False, others + users, 0),
                }

            def words_of(self, jobs=None):
                return set(world.commands[jobs is not None].split())

            def can_claim(self, pid):
                return world.has_hook

            def working_folders(self):
                return set()

            def has_a_log(self, pid):
                return True

            def signs(self, savers):
                host = self._host
                counts = world.collectives[host], world.work[host]
                flags = world.has_a_second_thread, world.may_meet_unseen
                return [ProcessSigns(host, *counts, world.is_saving, len(world.steps), *flags)]

            def steps(self):
                return world.steps

            def other_jobs_in(self, folder):
                return {world.other_job} - {None}

        patch.setenv("HOME", str(self.root))
        # Each session listens to the debug log, and would go on doing so in later tests.
        patch.setattr(debug, "listen", lambda listener: None)
        patch.setattr(node_state, "require", lambda session: self.node(session.host))
        patch.setattr(node_state, "key", lambda node: KEY)
        patch.setattr(job_files, "staged", lambda node, job: SimpleNamespace(folder=str(self.folder(node["name"]))))
        patch.setattr(sampling, "JobProcesses", Processes)
        patch.setattr(surveying, "JobProcesses", Processes)
        patch.setattr(claiming, "write_counter", lambda folder: "wchar")
        # No time passes between a test's writes, so `_let_hosts_notice` does what this thread would.
        patch.setattr(rewrites.Rewrites, "_start", lambda counter, descriptor: self._counters.append(counter))
        patch.setattr(os, "statvfs", self._statvfs)
        # Or these tests leave over 1,024 ports open, which breaks `select` in the tests after them.
        patch.setattr(peers, "OPEN_SECONDS", 10)
        patch.setattr(gathering, "RETRY_SECONDS", 0)
        patch.setattr(intake, "sync", lambda folder, names: None)
        for module in (intake, files):
            patch.setattr(module, "sync_to_disk", lambda path: None)
        clock = SimpleNamespace(time=lambda: self.now, time_ns=self.now_ns, thread_time=lambda: 0)
        clock.monotonic = clock.time
        for module in (sampling, surveying, committing):
            patch.setattr(module, "time", clock)
        store_ownership = folder.ProtectedFolder.store_ownership

        def note_presence(protected):
            if protected.record_path.exists():
                os.utime(protected.record_path, (self.now, self.now))

        patch.setattr(folder.ProtectedFolder, "note_presence", note_presence)
        patch.setattr(
            folder.ProtectedFolder, "store_ownership", lambda *args: (store_ownership(*args), note_presence(args[0]))
        )

    def node(self, host):
        return {"name": host, "address": "127.0.0.1", "temp_dir": str(self.root / "temp" / host)}

    def now_ns(self):
        return round(self.now * 1e6) * 1000

    def job_dir(self, host):
        """Each host is a cluster of its own in one home, unless they all share it."""
        return self.root / ".raybootstrap/clusters" / ("all" if self.shared else host) / "jobs/job"

    def folder(self, host):
        return self.root / "project" if self.shares_cwd else self.job_dir(host) / "work"

    def used(self, host):
        sizes = {}
        for parent, _, names in os.walk(self.job_dir(host)):
            for name in names:
                try:
                    status = os.lstat(os.path.join(parent, name))
                except FileNotFoundError:
                    continue
                sizes[status.st_ino] = status.st_size
        return sum(sizes.values())

    def _statvfs(self, path):
        """A disk of 0 bytes is one that reports no size."""
        host = str(path).partition("/clusters/")[2].partition("/")[0]
        total = self.disk_bytes.get(host, 1 << 40)
        free = max(0, total - self.used(host)) if host in self.disk_bytes else total
        return SimpleNamespace(f_frsize=1, f_blocks=total, f_bfree=free, f_bavail=free)

    def restart_helper(self, host):
        self._sessions[host] = server.open_session({}, host, host)

    def exchange(self, host, request, seconds):
        if host not in self.up or host in self.unheard:
            raise Failure(error("host-unreachable", [host], "It is off.", "Switch it on."))
        return json.loads(json.dumps(server.answer(self._sessions[host], json.loads(json.dumps(request)))))

    def each(self, hosts, task):
        """One host after another, which is quicker here and the same at every run."""
        futures = {host: Future() for host in hosts}
        for host, future in futures.items():
            try:
                future.set_result(task(host))
            except Exception as problem:
                future.set_exception(problem)
        return Outcomes(futures)

    def _exchange_in_steps(self, host, request, seconds):
        return self.exchange(host, request, seconds)

    def start(self, ranks):
        """Begins an attempt, and returns what each of its hosts then has."""
        self._sessions = {host: server.open_session({}, "all" if self.shared else host, host) for host in self.all}
        self._close_all()
        self.ranks, self.is_saving, self._counters, self.steps = list(ranks), False, [], []
        others = [host for host in self.up if host not in ranks]
        holders = Holders(self, folder.protected_by(self.spec), self.ranks, others, is_alone=len(self.all) == 1)
        holders.silent = lambda: [host for host in self.all if host not in self.up]
        order = (1, round(self.spec.submitted), len(self.attempts))
        past = [PastAttempt((*order[:2], one.number), one.hosts, self.now - (one.ended or 0)) for one in self.attempts]
        self.restored = Restorer(holders, self.log.append).restore(order, self.safe, self.attempts, past, False)
        manifest = self.restored.manifest
        self.guard = Guard(
            holders, self.spec, order, self.restored, self.safe, Signs, self.log.append, lambda: self.now
        )
        self.attempts.append(
            AttemptRecord(len(self.attempts), self.ranks, self.now, resumed_from=manifest and manifest.saved)
        )
        self._next_sample = self._next_presence = self.now
        self.idle(0.01)
        return [self.read(host) for host in ranks]

    def fail(self, lost="", has_exited=False, was_stopped=False):
        """Ends the attempt. Its ranks close their files as they die."""
        self.up = [host for host in self.up if host not in lost]
        self._close_all()
        self.guard.finish(has_exited, was_stopped, [host for host in lost if host in self.ranks])
        saved = self.guard.ledger.current.digest if self.guard.ledger.current else ""
        failure = FailureRecord("", "exit" if has_exited else "host-lost")
        self.attempts[-1] = replace(self.attempts[-1], ended=self.now, failure=failure)
        self.attempts[-1] = replace(self.attempts[-1], has_missed_saves=self.guard.has_missed_saves, saved=saved)
        self.safe = self.guard.ledger.safe
        self.now += 1

    def restart(self, ranks, lost="", **how):
        self.fail(lost, **how)
        return self.start(ranks)

    def reboot(self, host):
        """Brings a host back. What the job wrote there last has its size and time, and not its content."""
        self.up = sorted({*self.up, host})
        for record in (self.job_dir(host) / "snapshots/hosts").glob(f"{host}.json"):
            last_seen = record.stat().st_mtime
            record.write_text(json.dumps({**json.loads(record.read_text()), "boot_id": "earlier"}))
            os.utime(record, (last_seen, last_seen))

    def write(self, host, name, text, closes=True, appends=False, by_other=False, by="python"):
        """`by` is `python`, `compiled` or `shell` in the job, or `user`. Only a Python claims what it writes."""
        if by == "python" and self.has_hook and not by_other and self.guard and self.spec.borrows_its_folder:
            self._claim(host, name)
        self.tools_bytes[host] += len(str(text)) * (by == "shell")
        (self.others_files.add if by_other else self.others_files.discard)(name)
        self.bytes_written[host, "user" if by == "user" else by_other] += len(str(text))
        path = self.folder(host) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._let_hosts_notice()
        file = self._unclosed.pop(path, None) or open(path, "a")  # noqa: SIM115
        if not appends:
            file.truncate(0)
        file.write(str(text))
        file.flush()
        file.close() if closes else self._unclosed.update({path: file})
        self.now += 0.001
        os.utime(path, ns=(self.now_ns(), self.now_ns()))
        (self.open.discard if closes else self.open.add)((host, name))

    def _claim(self, host, name):
        store = snapshot_store.SnapshotStore("all" if self.shared else host, "job")
        claims = Claims(store, host, str(self.folder(host)))
        made = [f"{parent}/" for parent in Path(name).parents if not (self.folder(host) / parent).exists()]
        claims.add([*made * claims.is_folder_shared, name], is_own_finding=True)

    def _let_hosts_notice(self):
        for counter in self._counters:
            counter.read()

    def _close_all(self):
        while self._unclosed:
            self._unclosed.popitem()[1].close()
        self.open = set()

    def read(self, host):
        root = self.folder(host)
        found = (path for path in root.rglob("*") if not path.is_dir() or path.is_symlink())
        found = (
            path for path in found if not path.parent.name.startswith((".raybootstrap-claims", ".raybootstrap-copies"))
        )
        return {
            str(path.relative_to(root)): f"-> {os.readlink(path)}" if path.is_symlink() else path.read_text()
            for path in found
        }

    def set_aside(self, host):
        root = self.job_dir(host) / "set-aside"
        return {
            str(path.relative_to(root)).partition("/")[2]: path.read_text()
            for path in root.rglob("*")
            if path.is_file()
        }

    def copies(self, host):
        store = snapshot_store.SnapshotStore("all" if self.shared else host, "job")
        return sorted(path.read_text() for path in store.copies.glob("*"))

    def train(self, seconds, **how):
        self.idle(seconds, trains=True, **how)

    def idle(self, seconds, trains=False, runs=False, copies=True, step=0.05, meets=False):
        """Lets time pass, in which the controller does all that is due. `meets`: collectives, as in an evaluation."""
        end = self.now + seconds
        while True:
            if self.now >= self._next_sample:
                self._look(copies)
            if self.now >= end:
                return
            self.now = min(end, max(self._next_sample, self.now + step))
            if trains and self.has_optimizer:
                self.step_the_optimizer()
            for host in self.ranks:
                self.collectives[host] += trains or meets
                self.work[host] += trains or meets or runs

    def step_the_optimizer(self):
        self.steps.append((self.now_ns(), len(self.steps) + 1))

    def _look(self, copies):
        guard = self.guard
        if self.now >= self._next_presence:
            self._next_presence = self.now + sampling.TOUCH_SECONDS
            guard.presence_step()
        for step in (guard.watch_step, guard.committer.step, *[guard.copier.step] * (3 * copies)):
            try:
                step()
            except Failure as failure:
                assert failure.findings[0].code != "internal-error", failure.findings[0].message
        self._next_sample, self.safe = self.now + guard.watcher.pause, guard.ledger.safe
