"""What a plan does to the cluster that already runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from raybootstrap.core.cluster import head_choice
from raybootstrap.core.cluster.head_choice import KnownHead
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.names import CHECK_PREFIX
from raybootstrap.core.records import LastHead
from raybootstrap.model.facts import ExistingNodeState, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.plan import Plan

WORSE_NETWORKS = ("slower-network", "private-network-unused")


def known_heads(hosts: Mapping[str, ExistingNodeState]) -> Iterator[KnownHead]:
    for remains in hosts.values():
        node = remains.node
        if last := remains.last_head or (LastHead(node.head, node.epoch) if node else None):
            yield KnownHead(last, is_live=bool(node and node.running))


def with_live_head(inventory: Inventory, hosts: Mapping[str, ExistingNodeState]) -> Inventory:
    """Keeps the head where it is, unless it was taken down. A dead one stays while it has a job to recover."""
    last = head_choice.newest(known_heads(hosts))
    head = hosts.get(last.head) if last else None
    if last and head and head.node and head.node.is_head and inventory.head_may_move:
        stays = head.node.running or head.has_jobs_to_recover
        return inventory.model_copy(update={"head": last.head}) if stays else inventory
    return inventory


def network_moves(plan: Plan, hosts: Mapping[str, ExistingNodeState], findings: Sequence[Finding]) -> Finding | None:
    """Blames the hosts for whose sake the plan would move the others to another network."""
    moved = [host for host in plan.hosts if (node := hosts[host.name].node) and node.address != host.address]
    slow = [name for finding in findings if finding.code in WORSE_NETWORKS for name in finding.hosts]
    joining = [
        host.name for host in plan.hosts if not is_working(host.name, hosts) or _is_stranger(host.name, plan, hosts)
    ]
    culprits = slow or (joining if plan.head.name not in joining and plan.head in moved else [])
    if not moved or not culprits:
        return None
    message = f"With it, the cluster would have to move to {', '.join(plan.network.subnets[:4])}."
    return error("slower-network", culprits, message, "Fix its link. To move the cluster, run `raybootstrap up`.")


def _is_stranger(name: str, plan: Plan, hosts: Mapping[str, ExistingNodeState]) -> bool:
    """Whether the host belongs to another run of the cluster than the head does, as a head that was replaced does."""
    node, head = hosts[name].node, hosts[plan.head.name].node
    return node is not None and head is not None and node.instance != head.instance


def no_longer_listed(listed: Collection[str], hosts: Mapping[str, ExistingNodeState]) -> list[Host]:
    known = {host.name: host for one in hosts.values() if one.node for host in one.node.roster}
    return [host for name, host in known.items() if name not in listed]


def stragglers(hosts: Mapping[str, ExistingNodeState], dropped: Mapping[str, ExistingNodeState | None]) -> list[Host]:
    """Removed hosts that can't be reached and are still in Ray. They stay on record, for the next `up` or `down`."""
    alive = {name for host in hosts.values() if host.ray for name in host.ray.alive or ()}
    return [host for host in no_longer_listed(hosts, hosts) if host.name in alive and not dropped.get(host.name)]


def is_working(name: str, hosts: Mapping[str, ExistingNodeState]) -> bool:
    """Its processes run, and its head has it."""
    node = hosts[name].node
    head = hosts.get(node.head) if node else None
    view = head and head.ray
    is_of_this_run = not node or not head or not head.node or head.node.instance == node.instance
    return bool(node and node.running and is_of_this_run and (not view or node.name in (view.alive or ())))


def jobs_at_stake(
    hosts: Mapping[str, ExistingNodeState], stopped: Collection[str], resumes: bool = True
) -> tuple[str, ...]:
    """Those that stopping these hosts would kill. A job whose head is known to be dead is lost already.

    With `resumes`, one that recovers comes to no harm unless it is running.
    """
    # By head, since one that was replaced may have come back.
    working: dict[str, set[str]] = {}
    for name in stopped:
        if name in hosts and (node := hosts[name].node) and is_working(name, hosts):
            working.setdefault(name if node.is_head else node.head, set()).add(name)
    # A head that has been replaced must never start what is in its queue.
    epoch = max((known.last.epoch for known in known_heads(hosts)), default=0)
    doomed = [
        job.id
        for name, one in hosts.items()
        for job in (one.ray.jobs if one.ray else ())
        if name in stopped or any(job.hosts is None or host in job.hosts for host in working.get(name, ()))
        if job.is_running or not one.node or one.node.epoch >= epoch
        if not (resumes and job.recovers and not (job.is_running and one.node and one.node.running))
    ]
    nodes = (node for name in stopped if name in hosts and (node := hosts[name].node))
    doomed += [job for node in nodes if node.head not in hosts for job in node.jobs if not job.startswith(CHECK_PREFIX)]
    # Where Ray does not say which other jobs it has, their workers still show.
    has_answered = any(host.ray and host.ray.alive is not None for host in hosts.values())
    if not has_answered and (busy := [name for name in stopped if _has_other_work(hosts.get(name))]):
        doomed.append(f"the tasks or actors on {fold(sorted(busy))}")
    return tuple(dict.fromkeys(doomed))


def _has_other_work(remains: ExistingNodeState | None) -> bool:
    return bool(remains and remains.node and remains.node.running and remains.node.has_other_work)


def findings(plan: Plan, survey: Survey) -> Iterator[Finding]:
    if plan.kills_jobs:
        restarted = [host.name for host in plan.hosts if host.action == "restart"]
        steps = [f"{verb} {fold(names)}" for verb, names in (("restart", restarted), ("stop", plan.removed)) if names]
        message = f"`up` must {' and '.join(steps)}, which would kill {', '.join(plan.kills_jobs)}."
        yield warning("jobs-running", [], message, "Run `raybootstrap stop JOB` first, or pass --force.")
    yield from left_running(survey.dropped)


def left_running(dropped: Mapping[str, ExistingNodeState | None]) -> Iterator[Finding]:
    if silent := [name for name, remains in dropped.items() if not remains]:
        message = "It is no longer in the cluster, and can't be reached to stop its Ray."
        yield warning("host-left-running", silent, message, "If it is still on, list it again and run `down`.")
