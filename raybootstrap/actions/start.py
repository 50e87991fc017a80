"""Carries out a plan: starts Ray on the hosts, and sees that Ray itself shows them."""

import secrets
import threading
import time

from raybootstrap.actions.down import stop_nodes
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.findings import Failure, Finding, error
from raybootstrap.model.plan import HostPlan, Member, Plan
from raybootstrap.transport.fleet import Fleet

START_SECONDS = 180
JOIN_SECONDS = 60
ACCEPT_SECONDS = 45


class Start:
    def __init__(self, fleet: Fleet, plan: Plan, emit: Emit) -> None:
        self._fleet, self._plan, self._emit = fleet, plan, emit
        self._starting = {host.name: host for host in plan.hosts if host.action != "keep"}
        self._members = [Member(**dict(host)).model_dump() for host in plan.hosts]
        self._touched: set[str] = set()
        self._give_up = threading.Event()

    def run(self) -> None:
        keeps_head = self._plan.head.action == "keep"
        token = self._fleet.ask_head("node.read_token") if keeps_head else secrets.token_hex(32)
        before = self._fleet.ask_head("ray_api.alive_nodes") if keeps_head else []
        stale = [host.name for host in self._starting.values() if host.action == "restart"]
        stop_nodes(self._fleet, stale, self._emit).or_raise()
        try:
            self._fleet.each(self._starting, lambda name: self._start(self._starting[name], token)).or_raise()
            self._await_nodes({node["id"] for node in before if node["name"] in self._starting})
            if keeps_head:
                self._fleet.ask_head("node.set_members", members=self._members)
                self._prove_jobs()
        except Failure as failure:
            raise Failure(*failure.findings, *self._undo()) from None
        except KeyboardInterrupt:
            self._undo()
            raise
        for host in self._plan.hosts:
            state = "already in Ray" if host.action == "keep" else "in Ray"
            self._emit(Progress(host.name, f"{state}{f' with {len(host.gpus)} GPUs' if host.gpus else ''}", True))

    def _start(self, host: HostPlan, token: str) -> None:
        try:
            self._emit(Progress(host.name, "starting Ray"))
            self._touched.add(host.name)
            self._fleet.call(
                host.name, "node.start", node=self._record(host), env=host.env, unset=host.unset, token=token
            )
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
            "members": self._members if host.is_head else [],
        }

    def _await_ray_start(self, host: HostPlan) -> bool:
        """False if another host has failed meanwhile."""
        # Workers wait for the head, so a slow head must be the one to run out of time.
        deadline = time.monotonic() + START_SECONDS + (0 if host.is_head else 10)
        while (status := self._fleet.call(host.name, "node.await_start", seconds=1)) is None:
            if self._give_up.is_set():
                return False
            if time.monotonic() > deadline:
                raise self._failed("ray-start-failed", host.name, f"`ray start` did not end in {START_SECONDS} s")
        if status:
            raise self._failed("ray-start-failed", host.name, f"`ray start` exited with status {status}")
        return True

    def _prove_jobs(self) -> None:
        if refusal := self._fleet.ask_head("ray_api.offer_job", ACCEPT_SECONDS + 30, seconds=ACCEPT_SECONDS):
            raise self._failed("ray-rejects-jobs", self._plan.head.name, f"Ray accepts no job. {refusal}")

    def _await_nodes(self, replaced: set[str]) -> None:
        """A node that was replaced lingers in Ray for a while, and must not pass for the new one."""
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            nodes = self._fleet.ask_head("ray_api.alive_nodes")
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
        log = self._fleet.call(name, "node.explain_failure")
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
