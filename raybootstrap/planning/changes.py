"""What a plan does to the cluster that already runs."""

from collections.abc import Collection, Iterator, Mapping

from raybootstrap.core.findings import Finding, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.names import CHECK_PREFIX
from raybootstrap.model.facts import Remains, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.plan import Plan


def with_live_head(inventory: Inventory, hosts: Mapping[str, Remains]) -> Inventory:
    """Of two, the older was cut off and has been replaced. A dead one stays while it has a job's log."""
    nodes = {name: one.node for name, one in hosts.items() if one.node and one.node.is_head}
    heads = [name for name, node in nodes.items() if node.running or hosts[name].has_jobs_to_recover]
    newest = max(heads, key=lambda name: (nodes[name].running, nodes[name].started), default=None)
    return inventory.model_copy(update={"head": newest}) if inventory.head_may_move and newest else inventory


def no_longer_listed(listed: Collection[str], hosts: Mapping[str, Remains]) -> list[Host]:
    known = {host.name: host for one in hosts.values() if one.node for host in one.node.roster}
    return [host for name, host in known.items() if name not in listed]


def stragglers(hosts: Mapping[str, Remains], dropped: Mapping[str, Remains | None]) -> list[Host]:
    """Removed hosts that can't be reached and are still in Ray. They stay on record, for the next `up` or `down`."""
    alive = {name for one in hosts.values() if one.ray for name in one.ray.alive or ()}
    return [host for host in no_longer_listed(hosts, hosts) if host.name in alive and not dropped.get(host.name)]


def is_working(name: str, hosts: Mapping[str, Remains]) -> bool:
    """Its processes run, and its head has it."""
    node = hosts[name].node
    head = hosts.get(node.head) if node else None
    view = head and head.ray
    is_of_this_run = not node or not head or not head.node or head.node.instance == node.instance
    return bool(node and node.running and is_of_this_run and (not view or node.name in (view.alive or ())))


def jobs_at_stake(hosts: Mapping[str, Remains], stopped: Collection[str], resumes: bool = True) -> tuple[str, ...]:
    """Those that stopping these hosts would kill. A job whose head is known to be dead is lost already.

    With `resumes`, one that recovers comes to no harm unless it is running.
    """
    # By head, since one that was replaced may have come back.
    working: dict[str, set[str]] = {}
    for name in stopped:
        if name in hosts and (node := hosts[name].node) and is_working(name, hosts):
            working.setdefault(name if node.is_head else node.head, set()).add(name)
    doomed = [
        job.id
        for name, one in hosts.items()
        for job in (one.ray.jobs if one.ray else ())
        if name in stopped or any(job.hosts is None or host in job.hosts for host in working.get(name, ()))
        if not (resumes and job.recovers and not (job.is_running and one.node and one.node.running))
    ]
    nodes = (node for name in stopped if name in hosts and (node := hosts[name].node))
    doomed += [job for node in nodes if node.head not in hosts for job in node.jobs if not job.startswith(CHECK_PREFIX)]
    # Where Ray does not say which other jobs it has, their workers still show.
    has_answered = any(one.ray and one.ray.alive is not None for one in hosts.values())
    if not has_answered and (busy := [name for name in stopped if _has_other_work(hosts.get(name))]):
        doomed.append(f"the tasks or actors on {fold(sorted(busy))}")
    return tuple(dict.fromkeys(doomed))


def _has_other_work(remains: Remains | None) -> bool:
    return bool(remains and remains.node and remains.node.running and remains.node.has_other_work)


def findings(plan: Plan, survey: Survey) -> Iterator[Finding]:
    if plan.kills_jobs:
        restarted = [host.name for host in plan.hosts if host.action == "restart"]
        steps = [f"{verb} {fold(names)}" for verb, names in (("restart", restarted), ("stop", plan.removed)) if names]
        message = f"`up` must {' and '.join(steps)}, which would kill {', '.join(plan.kills_jobs)}."
        yield warning("jobs-running", [], message, "Run `raybootstrap stop JOB` first, or pass --force.")
    yield from left_running(survey.dropped)


def left_running(dropped: Mapping[str, Remains | None]) -> Iterator[Finding]:
    if silent := [name for name, remains in dropped.items() if not remains]:
        message = "It is no longer in the cluster, and can't be reached to stop its Ray."
        yield warning("host-left-running", silent, message, "If it is still on, list it again and run `down`.")
