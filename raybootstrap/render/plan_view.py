"""A plan, with equal hosts folded into one row."""

from collections.abc import Iterator

from rich.console import RenderableType

from raybootstrap.checks.compare import grouped
from raybootstrap.model.facts import HostFacts, Nic
from raybootstrap.model.host_ranges import fold
from raybootstrap.model.plan import HostPlan, Plan, redacted
from raybootstrap.model.results import PlanResult
from raybootstrap.render import words
from raybootstrap.render.words import plain

MOST_PASSED_OVER = 4


def plan_view(result: PlanResult, in_full: bool) -> Iterator[RenderableType]:
    if not result.facts:
        return
    rows = grouped({name: _hardware(facts) for name, facts in result.facts.items()})
    yield words.table(["Hosts", "GPUs", "NICs", "Software"], [(fold(names), *row) for row, names in rows.items()])
    if plan := result.plan:
        yield ""
        yield from _network(plan)
        yield from _environment(plan, in_full)
        yield from _layout(plan)
    yield ""


def _hardware(facts: HostFacts) -> tuple[str, str, str]:
    cards, python = facts.gpu_report.parse()[0], facts.python
    gpus = words.gpus(cards) if cards or not (facts.gpu_report.gpus or facts.gpu_report.pci_devices) else "unknown"
    if cards:
        gpus += f"\n{f'{cards[0].memory_mib} MiB, ' if cards[0].memory_mib else ''}driver {cards[0].driver}"
    nics = [_nic(nic) for nic in facts.nics if nic.addresses and not nic.is_loopback]
    nics[6:] = [f"and {len(nics) - 6} more"] if nics[6:] else []
    software = f"Python {python.version}\nRay {python.ray}\ntorch {python.torch or 'missing'}" if python else "no Ray"
    return gpus, "\n".join(nics) or "lo", software


def _nic(nic: Nic) -> str:
    speed = f" {nic.speed_mbit / 1000:g}G" if nic.speed_mbit else ""
    return f"{nic.name}{speed} mtu {nic.mtu}" if nic.up else f"{nic.name} down"


def _network(plan: Plan) -> Iterator[RenderableType]:
    yield plain(f"Network: {', '.join(plan.network.subnets[:4])}: {plan.network.reason}")
    for line in plan.network.passed_over[:MOST_PASSED_OVER]:
        yield plain(f"  not {line}", "dim")
    by_interface: dict[str, list[HostPlan]] = {}
    for host in plan.hosts:
        by_interface.setdefault(host.interface, []).append(host)
    for interface, hosts in by_interface.items():
        yield plain(f"  {fold(host.name for host in hosts)}: {interface}, {fold(host.address for host in hosts)}")


def _environment(plan: Plan, in_full: bool) -> Iterator[RenderableType]:
    yield "Environment:"
    envs = {host.name: redacted(host.env) for host in plan.hosts}
    names = dict.fromkeys(name for env in envs.values() for name in env)
    for name in names if in_full else ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if all(host.env.get(name) == host.address for host in plan.hosts):
            yield plain(f"  {name}: each host's own address")
            continue
        for value, hosts in grouped({host: env[name] for host, env in envs.items() if name in env}).items():
            yield plain(f"  {name}={value}{'' if len(hosts) == len(envs) else f'  on {fold(hosts)}'}")


def _layout(plan: Plan) -> Iterator[RenderableType]:
    ports = plan.ports
    head = f"{plan.head.name} at {plan.head.address}:{ports.gcs}, dashboard on {plan.dashboard_host}:{ports.dashboard}"
    yield plain(f"Ray: head {head}; ports {ports.node_manager}-{ports.last_worker}")
    actions = grouped({host.name: host.action for host in plan.hosts})
    if list(actions) != ["start"]:
        yield plain(f"  {'; '.join(f'{action} {fold(hosts)}' for action, hosts in actions.items())}")
    if len(plan.hosts) > 1:
        none = "none. Ray Train and sharded checkpoints need one, or S3."
        yield plain(f"Shared folders: {', '.join(plan.shared_folders) or none}")
