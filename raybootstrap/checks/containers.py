"""Hosts that are entered by `enter`, or run in a container of `image`."""

from collections.abc import Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.checks.rdma import OR_TCP
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.names import CUDA_DRIVER
from raybootstrap.core.nccl_test.transports import is_turned_off
from raybootstrap.model.containers import OwnContainer
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host

START_AGAIN = "Then run `down` and `up`."
ADD_RDMA_CORE = "Add rdma-core to the image, with `apt-get install ibverbs-providers`."


def container_lasts(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if facts.container and facts.container.is_fleeting:
        message = "`enter` makes a new container each time, and Ray would end with the connection."
        remedy = "Start one that stays, and join it: `docker exec -i NAME`, or `apptainer exec instance://NAME`."
        yield error("container-not-lasting", [host.name], message, remedy)


def containers_have_what_their_hosts_have(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, host in cluster.hosts.items():
        if cluster.has_image and (own := cluster.facts[name].own_container):
            yield from _against_its_host(cluster, host, own)


def _against_its_host(cluster: ClusterFacts, host: Host, own: OwnContainer) -> Iterator[Finding]:
    if not own.is_inside:
        remedy = "Check that the image has /bin/sh and sleep, and that logind lets your processes stay."
        yield error("container-failed", [host.name], "Its container does not stay running.", remedy)
    elif (count := len(cluster.facts[host.name].gpu_report.parse()[0])) < own.gpus:
        remedy = "Check NVIDIA's container toolkit there. After a driver's upgrade, write its CDI file again."
        yield error("container-lacks", [host.name], f"Its container has {count} of the host's {own.gpus} GPUs.", remedy)
    for name in own.missing:
        if name.startswith("lib") and "LD_LIBRARY_PATH" in host.env:
            # It may lie there, and the NCCL test shows whether it loads.
            continue
        if name == CUDA_DRIVER and own.gpus:
            remedy = "Check NVIDIA's container toolkit there, and that NVIDIA_DRIVER_CAPABILITIES includes `compute`."
            message = f"Its container lacks the host's {name}, so CUDA can't start."
            yield error("container-lacks", [host.name], message, f"{remedy} {START_AGAIN}")
        elif name != CUDA_DRIVER and _would_use_rdma(cluster, host.name):
            remedy = "Check `image.args`." if name.startswith("/dev/") else ADD_RDMA_CORE
            message = f"Its container lacks the host's {name}, so NCCL would fall back to TCP."
            yield error("container-lacks", [host.name], message, f"{remedy} {START_AGAIN} {OR_TCP}")


def _would_use_rdma(cluster: ClusterFacts, name: str) -> bool:
    ports = cluster.facts[name].rdma_ports
    # A container that lacks the devices may not see their ports either.
    kinds = {port.kind for port in ports if port.kind and port.is_active} if ports else {"InfiniBand"}
    return name in cluster.fabrics and not all(is_turned_off(kind, cluster.settings[name]) for kind in kinds)


def networks(cluster: ClusterFacts, is_cut_off: bool) -> Iterator[Finding]:
    """Names containers that lack the host's network.

    It is an error only if the network test failed, since macvlan, say, may work.
    """
    apart = [name for name, facts in cluster.facts.items() if facts.container and facts.container.has_own_network]
    if apart and len(cluster.facts) > 1:
        message = "Its container lacks the host's network, so the host's NICs are not seen there."
        remedy = "Start the container with `--network host`, and with `--device /dev/infiniband` for RDMA."
        yield (error if is_cut_off else warning)("container-network", apart, message, remedy)
