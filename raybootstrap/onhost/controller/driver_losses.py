"""Notices when Ray would run a driver's task or actor again without its save, so that the job restarts instead."""

from __future__ import annotations

import math
import time
from typing import Iterable

from raybootstrap.core.checkpoints import drivers
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import FailureRecord, LogRecord
from raybootstrap.onhost.checkpoints.guard import Guard
from raybootstrap.onhost.controller.snapshot_hosts import SnapshotHosts
from raybootstrap.onhost.ray_adapter import private_api

# A driver that does not retry exits within this time, with a traceback that says more.
OWN_EXIT_SECONDS = 2
# A busy Ray learns of a worker's end within this time, and is asked so often until then. Not every saver is a worker.
RAY_LEARNS_SECONDS, ASK_SECONDS = 15, 1


class DriverLosses:
    def __init__(self, guard: Guard, hosts: SnapshotHosts) -> None:
        self._guard, self._hosts = guard, hosts
        self._looked_at: tuple[set[str], Manifest | None] = (set(), None)
        self._death: tuple[float, FailureRecord] | None = None
        # By host and pid: when each process that has saved was first seen to be gone, until Ray has said why.
        self._ended: dict[tuple[str, str], float] = {}
        self._asked_at = -math.inf
        # By host, as it last answered: a checkpoint whose saver still ran there.
        self._being_saved: dict[str, str] = {}

    @property
    def has_lost_a_worker(self) -> bool:
        return self._death is not None

    def note_output(self, records: Iterable[LogRecord]) -> None:
        for death in filter(None, (drivers.WORKER_DIED.search(record["text"]) for record in records)):
            host = next((host for host, address in self._hosts.addresses().items() if address == death[1]), "")
            report = self._guard.watcher.reports.get(host)
            if report and not self._death and (name := report["savers"].get(death[2])):
                summary = f"a worker that had saved {name} died on {host}"
                self._death = time.monotonic(), FailureRecord(summary, "exit", host, last_lines=(death.string,))

    def note_reports(self) -> None:
        for host, report in self._guard.watcher.reports.items():
            running = report["savers"].keys() - set(report["ended_savers"])
            self._being_saved[host] = min((report["savers"][pid] for pid in running), default="")
        self._look_for_memory_kills()

    def _look_for_memory_kills(self) -> None:
        """Ray prints nothing as its memory monitor kills an actor, so it is asked about each saver that ends."""
        now, reports = time.monotonic(), self._guard.watcher.reports
        ended = ((host, pid) for host, report in reports.items() for pid in report["ended_savers"])
        recent = [saver for saver in ended if now - self._ended.setdefault(saver, now) < RAY_LEARNS_SECONDS]
        if not recent or now - self._asked_at < ASK_SECONDS:
            return
        self._asked_at, known, addresses = now, private_api.killed_for_memory(), self._hosts.addresses()
        for host, pid in (saver for saver in recent if (addresses.get(saver[0]), saver[1]) in known):
            self._ended[host, pid] = -math.inf
            if known[addresses[host], pid] and not self._death:
                summary = f"Ray killed a worker that had saved {reports[host]['savers'][pid]} on {host}"
                self._death = now, FailureRecord(f"{summary}, since the host ran out of memory", "exit", host)

    def failure(self) -> FailureRecord | None:
        if self._death and time.monotonic() - self._death[0] > OWN_EXIT_SECONDS:
            return self._death[1]
        # This is asked several times a second, and a snapshot may have very many files.
        lost, current = self._hosts.lost, self._guard.ledger.current
        if lost == self._looked_at[0] and current is self._looked_at[1]:
            return None
        self._looked_at = lost, current
        stranded = (file for file in self._guard.stranded_on(lost) if file.role == "save")
        saved = [(file.writer, file.name) for file in stranded if drivers.is_resumed_from(file.name, file.size)]
        # Shared storage strands no file, but Ray's own retry could load a cut save, and Tune would give the trial up.
        saved += ((host, name) for host in sorted(lost) if (name := self._being_saved.get(host)))
        return next((root_cause.of_host(host, f"the job had saved {name} there") for host, name in saved), None)
