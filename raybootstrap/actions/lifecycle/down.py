"""`down`: stop what `up` started, and nothing else."""

from collections.abc import Collection, Iterable, Mapping

from raybootstrap.actions.jobs import job_control
from raybootstrap.actions.lifecycle import containers, survey
from raybootstrap.actions.locks import Locks
from raybootstrap.core import codec
from raybootstrap.core.cluster import takeover
from raybootstrap.core.cluster.quorum import is_majority
from raybootstrap.core.findings import Failure, Finding, error, merged
from raybootstrap.core.jobs.records import JobRecord
from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.facts import ExistingNodeState
from raybootstrap.model.results import DownResult, StoppedHost
from raybootstrap.onhost.jobs import resumption
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.planning import changes, identity
from raybootstrap.transport.fleet import Fleet


def down(fleet: Fleet, emit: Emit, force: bool = False) -> DownResult:
    with Locks(fleet, "down", emit) as locks:
        locked = locks.acquire(fleet.hosts)
        probed = survey.existing_state(fleet, locked.values)
        states = probed.values
        if not force:
            _refuse_if_jobs_are_unknown(probed.findings, locked.values.keys() - states.keys())
        dropped = survey.dropped(fleet, states)
        hosts = {**states, **{name: state for name, state in dropped.items() if state}}
        if dropped:
            locks.acquire(hosts)
        confirm_other_inventory(fleet, hosts, dropped, force)
        job_control.stop_jobs_or_refuse(
            fleet, hosts, changes.jobs_at_stake(hosts, hosts, resumes=False), "`down`", force
        )
        stopped = stop_nodes(fleet, [*locked.values, *(name for name in dropped if name in hosts)], emit)
        unrecorded = settle_jobs(fleet, hosts)
        removed = containers.remove(fleet, (name for name, state in hosts.items() if state.own_container))
    # Where nothing of this name ran, the other cluster is most likely the one that was meant.
    others = identity.other_clusters(states, "info" if any(state.node for state in states.values()) else "warning")
    findings = merged(
        [*locked.findings, *stopped.findings, *unrecorded, *removed.findings, *changes.left_running(dropped), *others]
    )
    counts = tuple(StoppedHost(name=name, processes_stopped=count) for name, count in stopped.values.items())
    return DownResult(cluster=fleet.inventory.name, hosts=counts, findings=findings)


def settle_jobs(fleet: Fleet, hosts: Collection[str]) -> list[Finding]:
    """Records on every host that the live jobs have ended.

    All hosts' copies are merged first, so that a stale copy can't override a real ending. It is an error only if most
    hosts fail to store the result, since `up` accepts an ending from any host.
    """
    listed = fleet.call_each(hosts, resumption.record_down)
    failures = dict(listed.failures)
    if jobs := sorted({job for on_host in listed.values.values() for job in on_host}):
        answers = fleet.call_each(listed.values, resumption.job_copies, jobs=jobs)
        copies = {
            host: [codec.decode(JobRecord, copy["record"]) for copy in on_host]
            for host, on_host in answers.values.items()
        }
        records = [codec.encode(record) for record, _ in takeover.plan(copies, fleet.inventory.head)]
        failures |= answers.failures | fleet.call_each(copies, resumption.abandon, records=records).failures
    if not is_majority(failures, hosts):
        return []
    why = next(iter(failures.values())).findings[0].message
    message = f"The next `up` may resume a job that recovers, whose end was not stored. {why}"
    return [error("job-not-stopped", failures, message, "Fix that, and run `down` again.")]


def confirm_other_inventory(
    fleet: Fleet, hosts: Mapping[str, ExistingNodeState | None], stopped: Collection[str], force: bool
) -> None:
    """Asks before stopping hosts that another inventory file started. Raises Failure unless confirmed or forced."""
    finding, prompt = identity.of_another_file(fleet.inventory, hosts, stopped), fleet.prompt
    if finding and not force and not (prompt and prompt.confirm(f"{finding.message} Go on?")):
        raise Failure(finding)


def _refuse_if_jobs_are_unknown(reasons: list[Finding], unread: Collection[str]) -> None:
    """Raises Failure if a host could be stopped, but did not say which jobs run on it."""
    if unread:
        message = "It could not say which jobs run, so nothing was stopped."
        unknown = error("jobs-unknown", sorted(unread), message, "Fix that, or pass --force to stop whatever runs.")
        raise Failure(*reasons, unknown)


def stop_nodes(fleet: Fleet, names: Iterable[str], emit: Emit, is_locked: bool = True) -> Outcomes[int]:
    """Stops Ray on these hosts, and returns the number of processes stopped on each."""

    def stop(name: str) -> int:
        emit(Progress(name, "stopping Ray"))
        try:
            outcome = fleet.call(name, lifecycle.stop, is_locked=is_locked, only_by_name=not fleet.was_listed(name))
            if outcome["left"]:
                message = f"These would not die: {', '.join(outcome['left'])}."
                remedy = "They are stuck in the kernel, often on a GPU or a mount. Reboot the host."
                raise Failure(error("processes-left", [name], message, remedy))
        except Failure:
            emit(Progress(name, "not stopped", False))
            raise
        emit(Progress(name, "stopped, and nothing is left" if outcome["stopped"] else "nothing was running", True))
        return outcome["stopped"]

    return fleet.each_listed_first(names, stop)
