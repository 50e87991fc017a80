"""`check-nccl`: the collective test, as a job like any other."""

from typing import NamedTuple

from raybootstrap.actions import jobs, running, submit
from raybootstrap.checks import collective, readiness
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Software
from raybootstrap.model.findings import Failure, Finding, error, merged, warning
from raybootstrap.model.jobs import JobRequest, LogLine
from raybootstrap.model.results import Backend, CheckResult
from raybootstrap.planning.placement import place
from raybootstrap.transport.fleet import Fleet

# Past the size at which NCCL changes protocol, and at which an MTU fault shows.
QUICK_BYTES = 16 << 20
QUICK_BUDGET_SECONDS = 5


class CheckOptions(NamedTuple):
    backend: Backend | None = None
    hosts: tuple[str, ...] = ()
    env: dict[str, str] | None = None
    max_bytes: int = 1 << 30
    budget: float = 60
    import_timeout: float = 300
    init_timeout: float = 300
    collective_timeout: float = 120
    collectives: tuple[str, ...] = ()

    def request(self, backend: Backend) -> JobRequest:
        numbers = ("max_bytes", "budget", "import_timeout", "init_timeout", "collective_timeout")
        flags = [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in numbers]
        flags += ["--collectives", *self.collectives] if self.collectives else []
        # Ranks keep their own deadlines. This one is for when none of them can.
        limit = self.import_timeout + self.init_timeout + self.budget + 6 * self.collective_timeout
        return JobRequest(
            command=("python", "-m", "raybootstrap.onhost.collective", f"--backend={backend}", *flags),
            launcher="torch",
            hosts=self.hosts,
            env=self.env or {},
            timeout=limit,
            grace=1,
            may_wait=False,
        )


def check(fleet: Fleet, options: CheckOptions, emit: Emit) -> CheckResult:
    return _run(fleet, options, emit, gloo_will_do=all(host.gpus == 0 for host in fleet.hosts.values()))


def quick_check(fleet: Fleet, options: CheckOptions, emit: Emit) -> CheckResult:
    brief = options._replace(max_bytes=QUICK_BYTES, budget=QUICK_BUDGET_SECONDS, collectives=("all_reduce",))
    result = _run(fleet, brief, emit, gloo_will_do=True)
    kept = [finding for finding in result.findings if finding.code != "check-limited"]
    return result.model_copy(update={"findings": tuple(map(_skipped_if_harmless, kept))})


def _skipped_if_harmless(finding: Finding) -> Finding:
    if finding.code not in readiness.REASONS_TO_SKIP:
        return finding
    message = f"The check was skipped, so nothing was verified. {finding.message}"
    return warning("check-skipped", finding.hosts, message, finding.remedy)


def _run(fleet: Fleet, options: CheckOptions, emit: Emit, gloo_will_do: bool) -> CheckResult:
    backend: Backend = options.backend or "nccl"
    try:
        fleet.connect_early(options.hosts)
        cluster = running.look(fleet)
        slots = place(options.request(backend), cluster.members, cluster.alive).slots
        by_name = {member.name: member for member in cluster.members}
        members = [by_name[slot.host] for slot in slots]
        if without := [member.name for member in members if not member.gpus]:
            backend = options.backend or ("gloo" if gloo_will_do else "nccl")
            if backend == "nccl":
                remedy = "Use --backend gloo to test the network alone, or set `gpus: 0` for a CPU cluster."
                raise Failure(error("no-gpus", without, "It has no GPUs, so NCCL can't be tested.", remedy))
        found = fleet.each([slot.host for slot in slots], lambda name: fleet.call(name, "probe.readiness")).or_raise()
        software = {name: Software.model_validate(facts) for name, facts in found.items()}
        if obstacles := list(readiness.obstacles(backend, members, software)):
            raise Failure(*obstacles)
        rank_hosts = [slot.host for slot in slots for _ in range(slot.processes)]
        emit(Note(f"Testing {backend} on {len(rank_hosts)} ranks."))
        submitted = submit.launch(fleet, options.request(backend), cluster, b"", "check")
        lines = _follow(fleet, submitted.job, emit)
    except Failure as failure:
        if failure.exit_status != 1:
            raise
        return CheckResult(backend=backend, findings=failure.findings)
    job = jobs.find(fleet, submitted.job)
    if job.state == "busy":
        message = f"The collective test would disturb a job: {job.message}."
        busy = error("gpus-in-use", [], message, "Run `raybootstrap check-nccl` once they are free.")
        return CheckResult(backend=backend, findings=(busy,))
    result = collective.judge(backend, members, job, collective.Transcript(rank_hosts, lines), options.env or {})
    return result.model_copy(update={"findings": merged([*submitted.findings, *result.findings])})


def _follow(fleet: Fleet, job: str, emit: Emit) -> list[LogLine]:
    lines: list[LogLine] = []

    def receive(news: list[LogLine]) -> None:
        lines.extend(news)
        for phase in collective.announced_phases(news):
            emit(Note(f"  {phase}", passing=True))

    try:
        jobs.read_log(fleet, job, receive, follow=True)
    except KeyboardInterrupt:
        fleet.ask_head("job_store.request_stop", job=job, grace=0, reason="it was interrupted")
        raise
    return lines
