"""What only the head's watcher does: it hears the others, cordons hosts, and keeps the fence and the controllers up."""

from __future__ import annotations

import threading
import time

from raybootstrap.core.debug import ignoring
from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Heard
from raybootstrap.core.health.triage import Triage
from raybootstrap.core.jobs.records import JobState, age_of
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import cordon_store, fence, health_files
from raybootstrap.onhost.health.head_link import Answer, Report
from raybootstrap.onhost.jobs import admission, job_copies, job_files, resumption
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session
from raybootstrap.onhost.system.files import write_record

# Every host reports more often than this.
IN_DOUBT_SECONDS = 35
LONGEST_PAUSE_SECONDS = 300


class HeadWatcher:
    def __init__(self, node: NodeRecord) -> None:
        self._node, self._cluster = node, node["cluster"]
        self._triage, self._lock = Triage(), threading.Lock()
        self._cordons = cordon_store.read(self._cluster)
        self._has_heard_of_faults = False
        self._heard: dict[str, float] = {}
        self._begun = time.monotonic()
        self._jobs: dict[str, JobState] = {}
        # By job: how often it has been revived in a row, and when it next may be.
        self._revivals: dict[str, tuple[int, float]] = {}

    def hear(self, report: Report) -> Answer:
        is_given_up = False
        with ignoring(Refusal, because="the host asks again"):
            if report["was_cut_off"]:
                alive = dashboard_api.alive_nodes(Session({}, self._cluster, self._node["name"]), seconds=2)
                is_given_up = all(one["name"] != report["host"] for one in alive)
        with self._lock:
            self._triage.hear(report["host"], report["lasting"], report["passing"], time.monotonic())
            self._has_heard_of_faults |= bool(report["lasting"] or report["passing"])
            if cordons.newest([*report["cordons"], *self._cordons.values()]) != self._cordons:
                cordon_store.merge(self._cluster, report["cordons"])
                self._cordons = cordon_store.read(self._cluster)
            self._heard[report["host"]] = time.monotonic()
            known = ((job, self._state_of(job), age) for job, age in report["jobs"].items())
            newer = {job: state for job, state, age in known if state and list(age_of(state)) > age}
            return Answer(cordons=list(self._cordons.values()), jobs=newer, is_given_up=is_given_up)

    def note_who_reports(self) -> None:
        with self._lock:
            heard = Heard(hosts=dict(self._heard))
        folder, since = health_files.folder_of(self._node), time.monotonic() - IN_DOUBT_SECONDS
        if folder.exists():
            write_record(folder / "heard.json", heard, sync=False)
            health_files.mark_doubt(self._node, since > self._begun and health_files.has_lost_most(self._node, since))

    def mind_the_jobs(self) -> None:
        """Gives a job that recovers a new controller if its own has been killed, and the line a new dispatcher."""
        admission.keep_the_line_moving(self._node)
        self._jobs = {job: copy["state"] for job, copy in job_copies.live(self._cluster, self._node["name"]).items()}
        for job in (job for job, state in self._jobs.items() if state["exit_status"] is None):
            count, not_before = self._revivals.get(job, (0, 0))
            has_run_here = (job_files.private_dir(self._node, job) / "runner.json").exists()
            if has_run_here and time.monotonic() > not_before and resumption.revive(self._node, job):
                count = count + 1 if time.monotonic() < not_before + LONGEST_PAUSE_SECONDS else 1
                self._revivals[job] = count, time.monotonic() + min(2 ** min(count, 10), LONGEST_PAUSE_SECONDS)

    def decide(self) -> None:
        with self._lock:
            if self._has_heard_of_faults:
                self._cordon_the_faulty()
            self._cordons = cordon_store.read(self._cluster)

    def mend_the_fence(self) -> None:
        if self._cordons and node_state.start_status(self._node) == 0:
            fence.apply(self._node)

    def _state_of(self, job: str) -> JobState | None:
        copy = None if job in self._jobs else job_copies.read(self._cluster, self._node["name"], job)
        return copy["state"] if copy else self._jobs.get(job)

    def _cordon_the_faulty(self) -> None:
        barred, members = cordon_store.reasons(self._cluster), node_state.members_of_cluster(self._node)
        in_service = [member["name"] for member in members if member["gpus"] and member["name"] not in barred]
        due = self._triage.due(in_service, time.monotonic())
        cordon_store.change(self._cluster, due, lambda old: cordons.for_faults(old, due[old["host"]], time.time()))
