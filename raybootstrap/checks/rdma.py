"""InfiniBand, RoCE and EFA."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.model.fabric import Basis, Fabric, fabric_of
from raybootstrap.model.port_roles import by_model, fastest_kind, top_gbit
from raybootstrap.model.rdma import RdmaPort

ENOUGH_LOCKED_BYTES = 1 << 30
CHECK_THE_CABLE = "Check its cable and switch port with `ibstat`."
OR_TCP = "To train over TCP instead, set NCCL_NET: Socket in the inventory's `env`."


def every_host_has_the_fabric(cluster: ClusterFacts) -> Iterator[Finding]:
    """Checks that every host has RDMA if any does. Otherwise ranks choose different transports, and hang."""
    working = {name: fabric.kind for name, fabric in cluster.fabrics.items() if fabric.kind}
    for name, fabric in cluster.fabrics.items() if working else ():
        if fabric.kind or fabric.locked or _selects_nothing(cluster, name):
            continue
        if fabric.ports:
            message = (
                f"None of its RDMA ports is active, and {len(working)} other hosts have RDMA: {_states(fabric.ports)}."
            )
            yield error("rdma-down", [name], message, f"{CHECK_THE_CABLE} {OR_TCP}")
        else:
            message = f"It has no RDMA port that NCCL may use, and {len(working)} other hosts have."
            remedy = f"Load its RDMA driver, or pass /dev/infiniband into its container. {OR_TCP}"
            yield error("rdma-down", [name], message, remedy)
    if odd := odd_ones(working):
        yield error("rdma-mismatch", odd, f"The hosts' fabrics are of different kinds:{table(working)}", OR_TCP)


def ports_are_alike(cluster: ClusterFacts) -> Iterator[Finding]:
    """Compares ports by count, rate and slot, not by name: a cable may join port 0 of one host to port 1 of another."""
    gpus = cluster.gpus
    # Another model of server may well have other ports.
    models = {
        name: (gpus[name][0].name, len(gpus[name]), fabric.kind)
        for name, fabric in cluster.fabrics.items()
        if fabric.kind and not fabric.locked
    }
    for (_, gpu_count, _), names in grouped(models).items():
        yield from _compare({name: cluster.fabrics[name] for name in names}, gpu_count)


def _compare(fabrics: Mapping[str, Fabric], gpu_count: int) -> Iterator[Finding]:
    rates = {
        name: tuple(sorted((port.gbit for port in fabric.active), reverse=True)) for name, fabric in fabrics.items()
    }
    usual, peers = max(grouped(rates).items(), key=lambda group: (len(group[1]), len(group[0]), group[0]))
    slots = Counter(slot for fabric in fabrics.values() for slot in {port.slot for port in fabric.ports})
    cabled = {port.slot for fabric in fabrics.values() for port in fabric.active}
    usual_counts = _usual_active_counts(list(fabrics.values()))
    lesser = []
    for name, port_rates in rates.items():
        fabric = fabrics[name]
        lacks_a_rail = len(port_rates) < len(usual) and not _is_spare(fabric, len(usual), gpu_count)
        lacks_a_rail = lacks_a_rail and not _has_other_gpus(fabric, fabrics[peers[0]])
        is_sure = len(peers) > len(fabrics) / 2 or not _serves_evenly(len(port_rates), gpu_count)
        lost = _lost_rails(fabric, usual_counts, gpu_count)
        if not lost and lacks_a_rail and is_sure:
            lost = [port for port in fabric.ports if not port.is_active]
        # A port that is down on every host was never cabled. With a layout of its own, a host can't show that.
        has_own_layout = all(slots[port.slot] == 1 for port in fabric.ports)
        if lost := [port for port in lost if has_own_layout or port.slot in cabled]:
            peers_have = (
                f"its peers have {len(usual)}" if len(usual) > len(port_rates) else "lacks one that its peers have"
            )
            message = f"It has {len(port_rates)} active RDMA ports, and {peers_have}: {_states(lost)}."
            yield error("rdma-down", [name], message, f"{CHECK_THE_CABLE} {OR_TCP}")
        elif lacks_a_rail or sum(port_rates[: len(usual)]) < sum(usual[: len(port_rates)]):
            lesser.append(name)
    if lesser:
        words = {
            name: f"{len(port_rates)} ports, {sum(port_rates):g} Gbit/s in all" for name, port_rates in rates.items()
        }
        remedy = "Compare `ibstat` with another host's: a card may be missing, or a link may have trained low."
        yield warning("rdma-degraded", lesser, f"It has less RDMA than its peers:{table(words)}", remedy)


def _usual_active_counts(fabrics: Sequence[Fabric]) -> dict[tuple[str, ...], int]:
    """Maps each PCIe switch to the number of active ports that at least half of the hosts have behind it."""
    counts: dict[tuple[str, ...], list[int]] = {}
    for fabric in fabrics:
        active = Counter(port.switch for port in fabric.active)
        for switch in {port.switch for port in fabric.ports}:
            counts.setdefault(switch, []).append(active[switch])
    return {switch: sorted(seen)[len(seen) // 2] for switch, seen in counts.items()}


def _lost_rails(fabric: Fabric, usual_counts: Mapping[tuple[str, ...], int], gpu_count: int) -> list[RdmaPort]:
    """Finds the rails that are down here and up on the peers, even if each of those has lost another."""
    if not fabric.has_known_rails:
        return []
    active = Counter(port.switch for port in fabric.active)
    lost = [port for port in fabric.ports if not port.is_active and active[port.switch] < usual_counts[port.switch]]
    # With a like share for every GPU, the rest are second ports that only some hosts have cabled.
    return lost if fabric.leaves_a_gpu_without_rail or len(fabric.active) % gpu_count else []


def _serves_evenly(ports: int, gpus: int) -> bool:
    return ports % gpus == 0 or gpus % ports == 0


def _is_spare(fabric: Fabric, usual: int, gpus: int) -> bool:
    """Whether the ports that its peers have more of are something other than rails, such as storage."""
    if fabric.leaves_a_gpu_without_rail:
        return False
    count = len(fabric.active)
    has_one_for_each_gpu = count >= gpus and fabric.ports != fabric.active
    return _serves_evenly(count, gpus) and (has_one_for_each_gpu or not _serves_evenly(usual, gpus))


def _has_other_gpus(fabric: Fabric, peer: Fabric) -> bool:
    """Whether a scheduler gave it other GPUs of a like server, and its peer's rails work here too."""
    if fabric.basis != Basis.BESIDE_THE_GPUS or fabric.gpu_paths == peer.gpu_paths:
        return False
    working = {port.slot for port in (*fabric.ports, *fabric.others) if port.is_active}
    return fabric.active == fabric.ports and working >= {port.slot for port in peer.active}


