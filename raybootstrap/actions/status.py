"""`status`: each host as it is, and as Ray sees it."""

from raybootstrap.actions import jobs, running
from raybootstrap.model.facts import Node
from raybootstrap.model.findings import Failure, error, merged
from raybootstrap.model.results import HostStatus, StatusResult
from raybootstrap.transport.fleet import Fleet

DEGRADED = {"dead": "Ray was started there, and is not alive.", "stopped": "Ray is not running there."}


def status(fleet: Fleet) -> StatusResult:
    described = fleet.each(fleet.hosts, lambda name: fleet.call(name, "node_state.describe"))
    findings, cluster, active = described.findings, None, []
    try:
        if fleet.inventory.head in described.values:
            cluster, active = running.look(fleet), jobs.active(fleet)
    except Failure as failure:
        findings += failure.findings
    places = {member.name: dict(member) for member in cluster.members} if cluster else {}
    hosts = []
    for name in fleet.hosts:
        node = described.values.get(name) and Node.model_validate(described.values[name])
        state = _state(name, node, cluster) if name in described.values else "unreachable"
        if cluster and state in DEGRADED:
            findings.append(error("host-not-joined", [name], DEGRADED[state], "Run `raybootstrap up`."))
        facts = {**places.get(name, {}), "name": name, "state": state, "is_head": name == fleet.inventory.head}
        hosts.append(HostStatus.model_validate(facts))
    return StatusResult(cluster=fleet.inventory.name, hosts=tuple(hosts), jobs=tuple(active), findings=merged(findings))


def _state(name: str, node: Node | None, cluster: running.Running | None) -> str:
    if not node or not node.running:
        return "dead" if node else "stopped"
    if not cluster:
        return "unknown"
    return "alive" if name in cluster.alive else "dead"
