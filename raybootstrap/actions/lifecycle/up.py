"""`up`: makes a plan, carries it out, and checks the cluster."""

from collections.abc import Callable

from raybootstrap.actions.checks import check, cordon
from raybootstrap.actions.checks.early_import import EarlyImport
from raybootstrap.actions.jobs import job_control
from raybootstrap.actions.lifecycle import containers, images, login_variables, resume, runtime, services
from raybootstrap.actions.lifecycle.down import confirm_other_inventory
from raybootstrap.actions.lifecycle.plan import plan
from raybootstrap.actions.lifecycle.start import RayStarter
from raybootstrap.actions.locks import Locks
from raybootstrap.core.cluster import quorum
from raybootstrap.core.cluster.supervision import Mandate
from raybootstrap.core.findings import Failure, Finding, bad_usage, error, has_errors, merged, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Node
from raybootstrap.model.plan import Plan
from raybootstrap.model.results import PlanResult, UpResult
from raybootstrap.onhost.node.lock import Acquired
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.planning import changes
from raybootstrap.transport.fleet import Fleet

MAX_TAKEN_PORTS = 3


def up(
    fleet: Fleet,
    emit: Emit,
    quick_check: CheckOptions | None,
    force: bool = False,
    min_hosts: int | None = None,
    mandate: Mandate | None = None,
) -> UpResult:
    """Brings the cluster to what the inventory describes, and runs the quick check.

    `mandate` limits what it may do. It is given only when `supervise` is the caller.
    """
    listed, early = list(fleet.hosts), EarlyImport(fleet, quick_check)
    if min_hosts and min_hosts > len(listed):
        raise bad_usage(f"--min-hosts is {min_hosts}, and only {len(listed)} are listed.", "Lower it.")
    try:
        with Locks(fleet, "up", emit) as locks:
            converge = _Converge(fleet, locks, emit, early, force, mandate)
            findings = converge.run_without_broken_hosts(min_hosts) if min_hosts else converge.run()
        may_check = not has_errors(findings) and not converge.older_jobs
        checked = check.quick_check(fleet, quick_check, emit, early.job) if quick_check and may_check else None
    finally:
        early.end()
    findings += checked.findings if checked else ()
    left_out = tuple(name for name in listed if name not in fleet.hosts)
    return UpResult(**{**dict(converge.planned), "findings": merged(findings)}, check=checked, left_out=left_out)


class _Done(Exception):
    """Raised by a step to skip the remaining steps."""


