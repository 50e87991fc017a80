"""Chooses the RDMA paths to test: on each rail, from every host to its neighbours."""

from collections.abc import Mapping

from raybootstrap.checks import roce
from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.checks.rdma_paths import why_untestable
from raybootstrap.core.compare import grouped
from raybootstrap.core.nccl.settings import read_number
from raybootstrap.core.rdma_test import PortSettings
from raybootstrap.model import gid_choice
from raybootstrap.model.fabric import Fabric
from raybootstrap.model.rail_slots import like_ports
from raybootstrap.model.rdma import SWITCH_DEPTH, RdmaPort
from raybootstrap.model.rdma_paths import PathEnd, RdmaPath
from raybootstrap.planning.rdma import rdma_variables

# With the next two hosts, a good port between two bad ones still has a path that passes.
NEIGHBOUR_DISTANCES = (1, 2)
# Beyond this size only the next host is taken, since every path costs the control machine time.
LARGE_RING = 256


def paths_to_test(cluster: ClusterFacts) -> list[RdmaPath]:
    fabrics = {host: fabric for host, fabric in cluster.fabrics.items() if not why_untestable(cluster, host)}
    used = {host: _used_by_nccl(fabric) for host, fabric in fabrics.items()}
    settings = {host: {**cluster.settings[host], **rdma_variables(cluster, host)} for host in fabrics}
    searches = {host: not roce.takes_one_gid_index(cluster, host) for host in fabrics}
    unclear = {host for host, fabric in fabrics.items() if fabric.is_unclear}
    paths = []
    for number, rail in enumerate(like_ports({host: fabric.ports for host, fabric in fabrics.items()})):
        ports = {host: port for host, port in rail.items() if port.name in used[host]}
        ends = {host: _end(host, port, settings[host], searches[host]) for host, port in ports.items()}
        kinds = {host: port.kind for host, port in ports.items()}
        slots = {host: port.slot for host, port in ports.items()}
        # Like servers go next to each other, since only a failure between them is certain.
        ring = [host for alike in grouped(slots).values() for host in alike]
        for first, second in neighbours(ring):
            if (kind := kinds[first]) and kind == kinds[second]:
                is_certain = slots[first] == slots[second] and unclear.isdisjoint((first, second))
                paths.append(RdmaPath(rail=number, kind=kind, ends=(ends[first], ends[second]), is_certain=is_certain))
    return paths


def neighbours(hosts: list[str]) -> list[tuple[str, str]]:
    """Pairs each host of a ring with the next ones, and lists no pair twice."""
    distances = NEIGHBOUR_DISTANCES if len(hosts) <= LARGE_RING else NEIGHBOUR_DISTANCES[:1]
    pairs = (sorted((place, (place + distance) % len(hosts))) for place in range(len(hosts)) for distance in distances)
    return list(dict.fromkeys((hosts[first], hosts[second]) for first, second in pairs if first != second))


def port_settings(end: PathEnd, settings: Mapping[str, str]) -> PortSettings:
    device, _, port = end.port.rpartition(":")
    return PortSettings(
        device=device,
        port=int(port),
        gid_index=end.gid_index,
        pkey_index=read_number(settings, "NCCL_IB_PKEY", 0),
        service_level=max(0, read_number(settings, "NCCL_IB_SL", 0)),
        traffic_class=max(0, read_number(settings, "NCCL_IB_TC", 0)),
    )


def _end(host: str, port: RdmaPort, settings: Mapping[str, str], searches: bool) -> PathEnd:
    index = gid_choice.gid_index(port, settings, searches=searches)
    address = next((str(gid_choice.address_of(gid)) for gid in port.gids if gid.index == index), None)
    return PathEnd(host=host, port=port.name, gid_index=index, address=address)


def _used_by_nccl(fabric: Fabric) -> set[str]:
    """Names the ports that are some GPU's best. NCCL opens the others too, and sends nothing through them."""
    if fabric.has_known_rails or not fabric.active:
        return {port.name for port in fabric.active}
    contenders = fabric.contenders
    used = set()
    for gpu_path in fabric.gpu_paths or [()]:
        near = [port for port in contenders if port.switch == gpu_path[:SWITCH_DEPTH]] or contenders
        fastest = max(port.gbit for port in near)
        used |= {port.name for port in near if port.gbit == fastest}
    return used
