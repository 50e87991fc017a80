"""InfiniBand, RoCE and EFA."""

import posixpath
from collections.abc import Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.model.fabric import is_turned_off

ENOUGH_LOCKED_BYTES = 1 << 30
OR_TCP = "To train over TCP instead, set NCCL_NET: Socket in the inventory's `env`."


def every_host_has_the_fabric(cluster: ClusterFacts) -> Iterator[Finding]:
    """Otherwise ranks choose different transports, and hang."""
    kinds = {name: fabric.kind for name, fabric in cluster.fabrics.items()}
    working = {name: kind for name, kind in kinds.items() if kind}
    for name, fabric in cluster.fabrics.items() if working else ():
        if down := [f"{port.name} is {port.state.rpartition(' ')[2]}" for port in fabric.ports if not port.is_active]:
            message = f"RDMA port {', '.join(down)}; on other hosts it is ACTIVE."
            yield error("rdma-down", [name], message, f"Check its cable and switch port with `ibstat`. {OR_TCP}")
        elif not fabric.kind and not _selects_nothing(cluster, name):
            message = f"It has no RDMA port that NCCL may use, and {len(working)} other hosts have."
            remedy = f"Load its RDMA driver, or pass /dev/infiniband into its container. {OR_TCP}"
            yield error("rdma-down", [name], message, remedy)
    if odd := odd_ones(working):
        yield error("rdma-mismatch", odd, f"The hosts' fabrics are of different kinds:{table(working)}", OR_TCP)


def ports_are_alike(cluster: ClusterFacts) -> Iterator[Finding]:
    whole = {name: fabric for name, fabric in cluster.fabrics.items() if fabric.kind and fabric.ports == fabric.active}
    # Another model of server may well have other ports.
    for names in grouped(
        {name: (cluster.gpus[name][0].name, len(cluster.gpus[name]), whole[name].kind) for name in whole}
    ).values():
        shapes = {name: (len(whole[name].ports), sum(port.gbit for port in whole[name].ports)) for name in names}
        usual = max(grouped(shapes).items(), key=lambda group: (len(group[1]), group[0]))[0]
        if lesser := [name for name in names if shapes[name] < usual]:
            words = {name: f"{count} ports, {gbit:g} Gbit/s in all" for name, (count, gbit) in shapes.items()}
            remedy = "Compare `ibstat` with another host's: a card may be missing, or a link may have trained low."
            yield warning("rdma-degraded", lesser, f"It has less RDMA than its peers:{table(words)}", remedy)


def settings_fit_the_ports(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        if _selects_nothing(cluster, name):
            has = ", ".join(port.name for port in cluster.facts[name].rdma_ports if port.is_active)
            message = f"NCCL_IB_HCA={cluster.settings[name]['NCCL_IB_HCA']} selects none of its active ports: {has}."
            yield error("rdma-hca-unmatched", [name], message, "Remove NCCL_IB_HCA, or give this host its own.")
        if "/" in (fabric.kind or ""):
            message = "InfiniBand and RoCE ports are both active, and which serves the GPUs can't be told."
            remedy = f"List the fabric's in the inventory's `env`, like NCCL_IB_HCA: '={fabric.active[0].name}'"
            yield warning("rdma-mixed-links", [name], message, remedy)
        fixed = cluster.settings[name].get("NCCL_IB_GID_INDEX", "-1")
        for port in fabric.active if fixed != "-1" else ():
            right = [str(gid.index) for gid in port.gids if gid.is_routable]
            if right and fixed not in right:
                message = f"NCCL_IB_GID_INDEX={fixed}, but the RoCE v2 address of {port.name} has index {right[0]}."
                yield warning(
                    "roce-gid-wrong", [name], message, "Remove NCCL_IB_GID_INDEX: it is then found for each host."
                )
                break


def memory_can_be_locked(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        limit = cluster.facts[name].limits.locked_bytes
        if fabric.kind and limit is not None and limit < ENOUGH_LOCKED_BYTES:
            remedy = (
                "Run: echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf "
                "(for a container: --ulimit memlock=-1)"
            )
            yield error("memlock-limited", [name], f"RDMA pins memory, and only {limit >> 10:,} KiB may be.", remedy)


def efa_has_its_plugin(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        libraries = cluster.facts[name].efa_libraries
        files = map(posixpath.basename, (*libraries.installed, *libraries.loadable))
        is_users = "NCCL_NET_PLUGIN" in cluster.settings[name] or "LD_LIBRARY_PATH" in cluster.hosts[name].env
        if fabric.kind == "EFA" and not is_users and not any(file.startswith("libnccl-net") for file in files):
            message = "It has EFA, but not the aws-ofi-nccl plugin, so NCCL would fall back to TCP."
            yield error("efa-plugin-missing", [name], message, f"Run AWS's EFA installer there. {OR_TCP}")


def _selects_nothing(cluster: ClusterFacts, name: str) -> bool:
    env = cluster.settings[name]
    usable = (port for port in cluster.facts[name].rdma_ports if port.is_active and not is_turned_off(port.kind, env))
    return "NCCL_IB_HCA" in env and not cluster.fabrics[name].ports and any(usable)
