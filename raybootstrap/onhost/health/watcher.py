"""Samples this host's health, stores what it sees, and keeps the sure faults for the head."""

from __future__ import annotations

import threading
import time

from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health.records import GpuSample, HealthEvent, HealthState, Watched
from raybootstrap.core.health.tracker import Tracker
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import gpu_samples, host_samples
from raybootstrap.onhost.store import health_files
from raybootstrap.onhost.system.files import write_record
from raybootstrap.onhost.system.repeat import repeat

TICK_SECONDS = 2
MOST_UNREPORTED = 50


class Watcher:
    def __init__(self, node: NodeRecord, watched: Watched) -> None:
        self._node, self._watched, self._folder = node, watched, health_files.folder_of(node)
        self._tracker = Tracker([Gpu.of(gpu) for gpu in watched["gpus"]], watched["ignored"])
        self._lock = threading.Lock()
        self._gpus: GpuSample | None = None
        self._unsaved: list[HealthEvent] = []
        self._unreported: list[HealthEvent] = []
        # A cordoned host's GPUs are not held open, so that they can be reset.
        self.is_cordoned = False
        # Whether this is a container that has lost the right to its GPUs.
        self.lacks_its_gpus = False

    def start(self) -> None:
        parts = [self._follow_the_host, self._save_state, self._save_history]
        for part in [*parts, self._follow_the_gpus] if self._watched["gpus"] else parts:
            repeat(part, lambda: TICK_SECONDS)

    def faults(self) -> tuple[list[HealthEvent], list[HealthEvent]]:
        """Returns the sure faults that the host shows now, and those that have passed and were not yet reported."""
        with self._lock:
            return [event for event in self._tracker.open if event["severity"] == "error"], self._unreported

    def note_reported(self, passing: list[HealthEvent]) -> None:
        with self._lock:
            self._unreported = [event for event in self._unreported if event not in passing]

    def _follow_the_gpus(self) -> None:
        uuids = [gpu["uuid"] for gpu in self._watched["gpus"]]
        for sample in gpu_samples.follow(self._folder, uuids, may_hold=lambda: not self.is_cordoned):
            with self._lock:
                self._gpus = sample
                self.lacks_its_gpus = gpu_samples.is_denied_to_the_container(sample)
                if self.lacks_its_gpus:
                    self._note(self._tracker.note_container_without_gpus(time.time()))
                else:
                    self._note(self._tracker.take_gpus(sample, time.time()))

    def _follow_the_host(self) -> None:
        for sample in host_samples.follow(self._watched, self._node["temp_dir"]):
            with self._lock:
                self._note(self._tracker.take_host(sample, time.time()))

    def _note(self, events: list[HealthEvent]) -> None:
        passing = [event for event in events if event["severity"] == "error" and event not in self._tracker.open]
        self._unreported = [*self._unreported, *passing][:MOST_UNREPORTED]
        self._unsaved = [*self._unsaved, *events][: health_files.KEPT_EVENTS]

    def _save_state(self) -> None:
        with self._lock:
            state = HealthState(time=time.time(), gpus=self._gpus, open=self._tracker.open)
        # Or it would make the node's folder again, after `down`.
        if self._folder.exists():
            write_record(self._folder / "now.json", state, sync=False)

    def _save_history(self) -> None:
        if events := self._unsaved:
            health_files.add_to_history(self._node["cluster"], self._node["name"], events)
            with self._lock:
                self._unsaved = self._unsaved[len(events) :]
