"""Formats a plan, with identical hosts folded into one row."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType

from raybootstrap.core.compare import grouped
from raybootstrap.core.host_ranges import brief
from raybootstrap.core.names import RAY_TLS_FILES
from raybootstrap.core.wording import and_more
from raybootstrap.model.facts import HostFacts, Nic
from raybootstrap.model.plan import HostPlan, NcclSetting, Plan
from raybootstrap.model.results import PlanResult
from raybootstrap.model.variables import redacted
from raybootstrap.planning.environment import ALWAYS, UNLESS_SET
from raybootstrap.render import words
from raybootstrap.render.words import plain

MAX_REJECTED_NETWORKS = 4


def plan_view(result: PlanResult, in_full: bool) -> Iterator[RenderableType]:
    if not result.facts:
        return
    rows = grouped({name: hardware(facts, result.nccl_versions.get(name)) for name, facts in result.facts.items()})
    yield words.table(["Hosts", "GPUs", "NICs", "Software"], [(brief(names, 36), *row) for row, names in rows.items()])
    if plan := result.plan:
        yield ""
        yield from _containers(plan)
        yield from _network(plan)
        if (paths := result.rdma_paths) and paths.passed:
            yield plain(f"RDMA: data was written and verified on {paths.passed} of {paths.total} paths between hosts")
        yield from _environment(plan, in_full)
        yield from _nccl_settings(plan)
        yield from _layout(plan)
    yield ""


def hardware(facts: HostFacts, nccl: str | None) -> tuple[str, str, str]:
    """Returns the GPUs, NICs and Software cells of a host's row."""
    cards, python = facts.gpu_report.parse()[0], facts.python
    gpus = words.gpus(cards) if cards or not (facts.gpu_report.gpus or facts.gpu_report.pci_paths) else "unknown"
    if cards:
        gpus += f"\n{f'{cards[0].memory_mib} MiB, ' if cards[0].memory_mib else ''}driver {cards[0].driver}"
    nics = [_nic(nic) for nic in facts.nics if nic.addresses and not nic.is_loopback]
    nics[6:] = [and_more(len(nics) - 6, separator="")] if nics[6:] else []
    software = (
        f"Python {python.version}\nRay {python.ray}\ntorch {python.torch or 'missing'}"
        if python
        else "container to start"
        if facts.container_host
        else "Ray to lay over"
        if facts.ray_overlay
        else "runtime to build"
        if facts.runtime
        else "no Ray"
    )
    rdma = Counter(f"{port.kind} {port.gbit:g}G" for port in facts.rdma_ports if port.is_active and port.kind)
    nics += [f"{count} x {kind}" for kind, count in rdma.items()]
    return gpus, "\n".join(nics) or "lo", software + (f"\nNCCL {nccl}" if nccl else "")


def _nic(nic: Nic) -> str:
    speed = f" {nic.speed_mbit / 1000:g}G" if nic.speed_mbit else ""
    return f"{nic.name}{speed} mtu {nic.mtu}" if nic.up else f"{nic.name} down"


def _containers(plan: Plan) -> Iterator[RenderableType]:
    if plan.image_id:
        yield plain(f"Image: {plan.image_id.removeprefix('sha256:')[:12]}")
    for (action, why), hosts in grouped({name: (one.action, one.why) for name, one in plan.containers.items()}).items():
        yield plain(f"Container: {action} on {brief(hosts, 36)}, since {why}")
        if command := plan.containers[hosts[0]].command:
            yield plain(f"  on {hosts[0]}: {command}", "dim")


def _network(plan: Plan) -> Iterator[RenderableType]:
    yield plain(f"Network: {', '.join(plan.network.subnets[:4])}: {plan.network.reason}")
    for line in plan.network.passed_over[:MAX_REJECTED_NETWORKS]:
        yield plain(f"  not {line}", "dim")
    by_interface: dict[str, list[HostPlan]] = {}
    for host in plan.hosts:
        by_interface.setdefault(host.interface, []).append(host)
    for interface, hosts in by_interface.items():
        yield plain(
            f"  {brief([host.name for host in hosts], 36)}: {interface}, {brief([host.address for host in hosts], 36)}"
        )


def _environment(plan: Plan, in_full: bool) -> Iterator[RenderableType]:
    yield "Environment:"
    envs = {host.name: redacted(host.env) for host in plan.hosts}
    housekeeping = {*ALWAYS, *UNLESS_SET, "RAY_AUTH_TOKEN_PATH", "DASHBOARD_METRIC_PORT", "AUTOSCALER_METRIC_PORT"}
    housekeeping |= set(RAY_TLS_FILES)
    names = dict.fromkeys(name for env in envs.values() for name in env)
    for name in (name for name in names if name not in housekeeping and (in_full or "NCCL" in name or "GLOO" in name)):
        if all(host.env.get(name) == host.address for host in plan.hosts):
            yield plain(f"  {name}: each host's own address")
            continue
        for value, hosts in grouped({host: env[name] for host, env in envs.items() if name in env}).items():
            yield plain(f"  {name}={value}{'' if len(hosts) == len(envs) else f'  on {brief(hosts, 36)}'}")


def _nccl_settings(plan: Plan) -> Iterator[RenderableType]:
    hosts: dict[NcclSetting, list[str]] = {}
    for host in plan.hosts:
        inherited = {candidate.name for candidate in host.nccl_settings if candidate.origin != "raybootstrap"}
        for setting in (candidate for candidate in host.nccl_settings if candidate.name in inherited):
            hosts.setdefault(setting, []).append(host.name)
    if hosts:
        yield "NCCL's settings, and where they come from:"
    for setting in sorted(hosts, key=lambda candidate: (candidate.name, not candidate.wins)):
        where = "" if len(hosts[setting]) == len(plan.hosts) else f" on {brief(hosts[setting], 36)}"
        yield plain(
            f"  {setting.name}={setting.value}  {setting.origin}{where}: {'wins' if setting.wins else 'overridden'}"
        )


def _layout(plan: Plan) -> Iterator[RenderableType]:
    ports = plan.ports
    head = f"{plan.head.name} at {plan.head.address}:{ports.gcs}, dashboard on {plan.dashboard_host}:{ports.dashboard}"
    yield plain(f"Ray: head {head}{', with TLS' if plan.encrypted else ''}")
    yield plain(f"  ports {ports.node_manager}-{ports.last_worker}, and ephemeral ones for NCCL, on every host")
    actions = grouped({host.name: host.action for host in plan.hosts})
    steps = {
        "build the runtime on": plan.builds_runtime,
        "stop": plan.removed,
        "lay Ray over the image on": plan.lays_ray,
        **{str(action): names for action, names in actions.items()},
    }
    if list(actions) != ["start"] or plan.removed or plan.builds_runtime or plan.lays_ray:
        yield plain(f"  {'; '.join(f'{step} {brief(hosts, 36)}' for step, hosts in steps.items() if hosts)}")
    if len(plan.hosts) > 1:
        none = "none. Ray Train and sharded checkpoints need one, or S3."
        yield plain(f"Shared folders: {', '.join(plan.shared_folders) or none}")
