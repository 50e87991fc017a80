"""Carries out a plan: starts Ray on the hosts, and waits until Ray lists them all."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from raybootstrap.actions.lifecycle import services, start_failure
from raybootstrap.actions.lifecycle.down import stop_nodes
from raybootstrap.core import copied_variables
from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.core.records import MemberRecord, NodeRecord
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.plan import HostPlan
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost import probe
from raybootstrap.onhost.jobs import staging
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.node.start_failure import gather as gather_evidence
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.ray_adapter import start as ray_start
from raybootstrap.planning.changes import stragglers
from raybootstrap.transport import keys
from raybootstrap.transport.fleet import Fleet

JOIN_SECONDS = 60
# Beside the head, this many hosts know how to reach the rest, in case the head is the one to be removed.
ROSTER_COPIES = 3


class RayStarter:
    def __init__(
        self, fleet: Fleet, planned: PlanResult, voters: list[str], emit: Emit, on_starting: Callable[[str], None]
    ) -> None:
        """Prepares to carry out the plan. `on_starting` is called for each host as soon as its Ray is starting."""
        assert planned.plan
        self._voters, self._on_starting = voters, on_starting
        self._fleet, self._planned, self._plan, self._emit = fleet, planned, planned.plan, emit
        self._starting = {host.name: host for host in self._plan.hosts if host.action != "keep"}
        self._members = [host.as_record() for host in self._plan.hosts]
        known = [*fleet.hosts.values(), *stragglers(planned.facts, planned.dropped)]
        self._roster = [host.ssh_settings.model_dump() for host in known]
        self._roster_hosts = {self._plan.head.name, *list(fleet.hosts)[:ROSTER_COPIES]}
        self._drivers: list[str] = []
        self._touched: set[str] = set()
        self._give_up = threading.Event()
        self._head_is_up = threading.Event()
        # One for each running driver that could not be staged on a new host.
        self.warnings: list[Finding] = []
        # The (host, port) pairs that Ray could not bind. The next plan avoids them.
        self.taken_ports: list[tuple[str, int]] = []

    def announce(self) -> None:
        """Reports each host as being in Ray."""
        for host in self._plan.hosts:
            state = "already in Ray" if host.action == "keep" else "in Ray"
            self._emit(Progress(host.name, f"{state}{f' with {len(host.gpus)} GPUs' if host.gpus else ''}", True))

    def run(self) -> None:
        """Stops removed and outdated nodes, and starts the missing ones. On failure, stops what it has started."""
        fleet, keeps_head = self._fleet, self._plan.head.action == "keep"
        token = fleet.ask_head(lifecycle.read_token) if keeps_head else secrets.token_hex(32)
        key = services.key_of_running_cluster(fleet) if keeps_head else keys.new_key()
        before = fleet.ask_head(dashboard_api.alive_nodes) if keeps_head else []
        stale = [host.name for host in self._starting.values() if host.action == "restart"]
        # Stop the removed hosts first, while the rosters still say how to reach them.
        stop_nodes(fleet, self._plan.removed, self._emit).or_raise()
        stop_nodes(fleet, stale, self._emit).or_raise()
        kept = {host.name: host for host in self._plan.hosts if host.action == "keep"}
        fleet.each(kept, lambda name: self._refresh(kept[name])).or_raise()
        gone = {*self._starting, *self._plan.removed}
        try:
            self._start_all(token, key, keeps_head)
            self._await_nodes({node["id"] for node in before if node["name"] in gone})
        except Failure as failure:
            raise Failure(*failure.findings, *self._undo()) from None
        except KeyboardInterrupt:
            self._undo()
            raise

    def _start_all(self, token: str, key: str, keeps_head: bool) -> None:
        view = self._planned.facts[self._plan.head.name].ray
        jobs = view.jobs if view and keeps_head and self._starting else ()
        self._drivers = [
            job.id
            for job in jobs
            if job.is_ours
            and job.hosts is None
            and (job.is_running or not job.recovers)
            and job.id not in self._plan.kills_jobs
        ]
        if keeps_head:
            self._head_is_up.set()
        outcomes = self._fleet.each(self._starting, lambda name: self._start(self._starting[name], token, key))
        # A worker fails too when its head does, and then is not to blame.
        if failure := outcomes.failures.get(self._plan.head.name):
            others = [
                finding for finding in outcomes.findings if finding.code not in ("ray-start-failed", "host-not-joined")
            ]
            raise Failure(*failure.findings, *others)
        outcomes.or_raise()

    def _refresh(self, host: HostPlan) -> None:
        env, (members, roster) = {name: host.env[name] for name in host.refreshable}, self._members_and_roster(host)
        self._fleet.call(host.name, lifecycle.refresh, members=members, roster=roster, voters=self._voters, env=env)

    def _members_and_roster(self, host: HostPlan) -> tuple[list[MemberRecord], list[dict[str, Any]]]:
        return self._members if host.is_head else [], self._roster if host.name in self._roster_hosts else []

    def _stage_running_drivers(self, name: str) -> None:
        """Stages the running Ray drivers on a new host, since Ray may place their actors there once it joins."""
        for job in self._drivers:
            try:
                self._fleet.call(name, staging.stage, recipe=self._fleet.ask_head(staging.recipe_of_driver, job=job))
            except Failure as failure:
                cause = failure.findings[0]
                message = f"It did not get the folder of {job}, whose actors can't start there. {cause.message}"
                self.warnings.append(warning(cause.code, [name], message, cause.remedy))

    def _start(self, host: HostPlan, token: str, key: str) -> None:
        try:
            self._emit(Progress(host.name, "starting Ray"))
            self._touched.add(host.name)
            node, unset = self._record(host), list(host.unset)
            service = services.order_for(host, self._planned.facts[host.name], self._fleet.inventory, key)
            heads = copied_variables.of_the_network(self._plan.head.env)
            self._fleet.call(
                host.name,
                lifecycle.start,
                node=node,
                env=host.env,
                heads=heads,
                unset=unset,
                token=token,
                service=service,
            )
            self._stage_running_drivers(host.name)
            self._on_starting(host.name)
            if self._await_ray_start(host) and host.is_head:
                self._head_is_up.set()
                self._check_jobs_api()
        except Failure:
            self._give_up.set()
            self._emit(Progress(host.name, "Ray did not start", False))
            raise

    def _record(self, host: HostPlan) -> NodeRecord:
        plan, (members, roster) = self._plan, self._members_and_roster(host)
        return NodeRecord(
            name=host.name,
            cluster=self._fleet.inventory.name,
            instance=plan.instance,
            fingerprint=host.fingerprint,
            is_head=host.is_head,
            head=plan.head.name,
            head_address=f"{plan.head.address}:{plan.ports.gcs}",
            address=host.address,
            python=host.python,
            temp_dir=host.temp_dir,
            command=list(host.command),
            ports=plan.ports.as_record(),
            dashboard_host="127.0.0.1" if plan.dashboard_host == "0.0.0.0" else plan.dashboard_host,
            members=members,
            roster=roster,
            keeper_pid=None,
            origin=self._fleet.inventory.origin,
            epoch=plan.epoch,
            voters=self._voters,
        )

    def _await_ray_start(self, host: HostPlan) -> bool:
        """Waits for `ray start` to finish on a host. Returns False if another host has failed meanwhile."""
        seconds, since = ray_start.START_SECONDS, time.monotonic()
        while (status := self._fleet.call(host.name, lifecycle.await_start, seconds=1)) is None:
            # A worker's time counts from when its head is up.
            if not host.is_head and not self._head_is_up.is_set():
                since = time.monotonic()
            if self._give_up.is_set():
                return False
            if time.monotonic() - since > seconds:
                raise self._start_failure("ray-start-failed", host.name, f"`ray start` did not end in {seconds} s")
        if status == ray_start.UNSUPPORTED_STATUS:
            raise start_failure.unsupported(host, self._fleet.call(host.name, gather_evidence))
        if status and not host.is_head and self._head_has_failed():
            return False
        if status:
            raise self._start_failure("ray-start-failed", host.name, "Ray did not start")
        return True

    def _head_has_failed(self) -> bool:
        """Whether `ray start` failed on the head.

        Raises Failure if the head started and has died since, because no other thread would report that.
        """
        head = self._plan.head.name
        if not self._head_is_up.is_set():
            return head in self._touched and bool(self._fleet.ask_head(lifecycle.await_start, seconds=2))
        node = self._fleet.ask_head(probe.remains)["node"]
        if not node or not node["running"]:
            raise self._start_failure("ray-start-failed", head, "Ray died on the head while the workers were joining")
        return False

    def _check_jobs_api(self) -> None:
        if refusal := self._fleet.ask_head(dashboard_api.offer_job):
            raise self._start_failure("ray-rejects-jobs", self._plan.head.name, f"Ray accepts no job. {refusal}")

    def _await_nodes(self, replaced: set[str]) -> None:
        """Waits until Ray lists every host with all its GPUs.

        `replaced` has the ids of stopped nodes. Ray lists those for a while, and they must not count as the new ones.
        """
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            nodes = self._fleet.ask_head(dashboard_api.alive_nodes)
            gpus = {node["name"]: node["gpus"] for node in nodes if node["id"] not in replaced}
            absent = [host for host in self._plan.hosts if gpus.get(host.name) != len(host.gpus)]
            late = time.monotonic() > deadline
            if not absent and (late or replaced.isdisjoint(node["id"] for node in nodes)):
                return
            if late or any(host.name in gpus for host in absent):
                raise Failure(
                    *(
                        found
                        for host in absent
                        for found in self._not_joined_failure(host, gpus.get(host.name)).findings
                    )
                )
            time.sleep(0.1)

    def _not_joined_failure(self, host: HostPlan, gpus: int | None) -> Failure:
        what = "Ray does not show it" if gpus is None else f"Ray shows {gpus} of its {len(host.gpus)} GPUs"
        if gpus is not None:
            remedy = "Remove --num-gpus from `ray.args`, and compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L` there."
            return Failure(error("host-not-joined", [host.name], f"{what}.", remedy))
        return self._start_failure("host-not-joined", host.name, what)

    def _start_failure(self, code: str, name: str, what: str) -> Failure:
        host, facts, evidence = (
            self._fleet.hosts[name],
            self._planned.facts[name],
            self._fleet.call(name, gather_evidence),
        )
        firewall = None if name == self._plan.head.name else self._plan.firewall
        failure = start_failure.explained(code, what, host, facts, evidence, firewall)
        if isinstance(failure, start_failure.PortTaken):
            self.taken_ports.append((name, failure.port))
        return failure

    def _undo(self) -> list[Finding]:
        self._give_up.set()
        self._emit(Note("Stopping what this run started."))
        return stop_nodes(self._fleet, sorted(self._touched), self._emit).findings
