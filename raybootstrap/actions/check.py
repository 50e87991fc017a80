"""`check-nccl`: the collective test, as a job like any other; then who is at fault, or who is slow."""

import contextlib

from raybootstrap.actions import running, submit
from raybootstrap.core.findings import Failure, Finding, error, merged, warning
from raybootstrap.core.nccl_test import readiness
from raybootstrap.core.nccl_test.check_run import CheckRun
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.trial import GpuSlot
from raybootstrap.model.catalogue import overridden
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Software
from raybootstrap.model.jobs import JobRequest
from raybootstrap.model.plan import Member
from raybootstrap.model.results import Backend, CheckResult
from raybootstrap.onhost.network.reachability import broken_paths
from raybootstrap.onhost.system.files import CHECK_PREFIX
from raybootstrap.onhost.trials.driver import TrialDriver
from raybootstrap.planning.placement import place
from raybootstrap.transport.fleet import Fleet

# Past the size at which NCCL changes protocol, and at which an MTU fault shows.
QUICK = {"max_bytes": 16 << 20, "budget": 5, "collectives": ("all_reduce",), "compares_hosts": False}
PATH_FAULTS = {"bad-link", "bad-host", "culprit-unknown"}
# For when this machine vanishes without the hosts noticing.
LONGEST_JOB_SECONDS = 3 * 3600


def check(fleet: Fleet, options: CheckOptions, emit: Emit, gloo_will_do: bool = False) -> CheckResult:
    return _run(fleet, options, emit, gloo_will_do or all(host.gpus == 0 for host in fleet.hosts.values()))


def quick_check(fleet: Fleet, options: CheckOptions, emit: Emit) -> CheckResult:
    result = _run(fleet, options._replace(**QUICK), emit, gloo_will_do=True)  # type: ignore[arg-type]
    kept = [finding for finding in result.findings if finding.code != "check-limited"]
    return result.model_copy(update={"findings": tuple(map(_skipped_if_harmless, kept))})


def history(fleet: Fleet) -> list[CheckResult]:
    """Oldest first."""
    return [CheckResult.model_validate(record) for record in fleet.ask_head("trials.check_history.read")]


def _skipped_if_harmless(finding: Finding) -> Finding:
    if finding.code not in readiness.REASONS_TO_SKIP:
        return finding
    message = f"The check was skipped, so nothing was verified. {finding.message}"
    return warning("check-skipped", finding.hosts, message, finding.remedy)


def _run(fleet: Fleet, options: CheckOptions, emit: Emit, gloo_will_do: bool) -> CheckResult:
    result = CheckResult(backend=options.backend or "nccl")
    request = JobRequest(
        command=("python", "-m", "raybootstrap.onhost.trials.trial_rank", str(options.import_timeout)),
        launcher="torch",
        hosts=options.hosts,
        env=options.env or {},
        timeout=LONGEST_JOB_SECONDS,
        diagnose_after=0,
        grace=1,
        may_wait=False,
    )
    try:
        fleet.connect_early(options.hosts)
        cluster = running.look(fleet)
        by_name = {member.name: member for member in cluster.members}
        slots = place(request, cluster.members, by_name).slots
        members = [by_name[slot.host] for slot in slots]
        result = CheckResult(backend=_backend(options, members, gloo_will_do))
        _make_sure_it_can_run(fleet, result.backend, members, by_name[fleet.inventory.head])
        slots = tuple(GpuSlot(slot.host, local) for slot in slots for local in range(slot.processes))
        emit(Note(f"Testing {result.backend} on {len(slots)} ranks."))
        job = submit.new_id(CHECK_PREFIX)
        fleet.each(_names(members), lambda name: fleet.call(name, "trials.mailbox.take_charge", job=job)).or_raise()
        submitted = submit.launch(fleet, request, cluster, b"", job)
        trials = TrialDriver(fleet, job, slots, result.backend, options, emit)
        examination = CheckRun(result.backend, members, slots, options, trials.run, lambda text: emit(Note(text)))
        result = _examine(fleet, trials, examination, result.model_copy(update={"world_size": len(slots)}))
        result = result.model_copy(update={"job": job, "findings": (*submitted.findings, *result.findings)})
    except Failure as failure:
        if failure.exit_status != 1:
            raise
        result = result.model_copy(update={"findings": failure.findings})
    result = result.model_copy(update={"findings": merged(overridden(result.findings, fleet.inventory.ignore))})
    _remember(fleet, result)
    return result


def _names(members: list[Member]) -> list[str]:
    return [member.name for member in members]


def _backend(options: CheckOptions, members: list[Member], gloo_will_do: bool) -> Backend:
    without = [member.name for member in members if not member.gpus]
    backend = options.backend or ("gloo" if without and gloo_will_do else "nccl")
    if without and backend == "nccl":
        remedy = "Use --backend gloo to test the network alone, or set `gpus: 0` for a CPU cluster."
        raise Failure(error("no-gpus", without, "It has no GPUs, so NCCL can't be tested.", remedy))
    return backend


def _make_sure_it_can_run(fleet: Fleet, backend: Backend, members: list[Member], head: Member) -> None:
    # Ray could not even start the ranks over a broken path, and would take a minute to say so.
    if broken := broken_paths(fleet.ask_each, {member.name: member.address for member in [head, *members]}):
        raise Failure(*map(Finding.model_validate, broken))
    found = fleet.each(_names(members), lambda name: fleet.call(name, "probe.readiness")).or_raise()
    software = {name: Software.model_validate(facts) for name, facts in found.items()}
    if obstacles := list(readiness.obstacles(backend, members, software)):
        raise Failure(*obstacles)


def _examine(fleet: Fleet, trials: TrialDriver, examination: CheckRun, blank: CheckResult) -> CheckResult:
    result = blank
    try:
        earlier = history(fleet)
        trials.await_ranks()
        result = examination.run(earlier)
    except Failure as failure:
        result = blank.model_copy(update={"findings": failure.findings})
    finally:
        trials.close(result.passed)
    return result


def _remember(fleet: Fleet, result: CheckResult) -> None:
    """For `report`, and for the next check to compare with."""
    codes = {finding.code for finding in result.findings}
    has_verdict = (result.world_size and "gpus-in-use" not in codes) or codes & PATH_FAULTS
    if has_verdict and fleet.logins.is_open(fleet.inventory.head):
        with contextlib.suppress(Failure):
            fleet.ask_head("trials.check_history.add", check=result.model_dump(mode="json"))
