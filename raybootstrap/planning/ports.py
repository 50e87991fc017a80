"""Plans every port. Left to pick at random, Ray collides with itself about once in a hundred starts."""

from collections.abc import Mapping

from raybootstrap.core.findings import Failure, error
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.plan import Ports

GCS, DASHBOARD = 6379, 8265
# Below Linux's ephemeral range, and clear of torchrun's 29400 and 29500.
BLOCKS = (20000, 22000, 24000, 26000, 12000, 14000, 16000, 18000)
BLOCK_SIZE, FIRST_MASTER, FIRST_WORKER = 2000, 20, 200
WATCHERS = 1
DAEMONS = (
    "node_manager",
    "object_manager",
    "runtime_env_agent",
    "agent_http",
    "agent_grpc",
    "metrics",
    "dashboard_metrics",
    "autoscaler_metrics",
    "client",
)


def plan_ports(inventory: Inventory, hosts: Mapping[str, HostFacts]) -> Ports:
    taken = {name: _taken_by_others(facts) for name, facts in hosts.items()}
    on_head, node = taken[inventory.head], hosts[inventory.head].node
    fixed = {"port": inventory.ray.port, "dashboard_port": inventory.ray.dashboard_port}
    if clashes := {key: port for key, port in fixed.items() if port in on_head}:
        raise Failure(
            *(
                error("port-in-use", [inventory.head], f"Port {port} is in use.", f"Change or remove `ray.{key}`.")
                for key, port in clashes.items()
            )
        )
    old = node.ports if node and node.running else None
    avoided = on_head | set(filter(None, fixed.values()))
    gcs = inventory.ray.port or _next_free(old.gcs if old else GCS, avoided)
    dashboard = inventory.ray.dashboard_port or _next_free(old.dashboard if old else DASHBOARD, avoided | {gcs})
    anywhere = set().union(*taken.values())
    for base in ([old.first_master - FIRST_MASTER] if old else []) + list(BLOCKS):
        holds_the_heads = any(base <= port < base + BLOCK_SIZE for port in (gcs, dashboard))
        if not holds_the_heads and anywhere.isdisjoint(range(base, base + len(DAEMONS) + WATCHERS)):
            return Ports(
                gcs=gcs,
                dashboard=dashboard,
                first_master=base + FIRST_MASTER,
                last_master=base + FIRST_WORKER - 1,
                first_worker=base + FIRST_WORKER,
                last_worker=base + BLOCK_SIZE - 1,
                **{name: base + offset for offset, name in enumerate(DAEMONS)},
            )
    crowded = [name for name, ports in taken.items() if not ports.isdisjoint(BLOCKS)]
    message = f"Each block of ports that Ray could use ({', '.join(map(str, BLOCKS))}) is taken on some host."
    raise Failure(error("port-in-use", crowded, message, "Stop a cluster that is no longer needed."))


def _taken_by_others(facts: HostFacts) -> frozenset[int]:
    if not facts.node:
        return facts.used_ports
    ours = facts.node.ports.model_dump(exclude=None if facts.node.is_head else {"gcs", "dashboard"})
    return facts.used_ports - set(ours.values()) if facts.node.processes else facts.used_ports


def _next_free(port: int, taken: frozenset[int]) -> int:
    while port in taken:
        port += 1
    return port