def _states(ports: Iterable[RdmaPort]) -> str:
    return ", ".join(f"{port.name} is {port.state.rpartition(' ')[2]}" for port in ports)


def _names(ports: Iterable[RdmaPort]) -> str:
    return ", ".join(port.name for port in ports)


def devices_can_be_opened(cluster: ClusterFacts) -> Iterator[Finding]:
    """Names RDMA devices that the login can't open.

    NCCL skips such a device, and with none left it silently uses TCP.
    """
    most = max((len(fabric.active) for fabric in cluster.fabrics.values()), default=0)
    for name, fabric in cluster.fabrics.items():
        if not fabric.locked:
            continue
        message = f"This login can't open {_names(fabric.locked)} ({fabric.locked[0].open_error})"
        remedy = (
            "On the host, run `sudo chmod a+rw /dev/infiniband/uverbs*`; "
            "start a container with `--device /dev/infiniband`."
        )
        if not fabric.active:
            yield error("rdma-no-access", [name], f"{message}, so NCCL can't use RDMA.", f"{remedy} {OR_TCP}")
        elif len(fabric.active) < most:
            yield error("rdma-no-access", [name], f"{message}, so it has fewer rails than its peers.", remedy)
        else:
            # A scheduler may give each job a share of the NICs.
            yield info("rdma-no-access", [name], f"{message}, so NCCL uses only the other ports.", remedy)


