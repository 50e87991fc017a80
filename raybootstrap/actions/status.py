"""`status`: each host as it is, and as Ray sees it."""

from raybootstrap.actions import jobs, running
from raybootstrap.checks.gpus import driver_findings
from raybootstrap.core.findings import Failure, error, merged, warning
from raybootstrap.model.facts import Node
from raybootstrap.model.nvidia_smi import Gpu, GpuReport
from raybootstrap.model.results import GpuUse, HostStatus, StatusResult
from raybootstrap.transport.fleet import Fleet

DEGRADED = {"dead": "Ray was started there, and is not alive.", "stopped": "Ray is not running there."}


def status(fleet: Fleet) -> StatusResult:
    described = fleet.each(fleet.hosts, lambda name: fleet.call(name, "probe.usage"))
    findings, cluster, active = described.findings, None, []
    try:
        if fleet.inventory.head in described.values:
            cluster, active = running.look(fleet), jobs.active(fleet)
    except Failure as failure:
        findings += failure.findings
    members = {member.name: member for member in cluster.members} if cluster else {}
    hosts = []
    for name in fleet.hosts:
        seen = described.values.get(name, {})
        node = Node.model_validate(seen["node"]) if seen.get("node") else None
        state = _state(name, node, cluster) if seen else "unreachable"
        if cluster and state in DEGRADED:
            findings.append(error("host-not-joined", [name], DEGRADED[state], "Run `raybootstrap up`."))
        report, member = GpuReport.model_validate(seen.get("gpu_report", {})), members.get(name)
        if member and member.gpus:
            findings += driver_findings(name, report)
        facts = {**dict(member or {}), "name": name, "state": state, "is_head": name == fleet.inventory.head}
        facts |= {"gpus": _in_use(member.gpus if member else (), report), "jobs": sorted(node.jobs) if node else ()}
        hosts.append(HostStatus.model_validate(facts))
    if cluster and (unlisted := sorted(cluster.alive - fleet.hosts.keys())):
        findings.append(warning("host-left-running", unlisted, "It is in Ray, but not listed.", "`up` stops it."))
    return StatusResult(cluster=fleet.inventory.name, hosts=tuple(hosts), jobs=tuple(active), findings=merged(findings))


def _state(name: str, node: Node | None, cluster: running.Running | None) -> str:
    if not node or not node.running:
        return "dead" if node else "stopped"
    if not cluster:
        return "unknown"
    return "alive" if name in cluster.alive else "dead"


def _in_use(gpus: tuple[Gpu, ...], report: GpuReport) -> list[GpuUse]:
    used = {gpu.uuid: gpu.used_mib for gpu in report.parse()[0]}
    busy = {index: int(values[0]) for index, values in GpuReport.rows(report.use).items() if values[0].isdigit()}
    return [GpuUse(**{**dict(gpu), "used_mib": used.get(gpu.uuid)}, utilization=busy.get(gpu.index)) for gpu in gpus]