class _Converge:
    """The steps of `up` that change the hosts."""

    planned: PlanResult

    def __init__(
        self, fleet: Fleet, locks: Locks, emit: Emit, early: EarlyImport, force: bool, mandate: Mandate | None
    ) -> None:
        self._fleet, self._locks, self._emit, self._early = fleet, locks, emit, early
        self._force, self._mandate, self._listed = force, mandate, list(fleet.hosts)
        # The (host, port) pairs that Ray could not bind.
        self._taken_ports: list[tuple[str, int]] = []
        self._findings: list[Finding] = []
        self._new_containers: set[str] = set()
        # The live jobs that keep an earlier release's services in place.
        self.older_jobs: list[str] = []

    def run(self) -> list[Finding]:
        """Runs the steps and returns their findings. Plans again if Ray finds a planned port taken."""
        steps: list[Callable[[], None]] = [
            self._lock_if_anything_changes,
            self._change_containers,
            self._lay_ray_over_the_image,
            self._build_the_runtime,
            self._show_the_plan,
            self._enforce_mandate,
            self._wait_for_older_jobs,
            self._stop_jobs_or_refuse,
            self._renew_services,
            self._refresh_variables,
            self._start_ray,
            self._spread_cordons,
            self._resume_jobs,
            self._check_kept_head,
        ]
        while True:
            self._make_plan()
            self._findings, taken = [], len(self._taken_ports)
            try:
                for step in steps:
                    step()
            except _Done:
                pass
            except Failure as failure:
                if taken < len(self._taken_ports) and taken < MAX_TAKEN_PORTS:
                    self._emit(Note(f"{failure.findings[0].message} Planning around it."))
                    continue
                self._findings += failure.findings
            return [*_findings_except_running_jobs(self.planned), *self._findings]

    def run_without_broken_hosts(self, min_hosts: int) -> list[Finding]:
        """Runs the steps again and again, leaving out hosts with errors, as long as `min_hosts` remain."""
        left_out_warnings: list[Finding] = []
        while True:
            findings = self.run()
            try:
                more = _leave_out_broken_hosts(self._fleet, findings, min_hosts, self._emit)
            except Failure as failure:
                return [*left_out_warnings, *findings, *failure.findings]
            if not more:
                return [*left_out_warnings, *findings]
            left_out_warnings += more

    @property
    def _plan(self) -> Plan:
        assert self.planned.plan
        return self.planned.plan

    @property
    def _kept_head(self) -> Node | None:
        return self.planned.facts[self._plan.head.name].node if self._plan.head.action == "keep" else None

    @property
    def _voters(self) -> list[str]:
        hosts, head = [host.name for host in self._plan.hosts], self._plan.head.name
        return self._mandate.voters_for(hosts, head) if self._mandate else quorum.voters_for(self._listed, hosts, head)

    @property
    def _changes_membership(self) -> bool:
        head = self._kept_head
        return self.planned.changes_something or (head is not None and list(head.voters) != self._voters)

    def _make_plan(self) -> None:
        self.planned = plan(self._fleet, self._emit, self._taken_ports, self._new_containers)

    def _lock_if_anything_changes(self) -> None:
        """Locks the hosts if the plan changes anything.

        They were probed without a lock, so it plans again if another command has changed them since.
        """
        if not self.planned.plan:
            return
        is_due = self._changes_membership or services.due_for_renewal(self.planned, self._fleet.inventory)
        if is_due and _is_stale(self.planned, self._lock(), self._locks):
            self._make_plan()
            self._lock()

    def _lock(self) -> dict[str, Acquired]:
        dropped = (name for name, state in self.planned.dropped.items() if state)
        return self._locks.acquire([*self.planned.facts, *dropped]).or_raise()

    def _change_containers(self) -> None:
        """Starts, replaces or removes containers. Nothing that runs is touched until every host has the image."""
        if not self.planned.plan or not self._plan.containers:
            return
        self._enforce_mandate()
        if not self._force:
            self._stop_jobs_or_refuse()
        image_id = (
            images.ImageSpreader(self._fleet, self.planned, self._emit).run() if self._fleet.inventory.image else None
        )
        if self._force:
            self._stop_jobs_or_refuse()
        if image_id:
            containers.start(self._fleet, self.planned, image_id, self._emit)
        else:
            containers.remove(self._fleet, self._plan.containers).or_raise()
        self._new_containers |= self._plan.containers.keys()
        self._make_plan()
        self._lock()

    def _lay_ray_over_the_image(self) -> None:
        if self.planned.plan and self._plan.lays_ray:
            images.lay_ray_over(self._fleet, self.planned, self._emit)
            self._make_plan()

    def _build_the_runtime(self) -> None:
        if self.planned.plan and self.planned.plan.builds_runtime:
            runtime.build(self._fleet, self.planned, self._emit)
            self._make_plan()

    def _show_the_plan(self) -> None:
        # With --min-hosts, this may not be the last plan, so its findings wait.
        shown = () if self.planned.exit_status else _findings_except_running_jobs(self.planned)
        self._emit(self.planned.model_copy(update={"findings": shown}))
        if not self.planned.plan:
            raise _Done

    def _enforce_mandate(self) -> None:
        """Raises Failure if the plan goes beyond what `supervise` may do without a person."""
        if not self._mandate:
            return
        if not self._kept_head and self._mandate.has_lapsed(changes.known_heads(self.planned.facts)):
            raise Failure(error("cluster-down", [], "`down` has been run meanwhile.", "Run `raybootstrap up`."))
        if moved := changes.network_moves(self._plan, self.planned.facts, self.planned.findings):
            raise Failure(moved)
        if not self._kept_head and not self._mandate.allows(self._fleet.hosts, self._plan.head.name):
            message = f"Only {fold(self._fleet.hosts)} can take part, and the other hosts may have a head."
            raise Failure(error("too-few-hosts", [], message, "If they are off, run `up --min-hosts N`."))

    def _wait_for_older_jobs(self) -> None:
        head, view = self._kept_head, self.planned.facts[self._plan.head.name].ray
        self.older_jobs = (
            [job.id for job in view.jobs if job.is_ours] if head and view and services.is_older(head) else []
        )
        if not head or not self.older_jobs or (self._force and self.planned.changes_something):
            return
        if self.planned.changes_something:
            raise Failure(services.waiting_for(head, self.older_jobs, "error", "no host can be changed"))
        self._findings.append(services.waiting_for(head, self.older_jobs, "warning", "no job or check can be run"))
        raise _Done

    def _stop_jobs_or_refuse(self) -> None:
        facts = self.planned.facts
        hosts = {**facts, **self.planned.dropped}
        restarted = (host.name for host in self._plan.hosts if host.action == "restart")
        working = [name for name in restarted if changes.is_working(name, facts)]
        confirm_other_inventory(self._fleet, hosts, [*working, *self._plan.removed], self._force)
        to_kill, self.older_jobs = dict.fromkeys([*self._plan.kills_jobs, *self.older_jobs]), []
        job_control.stop_jobs_or_refuse(self._fleet, hosts, to_kill, "`up`", self._force)

    def _renew_services(self) -> None:
        due = services.due_for_renewal(self.planned, self._fleet.inventory)
        self._findings += services.renew(self._fleet, self.planned, due)

    def _refresh_variables(self) -> None:
        login_variables.refresh(self._fleet, self.planned, self._lock, self._emit)

    def _check_kept_head(self) -> None:
        """Offering it a job, as a new head gets, would cost seconds at every `up`."""
        if self._kept_head and (why := self._fleet.ask_head(dashboard_api.agent_silence)):
            message = f"Ray accepts no job, since its agent there does not answer: {why}."
            remedy = "Run `raybootstrap down`, and then `up`."
            raise Failure(error("ray-rejects-jobs", [self._plan.head.name], message, remedy))

    def _start_ray(self) -> None:
        starter = RayStarter(self._fleet, self.planned, self._voters, self._emit, self._early.begin)
        try:
            if self._changes_membership:
                starter.run()
        finally:
            self._taken_ports += [taken for taken in starter.taken_ports if taken not in self._taken_ports]
        starter.announce()
        left = (name for name, state in self.planned.dropped.items() if state and state.own_container)
        self._findings += containers.remove(self._fleet, left).findings
        self._findings += starter.warnings

    def _spread_cordons(self) -> None:
        copies = {name: [record.as_record() for record in facts.cordons] for name, facts in self.planned.facts.items()}
        self._findings += cordon.bring_in_step(self._fleet, copies)

    def _resume_jobs(self) -> None:
        # Also when the head is kept: the `up` that started it may have been interrupted, or have missed a host.
        if any(facts.has_live_jobs for facts in self.planned.facts.values()):
            self._findings += resume.resume_jobs(self._fleet, self._voters, self._emit)