def settings_fit_the_ports(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        if _selects_nothing(cluster, name) and not _active_bridges(fabric):
            unset = _without_own_hca(cluster, name)
            has = _names(port for port in (*unset.ports, *unset.others) if port.is_active)
            message = f"NCCL_IB_HCA={cluster.settings[name]['NCCL_IB_HCA']} selects none of its active ports: {has}."
            yield error("rdma-hca-unmatched", [name], message, "Remove NCCL_IB_HCA, or give this host its own.")


def nvswitch_ports_are_left_out(cluster: ClusterFacts) -> Iterator[Finding]:
    """Judges the user's own NCCL_IB_HCA, which is never overridden."""
    for name, fabric in cluster.fabrics.items():
        if "NCCL_IB_HCA" not in cluster.settings[name] or not (bridges := _active_bridges(fabric)):
            continue
        unset = _without_own_hca(cluster, name)
        message = (
            f"NCCL_IB_HCA={cluster.settings[name]['NCCL_IB_HCA']} selects {_names(bridges)}, "
            "which only manage this host's NVSwitches and reach no other host."
        )
        remedy = f"Remove NCCL_IB_HCA, and this host gets '{unset.hca_setting}'."
        # NCCL takes the nearest port of each GPU, and EFA's plugin takes none of these.
        served = {port.switch for port in fabric.active}
        has_nearer_ports = unset.basis == Basis.BESIDE_THE_GPUS and served >= {port.switch for port in unset.ports}
        report = warning if has_nearer_ports or fabric.kind == "EFA" else error
        yield report("rdma-nvswitch-ports", [name], message, remedy)


def ports_can_be_told_apart(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, fabric in cluster.fabrics.items():
        if "/" in (fabric.kind or ""):
            message = "InfiniBand and RoCE ports are both active, and which serves the GPUs can't be told."
            likeliest = ",".join(port.name for port in fastest_kind(fabric.active))
            remedy = f"List the fabric's in the inventory's `env`, like NCCL_IB_HCA: '={likeliest}'"
            yield warning("rdma-mixed-links", [name], message, remedy)
        elif fabric.is_unclear:
            models = "; ".join(
                f"{_names(ports)} at {top_gbit(ports):g} Gbit/s" for ports in by_model(fabric.active).values()
            )
            message = f"Which of its RDMA ports serve the GPUs can't be told, so NCCL chooses among them: {models}."
            remedy = "If some are for storage or management, list the rest as NCCL_IB_HCA in the inventory's `env`."
            yield info("rdma-ports-unclear", [name], message, remedy)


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
            where = "in the image" if cluster.facts[name].own_container else "there"
            yield error("efa-plugin-missing", [name], message, f"Run AWS's EFA installer {where}. {OR_TCP}")


def _selects_nothing(cluster: ClusterFacts, name: str) -> bool:
    """Whether the user's NCCL_IB_HCA leaves out every active port that the host has."""
    fabric = cluster.fabrics[name]
    if "NCCL_IB_HCA" not in cluster.settings[name] or fabric.active or fabric.locked:
        return False
    unset = _without_own_hca(cluster, name)
    return any(port.is_active for port in (*unset.ports, *unset.others))


def _without_own_hca(cluster: ClusterFacts, name: str) -> Fabric:
    settings = {variable: value for variable, value in cluster.settings[name].items() if variable != "NCCL_IB_HCA"}
    return fabric_of(cluster.facts[name], settings)


def _active_bridges(fabric: Fabric) -> list[RdmaPort]:
    return [port for port in fabric.bridges if port.is_usable]
