"""The process that watches one host until its Ray node is stopped."""

from __future__ import annotations

import fcntl
import os
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health.records import GpuSample, HealthEvent, HealthState, Watched
from raybootstrap.core.health.tracker import Tracker
from raybootstrap.core.jobs.records import age_of
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import cordon_news, cordon_store, gpu_samples, head_link, health_files, host_samples
from raybootstrap.onhost.jobs import job_copies
from raybootstrap.onhost.node import node_state, rejoin
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import require_record, write_record
from raybootstrap.onhost.system.notify import Notifier
from raybootstrap.onhost.system.timeouts import Task

if TYPE_CHECKING:
    from raybootstrap.onhost.health.head_watcher import HeadWatcher

TICK_SECONDS = 2
# A host that has no fault reports to learn of cordons, and more often of jobs that recover.
QUIET_SECONDS, BUSY_SECONDS = 25, 3
# After a cut, Ray may take this long to give the host up.
REJOIN_SECONDS = 60
MOST_UNSENT, MOST_LOGGED = 50, 100


class Watcher:
    """Each part runs on a thread of its own, so that a hung driver or mount stops no other."""

    def __init__(self, node: NodeRecord) -> None:
        self._node, self._cluster, self._folder = node, node["cluster"], health_files.folder_of(node)
        self._watched = require_record(self._folder / "watched.json", Watched)
        self._tracker = Tracker([Gpu.of(gpu) for gpu in self._watched["gpus"]], self._watched["ignored"])
        self._head = _head_watcher(node) if node["is_head"] else None
        self._lock = threading.Lock()
        self._gpus: GpuSample | None = None
        self._unsaved: list[HealthEvent] = []
        self._unsent: list[HealthEvent] = []
        self._reported: list[HealthEvent] = []
        self._last_report, self._may_rejoin_until = float("-inf"), 0.0
        self._is_cordoned = self._was_cut_off = False
        self._logged: set[str] = set()

    def start(self) -> None:
        parts: list[Callable[[], object]] = [self._follow_the_host, self._save_state, self._save_history, self._report]
        parts += [self._follow_the_gpus] if self._watched["gpus"] else []
        if head := self._head:
            parts += [partial(head_link.serve, self._node, head.hear), head.decide, head.mend_the_fence]
            parts += [head.note_who_reports, head.mind_the_jobs]
            if line := self._watched["notify"]:
                notifier = Notifier(line, self._cluster, Path.home(), os.environ, lambda text: self._log(f"{text}\n"))
                parts.append(partial(cordon_news.tell_of_new_ones, self._cluster, notifier))
        for part in parts:
            Task(partial(self._repeat, part))

    def _repeat(self, part: Callable[[], object]) -> None:
        while True:
            try:
                part()
            except Exception as problem:
                if repr(problem) not in self._logged and len(self._logged) < MOST_LOGGED:
                    self._logged.add(repr(problem))
                    self._log(traceback.format_exc())
            time.sleep(TICK_SECONDS)

    def _log(self, text: str) -> None:
        try:
            os.write(2, text.encode(errors="replace"))
        except OSError:
            # The disk is full, and there is nowhere else to say so. It is tried again the next time.
            self._logged.clear()

    def _follow_the_gpus(self) -> None:
        uuids = [gpu["uuid"] for gpu in self._watched["gpus"]]
        for sample in gpu_samples.follow(self._folder, uuids, may_hold=lambda: not self._is_cordoned):
            with self._lock:
                self._gpus = sample
                self._note(self._tracker.take_gpus(sample, time.time()))

    def _follow_the_host(self) -> None:
        for sample in host_samples.follow(self._watched, self._node["temp_dir"]):
            with self._lock:
                self._note(self._tracker.take_host(sample, time.time()))

    def _note(self, events: list[HealthEvent]) -> None:
        passing = [one for one in events if one["severity"] == "error" and one not in self._tracker.open]
        self._unsent = [*self._unsent, *passing][:MOST_UNSENT]
        self._unsaved = [*self._unsaved, *events][: health_files.KEPT_EVENTS]

    def _save_state(self) -> None:
        with self._lock:
            state = HealthState(time=time.time(), gpus=self._gpus, open=self._tracker.open)
        # Or it would make the node's folder again, after `down`.
        if self._folder.exists():
            write_record(self._folder / "now.json", state, sync=False)

    def _save_history(self) -> None:
        if events := self._unsaved:
            health_files.add_to_history(self._cluster, self._node["name"], events)
            with self._lock:
                self._unsaved = self._unsaved[len(events) :]

    def _report(self) -> None:
        name, known = self._node["name"], cordon_store.read(self._cluster)
        self._is_cordoned = name in known and known[name]["reason"] is not None
        with self._lock:
            lasting, passing = [one for one in self._tracker.open if one["severity"] == "error"], self._unsent
        jobs = {job: list(age_of(copy["state"])) for job, copy in job_copies.live(self._cluster, name).items()}
        was_cut_off = self._was_cut_off or time.monotonic() < self._may_rejoin_until
        has_news = was_cut_off or lasting != self._reported or passing or (lasting and not self._is_cordoned)
        if not has_news and time.monotonic() - self._last_report < (BUSY_SECONDS if jobs else QUIET_SECONDS):
            return
        report = head_link.Report(
            host=name,
            lasting=lasting,
            passing=passing,
            cordons=list(known.values()),
            jobs=jobs,
            was_cut_off=was_cut_off,
        )
        if not (answer := self._head.hear(report) if self._head else self._tell_the_head(report)):
            return
        with self._lock:
            self._reported, self._unsent = lasting, self._unsent[len(passing) :]
        self._last_report = time.monotonic()
        cordon_store.merge(self._cluster, answer["cordons"])
        for job, state in answer["jobs"].items():
            job_copies.update(self._cluster, name, job, state)
        if answer["is_given_up"] and rejoin.restart_ray(self._node):
            self._may_rejoin_until = 0
            self._log("Ray had given this host up while it was cut off, and has been started again.\n")

    def _tell_the_head(self, report: head_link.Report) -> head_link.Answer | None:
        try:
            answer = head_link.tell(self._node, report)
        except OSError as problem:
            # A refusal is no cut: the head's watcher is not running, and `status` says so.
            self._was_cut_off |= not isinstance(problem, ConnectionError)
            health_files.mark_doubt(self._node, True)
            return None
        if self._was_cut_off:
            self._was_cut_off, self._may_rejoin_until = False, time.monotonic() + REJOIN_SECONDS
        health_files.mark_doubt(self._node, False)
        return answer


def _head_watcher(node: NodeRecord) -> HeadWatcher:
    # A worker saves the memory of these imports.
    from raybootstrap.onhost.health.head_watcher import HeadWatcher

    return HeadWatcher(node)


def main() -> None:
    node = node_state.current()
    folder = health_files.folder_of(node)
    try:
        fcntl.flock(os.open(folder / "watcher.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("This host has a watcher already.")
    write_record(folder / "watcher.json", processes.identity(os.getpid()), sync=False)
    Watcher(node).start()
    processes.give_back_free_memory()
    while Path(node["temp_dir"], "node.json").exists():
        time.sleep(QUIET_SECONDS)
