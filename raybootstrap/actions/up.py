"""`up`: plan, converge, and prove."""

from collections.abc import Sequence

from raybootstrap.actions import check, cordon, jobs, resume, runtime, watching
from raybootstrap.actions.down import confirm_origin
from raybootstrap.actions.early_import import EarlyImport
from raybootstrap.actions.locks import Locks
from raybootstrap.actions.plan import plan
from raybootstrap.actions.start import Start
from raybootstrap.core.findings import Failure, Finding, bad_usage, error, has_errors, merged, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Node
from raybootstrap.model.results import PlanResult, UpResult
from raybootstrap.onhost.node.lock import Acquired
from raybootstrap.planning import changes
from raybootstrap.transport.fleet import Fleet

MOST_TAKEN_PORTS = 3


def up(
    fleet: Fleet, emit: Emit, quick_check: CheckOptions | None, force: bool = False, min_hosts: int | None = None
) -> UpResult:
    early = EarlyImport(fleet, quick_check)
    try:
        return _up(fleet, emit, quick_check, early, force, min_hosts)
    finally:
        early.end()


def _up(
    fleet: Fleet, emit: Emit, quick_check: CheckOptions | None, early: EarlyImport, force: bool, min_hosts: int | None
) -> UpResult:
    listed = list(fleet.hosts)
    if min_hosts and min_hosts > len(listed):
        raise bad_usage(f"--min-hosts is {min_hosts}, and only {len(listed)} are listed.", "Lower it.")
    excuses: list[Finding] = []
    with Locks(fleet, "up", emit) as locks:
        while True:
            planned, findings = _converge(fleet, locks, emit, early, force)
            try:
                more = _leave_out_the_broken(fleet, findings, min_hosts, emit) if min_hosts else None
            except Failure as failure:
                findings, more = [*findings, *failure.findings], None
            if not more:
                break
            excuses += more
    is_sound = not has_errors(findings)
    checked = check.quick_check(fleet, quick_check, emit, early.job) if quick_check and is_sound else None
    findings = [*excuses, *findings, *(checked.findings if checked else ())]
    left_out = tuple(name for name in listed if name not in fleet.hosts)
    return UpResult(**{**dict(planned), "findings": merged(findings)}, check=checked, left_out=left_out)


def _converge(
    fleet: Fleet, locks: Locks, emit: Emit, early: EarlyImport, force: bool, taken_ports: Sequence[tuple[str, int]] = ()
) -> tuple[PlanResult, list[Finding]]:
    planned, start = plan(fleet, emit, taken_ports), None
    try:
        if planned.changes_something and _is_stale(planned, _lock(locks, planned), locks):
            planned = plan(fleet, emit, taken_ports)
            _lock(locks, planned)
        if planned.plan and planned.plan.builds_runtime:
            runtime.build(fleet, planned, emit)
            planned = plan(fleet, emit, taken_ports)
        # With --min-hosts, this may not be the last plan, so its findings wait.
        emit(planned.model_copy(update={"findings": () if planned.exit_status else _but_jobs(planned)}))
        if not planned.plan:
            return planned, [*_but_jobs(planned)]
        hosts = {**planned.facts, **planned.dropped}
        restarted = (host.name for host in planned.plan.hosts if host.action == "restart")
        working = [name for name in restarted if changes.is_working(name, planned.facts)]
        confirm_origin(fleet, hosts, [*working, *planned.plan.removed], force)
        jobs.clear_the_way(fleet, hosts, planned.plan.kills_jobs, "`up`", force)
        start = Start(fleet, planned, emit, early.begin)
        start.run()
        copies = {name: [one.as_record() for one in facts.cordons] for name, facts in planned.facts.items()}
        health = [*cordon.bring_in_step(fleet, copies), *watching.start(fleet, planned)]
        if any(facts.has_jobs_to_recover for facts in planned.facts.values()):
            health += resume.resume_jobs(fleet, emit)
        return planned, [*_but_jobs(planned), *start.warnings, *health]
    except Failure as failure:
        if not start or not set(start.taken_ports) - set(taken_ports) or len(taken_ports) >= MOST_TAKEN_PORTS:
            return planned, [*_but_jobs(planned), *failure.findings]
        emit(Note(f"{failure.findings[0].message} Planning around it."))
        return _converge(fleet, locks, emit, early, force, [*taken_ports, *start.taken_ports])


def _but_jobs(planned: PlanResult) -> tuple[Finding, ...]:
    """The plan's findings, less its warning about running jobs, which the caller acts on."""
    return tuple(finding for finding in planned.findings if finding.code != "jobs-running")


def _lock(locks: Locks, planned: PlanResult) -> dict[str, Acquired]:
    return locks.acquire([*planned.facts, *(name for name, one in planned.dropped.items() if one)]).or_raise()


def _is_stale(planned: PlanResult, now: dict[str, Acquired], locks: Locks) -> bool:
    """Whether another command has been at work since the hosts were probed."""

    def identity(node: Node | None) -> object:
        return node and (node.fingerprint, node.running, node.roster)

    assert planned.plan
    ports = set(planned.plan.ports.model_dump().values())
    return locks.had_to_wait or any(
        identity(facts.node) != identity(Node.model_validate(now[name]["node"]) if now[name]["node"] else None)
        or ports.intersection(now[name]["used_ports"]) - facts.used_ports
        for name, facts in planned.facts.items()
    )


def _leave_out_the_broken(fleet: Fleet, findings: list[Finding], least: int, emit: Emit) -> list[Finding] | None:
    """Takes the hosts that the errors name out of the fleet, and returns a warning for each. None if none is named."""
    inventory = fleet.inventory
    errors = [one for one in findings if one.severity == "error" and one.code != "cluster-locked"]
    # The source's own errors may name hosts that it did not list, like an instance that is stopped.
    of_source = [one for one in inventory.findings if one.severity == "error" and one.hosts]
    faults = [one for one in errors if one.hosts and (of_source or not fleet.hosts.keys().isdisjoint(one.hosts))]
    broken = {host for fault in faults for host in fault.hosts}
    rest = inventory.only(fleet.hosts.keys() - broken)
    if not broken:
        return None
    if not rest or len(rest.hosts) < least:
        message = f"Only {len(rest.hosts) if rest else 0} hosts are sound, and --min-hosts is {least}."
        raise Failure(error("too-few-hosts", [], message, "Mend the hosts that are named, or lower it."))
    if inventory.head in broken and not inventory.head_may_move:
        remedy = "Mend it, name another, or remove `head` from the inventory."
        raise Failure(error("too-few-hosts", [inventory.head], "The head can't be left out.", remedy))
    emit(Note(f"Going on without {fold(sorted(broken))}."))
    fleet.use(rest.model_copy(update={"findings": tuple(one for one in rest.findings if one not in of_source)}))
    return [
        warning("host-left-out", one.hosts, f"Left out for {one.code}: {one.message}", one.remedy) for one in faults
    ]
