"""Carries out a plan: starts Ray on the hosts, and sees that Ray itself shows them."""

import contextlib
import secrets
import threading
import time

from raybootstrap.actions.down import stop_nodes
from raybootstrap.core.findings import Failure, Finding, error
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.plan import HostPlan, Member
from raybootstrap.model.results import PlanResult
from raybootstrap.planning.changes import stragglers
from raybootstrap.transport.fleet import Fleet

START_SECONDS = 180
JOIN_SECONDS = 60
ACCEPT_SECONDS = 45
# Beside the head, this many hosts know how to reach the rest, in case the head is the one to be removed.
ARCHIVISTS = 3


class Start:
    def __init__(self, fleet: Fleet, planned: PlanResult, emit: Emit) -> None:
        assert planned.plan
        self._fleet, self._planned, self._plan, self._emit = fleet, planned, planned.plan, emit
        self._starting = {host.name: host for host in self._plan.hosts if host.action != "keep"}
        self._members = [Member(**dict(host)).model_dump() for host in self._plan.hosts]
        known = [*fleet.hosts.values(), *stragglers(planned.facts, planned.dropped)]
        self._roster = [host.way_in.model_dump() for host in known]
        self._archivists = {self._plan.head.name, *list(fleet.hosts)[:ARCHIVISTS]}
        self._drivers: list[str] = []
        self._handing_over = threading.Lock()
        self._touched: set[str] = set()
        self._give_up = threading.Event()

    def run(self) -> None:
        if self._planned.changes_something:
            self._change()
        for host in self._plan.hosts:
            state = "already in Ray" if host.action == "keep" else "in Ray"
            self._emit(Progress(host.name, f"{state}{f' with {len(host.gpus)} GPUs' if host.gpus else ''}", True))

    def _change(self) -> None:
        fleet, keeps_head = self._fleet, self._plan.head.action == "keep"
        token = fleet.ask_head("node.lifecycle.read_token") if keeps_head else secrets.token_hex(32)
        before = fleet.ask_head("ray_adapter.dashboard_api.alive_nodes") if keeps_head else []
        stale = [host.name for host in self._starting.values() if host.action == "restart"]
        # Before anything forgets how to reach the removed ones.
        stop_nodes(fleet, self._plan.removed, self._emit).or_raise()
        stop_nodes(fleet, stale, self._emit).or_raise()
        kept = {host.name: host for host in self._plan.hosts if host.action == "keep"}
        fleet.each(kept, lambda name: self._refresh(kept[name])).or_raise()
        gone = {*self._starting, *self._plan.removed}
        try:
            self._start_all(token, keeps_head)
            self._await_nodes({node["id"] for node in before if node["name"] in gone})
        except Failure as failure:
            raise Failure(*failure.findings, *self._undo()) from None
        except KeyboardInterrupt:
            self._undo()
            raise

    def _start_all(self, token: str, keeps_head: bool) -> None:
        view = self._planned.facts[self._plan.head.name].ray
        jobs = view.jobs if view and keeps_head and self._starting else ()
        self._drivers = [
            job.id for job in jobs if job.is_ours and job.hosts is None and job.id not in self._plan.kills_jobs
        ]
        self._fleet.each(self._starting, lambda name: self._start(self._starting[name], token)).or_raise()

    def _refresh(self, host: HostPlan) -> None:
        env = {name: host.env[name] for name in host.refreshable}
        self._fleet.call(host.name, "node.lifecycle.refresh", changes=self._lists(host), env=env)

    def _lists(self, host: HostPlan) -> dict[str, object]:
        roster = self._roster if host.name in self._archivists else []
        return {"members": self._members if host.is_head else [], "roster": roster}

    def _bring_running_drivers(self, name: str) -> None:
        """Ray may place their actors here as soon as it has joined. The head offers one folder at a time."""
        for job in self._drivers:
            with self._handing_over, contextlib.suppress(Failure):
                recipe = self._fleet.ask_head("jobs.staging.recipe", job=job)
                self._fleet.call(name, "jobs.staging.stage", is_driver=True, **recipe)

    def _start(self, host: HostPlan, token: str) -> None:
        try:
            self._emit(Progress(host.name, "starting Ray"))
            self._touched.add(host.name)
            self._fleet.call(
                host.name, "node.lifecycle.start", node=self._record(host), env=host.env, unset=host.unset, token=token
            )
            self._bring_running_drivers(host.name)
            if self._await_ray_start(host) and host.is_head:
                self._prove_jobs()
        except Failure:
            self._give_up.set()
            self._emit(Progress(host.name, "Ray did not start", False))
            raise

    def _record(self, host: HostPlan) -> dict[str, object]:
        plan = self._plan
        return {
            **host.model_dump(include={"is_head", "address", "python", "temp_dir", "command"}),
            "fingerprint": host.fingerprint,
            "instance": plan.instance,
            "head": plan.head.name,
            "ports": plan.ports.model_dump(),
            "head_address": f"{plan.head.address}:{plan.ports.gcs}",
            "dashboard_host": "127.0.0.1" if plan.dashboard_host == "0.0.0.0" else plan.dashboard_host,
            **self._lists(host),
        }

    def _await_ray_start(self, host: HostPlan) -> bool:
        """False if another host has failed meanwhile."""
        # Workers wait for the head, so a slow head must be the one to run out of time.
        deadline = time.monotonic() + START_SECONDS + (0 if host.is_head else 10)
        while (status := self._fleet.call(host.name, "node.lifecycle.await_start", seconds=1)) is None:
            if self._give_up.is_set():
                return False
            if time.monotonic() > deadline:
                raise self._failed("ray-start-failed", host.name, f"`ray start` did not end in {START_SECONDS} s")
        if status:
            raise self._failed("ray-start-failed", host.name, f"`ray start` exited with status {status}")
        return True

    def _prove_jobs(self) -> None:
        if refusal := self._fleet.ask_head(
            "ray_adapter.dashboard_api.offer_job", ACCEPT_SECONDS + 30, seconds=ACCEPT_SECONDS
        ):
            raise self._failed("ray-rejects-jobs", self._plan.head.name, f"Ray accepts no job. {refusal}")

    def _await_nodes(self, replaced: set[str]) -> None:
        """A node that was replaced lingers in Ray for a while, and must not pass for the new one."""
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            nodes = self._fleet.ask_head("ray_adapter.dashboard_api.alive_nodes")
            gpus = {node["name"]: node["gpus"] for node in nodes if node["id"] not in replaced}
            absent = [host for host in self._plan.hosts if gpus.get(host.name) != len(host.gpus)]
            late = time.monotonic() > deadline
            if not absent and (late or replaced.isdisjoint(node["id"] for node in nodes)):
                return
            if late or any(host.name in gpus for host in absent):
                raise Failure(*(found for host in absent for found in self._absent(host, gpus.get(host.name)).findings))
            time.sleep(0.1)

    def _absent(self, host: HostPlan, gpus: int | None) -> Failure:
        what = "Ray does not show it" if gpus is None else f"Ray shows {gpus} of its {len(host.gpus)} GPUs"
        return self._failed("host-not-joined", host.name, what)

    def _failed(self, code: str, name: str, what: str) -> Failure:
        log = self._fleet.call(name, "node.lifecycle.explain_failure")
        message = "".join([f"{what}. Its logs end:", *(f"\n  {line}" for line in log.splitlines())])
        ports = self._plan.ports
        remedy = (
            "Mend what the log names, and run `up` again. Between the hosts, Ray needs TCP ports "
            f"{ports.gcs} and {ports.node_manager}-{ports.last_worker}."
        )
        return Failure(error(code, [name], message, remedy))

    def _undo(self) -> list[Finding]:
        self._give_up.set()
        self._emit(Note("Stopping what this run started."))
        return stop_nodes(self._fleet, sorted(self._touched), self._emit).findings
