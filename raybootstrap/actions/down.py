"""`down`: stop what `up` started, and nothing else."""

from collections.abc import Iterable

from raybootstrap.actions import jobs, survey
from raybootstrap.actions.locks import Locks
from raybootstrap.core.findings import Failure, error, merged
from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.results import DownResult, StoppedHost
from raybootstrap.planning import changes
from raybootstrap.transport.fleet import Fleet, Outcomes


def down(fleet: Fleet, emit: Emit, force: bool = False) -> DownResult:
    with Locks(fleet, "down", emit) as locks:
        locked = locks.acquire(fleet.hosts)
        seen = survey.remains(fleet, locked.values)
        dropped = survey.dropped(fleet, seen)
        hosts = {**seen, **{name: remains for name, remains in dropped.items() if remains}}
        if dropped:
            locks.acquire(hosts)
        jobs.clear_the_way(fleet, hosts, changes.jobs_at_stake(hosts, hosts), "`down`", force)
        stopped = stop_nodes(fleet, [*locked.values, *(name for name in dropped if name in hosts)], emit)
    findings = merged([*locked.findings, *stopped.findings, *changes.left_running(dropped)])
    counts = tuple(StoppedHost(name=name, processes_stopped=count) for name, count in stopped.values.items())
    return DownResult(cluster=fleet.inventory.name, hosts=counts, findings=findings)


def stop_nodes(fleet: Fleet, names: Iterable[str], emit: Emit, is_locked: bool = True) -> Outcomes[int]:
    def stop(name: str) -> int:
        emit(Progress(name, "stopping Ray"))
        try:
            outcome = fleet.call(
                name, "node.lifecycle.stop", is_locked=is_locked, only_by_name=not fleet.was_listed(name)
            )
            if outcome["left"]:
                message = f"These would not die: {', '.join(outcome['left'])}."
                remedy = "They are stuck in the kernel, often on a GPU or a mount. Reboot the host."
                raise Failure(error("processes-left", [name], message, remedy))
        except Failure:
            emit(Progress(name, "not stopped", False))
            raise
        emit(Progress(name, "stopped, and nothing is left" if outcome["stopped"] else "nothing was running", True))
        return int(outcome["stopped"])

    return fleet.each(names, stop)
