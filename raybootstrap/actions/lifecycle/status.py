"""`status`: reports each host's own state, and Ray's view of it."""

from collections.abc import Iterator

from raybootstrap.actions import running
from raybootstrap.actions.jobs import job_control, ray_jobs
from raybootstrap.actions.polling import poll
from raybootstrap.checks import ray_daemons
from raybootstrap.core.findings import Failure, Finding, error, merged, warning
from raybootstrap.core.gpu import rules
from raybootstrap.core.gpu.report import GpuReport
from raybootstrap.core.health import cordons, symptoms
from raybootstrap.core.health.records import GpuSample
from raybootstrap.core.jobs.root_cause import head_is_cut_off
from raybootstrap.model.facts import ExistingNodeState, Node
from raybootstrap.model.jobs import Job
from raybootstrap.model.plan import Member
from raybootstrap.model.results import GpuUse, HostStatus, StatusResult
from raybootstrap.onhost import probe
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.onhost.store.health_files import HealthView
from raybootstrap.planning import identity
from raybootstrap.transport.fleet import Fleet

NOT_ALIVE_MESSAGES = {"dead": "Ray was started there, and is not alive.", "stopped": "Ray is not running there."}


def status(fleet: Fleet) -> StatusResult:
    result = _build_status(fleet, fleet.call_each(fleet.hosts, probe.usage))
    return result.model_copy(update={"findings": running.with_how_to_recover(fleet, result.findings)})


def watch(fleet: Fleet, seconds: float) -> Iterator[StatusResult]:
    for usages in poll(fleet, lambda name: fleet.call(name, probe.usage, is_quick=True), seconds):
        yield _build_status(fleet, usages)
        if fleet.inventory.head not in usages.values:
            running.find_head(fleet)


def _build_status(fleet: Fleet, usages: Outcomes[probe.Usage]) -> StatusResult:
    findings, cluster, active = usages.findings, None, list[Job]()
    try:
        if fleet.inventory.head in usages.values:
            cluster = running.describe(fleet)
            active, unknown = ray_jobs.with_rays(fleet, job_control.active(fleet), most_ended=0)
            findings += unknown
    except Failure as failure:
        findings += failure.findings
    records = cordons.newest(cordon for usage in usages.values.values() for cordon in usage["cordons"])
    reasons = cordons.reasons({name: records[name] for name in fleet.hosts if name in records})
    findings += [cordons.as_finding(records[name], "warning") for name in reasons]
    members = {member.name: member for member in cluster.members} if cluster else {}
    hosts = []
    for name in fleet.hosts:
        usage, member = usages.values.get(name), members.get(name)
        node = Node.model_validate(usage["node"]) if usage and usage["node"] else None
        report = GpuReport(usage["gpu_report"]) if usage and usage["gpu_report"] else None
        if member and member.gpus and report:
            findings += rules.driver_works(name, report)
        state = _state(name, node, cluster) if usage else _state_without_answer(usages.failures[name])
        facts = {**dict(member or {}), "name": name, "state": state, "is_head": name == fleet.inventory.head}
        # A job that has ended may have left a detached actor of Ray's own behind.
        with_processes = node.jobs if node else ()
        jobs = [job.id for job in active if job.id in with_processes or (job.state == "running" and name in job.hosts)]
        facts |= {"jobs": jobs if cluster else with_processes, "cordoned": reasons.get(name)}
        sample = usage["health"]["state"]["gpus"] if usage and usage["health"]["state"] else None
        facts |= {"gpus": _gpu_uses(member, report, sample), "watched_by": sample["source"] if sample else None}
        if usage:
            facts["events"] = usage["health"]["events"]
            findings += _health_findings(name, usage["health"], reasons.get(name)) if state == "alive" else ()
        findings += ray_daemons.log_monitor_runs(name, node) if state == "alive" else ()
        hosts.append(HostStatus.model_validate(facts))
    others = {
        name: ExistingNodeState.model_validate({"other_clusters": usage["other_clusters"]})
        for name, usage in usages.values.items()
    }
    findings += identity.other_clusters(others, "info" if cluster else "warning")
    if cluster:
        findings += _missing_host_findings(hosts, fleet.inventory.head)
    if cluster and (unlisted := sorted(cluster.alive - fleet.hosts.keys())):
        findings.append(warning("host-left-running", unlisted, "It is in Ray, but not listed.", "`up` stops it."))
    return StatusResult(cluster=fleet.inventory.name, hosts=tuple(hosts), jobs=tuple(active), findings=merged(findings))


def _state(name: str, node: Node | None, cluster: running.RunningCluster | None) -> str:
    if not node or not node.running:
        return "dead" if node else "stopped"
    if not cluster:
        return "unknown"
    return "alive" if name in cluster.alive else "dead"


def _state_without_answer(failure: Failure) -> str:
    return "unknown" if failure.has("internal-error") or failure.has("host-refused") else "unreachable"


def _missing_host_findings(hosts: list[HostStatus], head: str) -> Iterator[Finding]:
    workers = [host for host in hosts if not host.is_head]
    if head_is_cut_off({host.name: host.state != "dead" for host in workers}):
        message = f"Ray has lost all {len(workers)} other hosts, so the head's own link is the likeliest cause."
        yield error("host-not-joined", [head], message, "Check its NIC and cable, and run `raybootstrap up`.")
        return
    for host in (host for host in hosts if host.state in NOT_ALIVE_MESSAGES):
        yield error("host-not-joined", [host.name], NOT_ALIVE_MESSAGES[host.state], "Run `raybootstrap up`.")


def _health_findings(name: str, health: HealthView, cordon_reason: str | None) -> Iterator[Finding]:
    if not health["is_watched"]:
        yield warning(
            "not-watched", [name], "Its health is not watched.", "`raybootstrap up` restarts no Ray for that."
        )
    for event in health["state"]["open"] if health["state"] else ():
        if event["message"] != cordon_reason:
            finding = symptoms.as_finding(name, event)
            # The exit status says whether the hosts are in Ray.
            yield finding.model_copy(update={"severity": "warning"}) if finding.severity == "error" else finding


def _gpu_uses(member: Member | None, report: GpuReport | None, sample: GpuSample | None) -> list[GpuUse]:
    readings = (
        {gpu.uuid: report.reading(gpu) for gpu in report.gpus} if report else sample["readings"] if sample else {}
    )
    uses = []
    for gpu in member.gpus if member else ():
        reading = readings.get(gpu.uuid, {})
        figures = {
            "used_mib": reading.get("used_mib"),
            "utilization": reading.get("busy_percent"),
            "celsius": reading.get("celsius"),
        }
        uses.append(GpuUse.model_validate(dict(gpu) | figures))
    return uses
