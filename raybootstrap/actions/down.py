"""`down`: stop what `up` started, and nothing else."""

from collections.abc import Iterable

from raybootstrap.actions import jobs
from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.findings import Failure, error, merged
from raybootstrap.model.results import DownResult, StoppedHost
from raybootstrap.transport.fleet import Fleet, Outcomes


def down(fleet: Fleet, emit: Emit, force: bool = False) -> DownResult:
    fleet.connect_early()
    try:
        jobs.clear_the_way(fleet, "`down`", force)
    except Failure as failure:
        # A head that is out of reach is named below, and the rest are still cleaned.
        if any(finding.code == "jobs-running" for finding in failure.findings):
            raise
    stopped = stop_nodes(fleet, fleet.hosts, emit)
    hosts = tuple(StoppedHost(name=name, processes_stopped=count) for name, count in stopped.values.items())
    return DownResult(cluster=fleet.inventory.name, hosts=hosts, findings=merged(stopped.findings))


def stop_nodes(fleet: Fleet, names: Iterable[str], emit: Emit) -> Outcomes[int]:
    def stop(name: str) -> int:
        emit(Progress(name, "stopping Ray"))
        try:
            outcome = fleet.call(name, "node.stop")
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