def _findings_except_running_jobs(planned: PlanResult) -> tuple[Finding, ...]:
    """Returns the plan's findings, less its warning about running jobs, which `up` acts on."""
    return tuple(finding for finding in planned.findings if finding.code != "jobs-running")


def _is_stale(planned: PlanResult, now: dict[str, Acquired], locks: Locks) -> bool:
    """Whether another command has changed the hosts since they were probed."""

    def identity(node: Node | None) -> object:
        return node and (node.fingerprint, node.running, node.roster, node.release)

    assert planned.plan
    ports = set(planned.plan.ports.model_dump().values())
    return locks.had_to_wait or any(
        identity(facts.node) != identity(Node.model_validate(now[name]["node"]) if now[name]["node"] else None)
        or ports.intersection(now[name]["used_ports"]) - facts.used_ports
        for name, facts in planned.facts.items()
    )


def _leave_out_broken_hosts(fleet: Fleet, findings: list[Finding], min_hosts: int, emit: Emit) -> list[Finding] | None:
    """Takes the hosts that the errors name out of the fleet, and returns a warning for each. None if none is named."""
    inventory = fleet.inventory
    errors = [finding for finding in findings if finding.severity == "error" and finding.code != "cluster-locked"]
    # The source's own errors may name hosts that it did not list, like an instance that is stopped.
    of_source = [finding for finding in inventory.findings if finding.severity == "error" and finding.hosts]
    faults = [
        fault for fault in errors if fault.hosts and (of_source or not fleet.hosts.keys().isdisjoint(fault.hosts))
    ]
    broken = {host for fault in faults for host in fault.hosts}
    rest = inventory.only(fleet.hosts.keys() - broken)
    if not broken:
        return None
    if not rest or len(rest.hosts) < min_hosts:
        message = f"Only {len(rest.hosts) if rest else 0} hosts are sound, and --min-hosts is {min_hosts}."
        raise Failure(error("too-few-hosts", [], message, "Fix the hosts that are named, or lower it."))
    if inventory.head in broken and not inventory.head_may_move:
        remedy = "Fix it, name another, or remove `head` from the inventory."
        raise Failure(error("too-few-hosts", [inventory.head], "The head can't be left out.", remedy))
    emit(Note(f"Going on without {fold(sorted(broken))}."))
    fleet.use(
        rest.model_copy(update={"findings": tuple(finding for finding in rest.findings if finding not in of_source)})
    )
    return [
        warning("host-left-out", fault.hosts, f"Left out for {fault.code}: {fault.message}", fault.remedy)
        for fault in faults
    ]
