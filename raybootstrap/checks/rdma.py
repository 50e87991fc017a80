"""InfiniBand, RoCE and EFA."""

import posixpath
from collections.abc import Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.nccl_test.transports import is_turned_off
from raybootstrap.model.fabric import Fabric, fastest_kind

ENOUGH_LOCKED_BYTES = 1 << 30
CHECK_THE_CABLE = "Check its cable and switch port with `ibstat`."
OR_TCP = "To train over TCP instead, set NCCL_NET: Socket in the inventory's `env`."


def every_host_has_the_fabric(cluster: ClusterFacts) -> Iterator[Finding]:
    """Otherwise ranks choose different transports, and hang."""
    working = {name: fabric.kind for name, fabric in cluster.fabrics.items() if fabric.kind}
    for name, fabric in cluster.fabrics.items() if working else ():
        if fabric.kind or _selects_nothing(cluster, name):
            continue
        if fabric.ports:
            message = f"None of its RDMA ports is active, and {len(working)} other hosts have RDMA: {_down(fabric)}."
            yield error("rdma-down", [name], message, f"{CHECK_THE_CABLE} {OR_TCP}")
        else:
            message = f"It has no RDMA port that NCCL may use, and {len(working)} other hosts have."
            remedy = f"Load its RDMA driver, or pass /dev/infiniband into its container. {OR_TCP}"
            yield error("rdma-down", [name], message, remedy)
    if odd := odd_ones(working):
        yield error("rdma-mismatch", odd, f"The hosts' fabrics are of different kinds:{table(working)}", OR_TCP)


def ports_are_alike(cluster: ClusterFacts) -> Iterator[Finding]:
    """By count and rate, not by name: a cable may join port 0 of one host to port 1 of another."""
    gpus, fabrics = cluster.gpus, cluster.fabrics
    # Another model of server may well have other ports.
    models = {name: (gpus[name][0].name, len(gpus[name]), one.kind) for name, one in fabrics.items() if one.kind}
    for (_, gpu_count, _), names in grouped(models).items():
        rates = {name: tuple(sorted((port.gbit for port in fabrics[name].active), reverse=True)) for name in names}
        usual, peers = max(grouped(rates).items(), key=lambda group: (len(group[1]), len(group[0]), group[0]))
        lesser = []
        for name, own in rates.items():
            fabric = fabrics[name]
            lacks_a_rail = len(own) < len(usual) and not _is_spare(fabric, len(usual), gpu_count)
            is_sure = len(peers) > len(names) / 2 or not _serves_evenly(len(own), gpu_count)
            if lacks_a_rail and is_sure and fabric.ports != fabric.active:
                down = _down(fabric, fabrics[peers[0]])
                message = f"It has {len(own)} active RDMA ports, and its peers have {len(usual)}: {down}."
                yield error("rdma-down", [name], message, f"{CHECK_THE_CABLE} {OR_TCP}")
            elif lacks_a_rail or sum(own[: len(usual)]) < sum(usual[: len(own)]):
                lesser.append(name)
        if lesser:
            words = {name: f"{len(own)} ports, {sum(own):g} Gbit/s in all" for name, own in rates.items()}
            remedy = "Compare `ibstat` with another host's: a card may be missing, or a link may have trained low."
            yield warning("rdma-degraded", lesser, f"It has less RDMA than its peers:{table(words)}", remedy)


def _serves_evenly(ports: int, gpus: int) -> bool:
    return ports % gpus == 0 or gpus % ports == 0


def _is_spare(fabric: Fabric, usual: int, gpus: int) -> bool:
    """Whether the ports that its peers have more of are something other than rails, such as storage."""
    count = len(fabric.active)
    has_one_for_each_gpu = count >= gpus and fabric.ports != fabric.active
    return _serves_evenly(count, gpus) and (has_one_for_each_gpu or not _serves_evenly(usual, gpus))


def _down(fabric: Fabric, peer: Fabric | None = None) -> str:
    """The ports that are down; only those that the peer has up, if there are such."""
    down = [port for port in fabric.ports if not port.is_active]
    cabled = {port.name for port in peer.active} if peer else set()
    telling = [port for port in down if port.name in cabled] or down
    return ", ".join(f"{port.name} is {port.state.rpartition(' ')[2]}" for port in telling)


def settings_fit_the_ports(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        if _selects_nothing(cluster, name):
            has = ", ".join(port.name for port in cluster.facts[name].rdma_ports if port.is_active)
            message = f"NCCL_IB_HCA={cluster.settings[name]['NCCL_IB_HCA']} selects none of its active ports: {has}."
            yield error("rdma-hca-unmatched", [name], message, "Remove NCCL_IB_HCA, or give this host its own.")
        if "/" in (fabric.kind or ""):
            message = "InfiniBand and RoCE ports are both active, and which serves the GPUs can't be told."
            likeliest = ",".join(port.name for port in fastest_kind(fabric.active))
            remedy = f"List the fabric's in the inventory's `env`, like NCCL_IB_HCA: '={likeliest}'"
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
    return "NCCL_IB_HCA" in env and not cluster.fabrics[name].active and any(usable)
