"""Hosts that are entered by `enter`, or run in a container of `image`."""

from collections.abc import Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.model.containers import OwnContainer
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host

CUDA_DRIVER = "libcuda.so.1"


def container_lasts(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if facts.container and facts.container.is_fleeting:
        message = "`enter` makes a new container each time, and Ray would end with the connection."
        remedy = "Start one that stays, and join it: `docker exec -i NAME`, or `apptainer exec instance://NAME`."
        yield error("container-not-lasting", [host.name], message, remedy)


def containers_have_what_their_hosts_have(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, host in cluster.hosts.items():
        if cluster.has_image and (own := cluster.facts[name].own_container):
            yield from _against_its_host(host, cluster.facts[name], own)


def _against_its_host(host: Host, facts: HostFacts, own: OwnContainer) -> Iterator[Finding]:
    if not own.is_inside:
        remedy = "Check that the image has /bin/sh and sleep, and that logind lets your processes stay."
        yield error("container-failed", [host.name], "Its container does not stay running.", remedy)
    elif (count := len(facts.gpu_report.parse()[0])) < own.gpus:
        remedy = "Check NVIDIA's container toolkit there. After a driver's upgrade, write its CDI file again."
        yield error("container-lacks", [host.name], f"Its container has {count} of the host's {own.gpus} GPUs.", remedy)
    for name in own.missing:
        # With `gpus: 0`, the container is given neither the GPUs nor their driver.
        if name == CUDA_DRIVER and not own.gpus:
            continue
        effect, remedy = _of_lacking(name)
        yield error("container-lacks", [host.name], f"Its container lacks the host's {name}, so {effect}.", remedy)


def _of_lacking(name: str) -> tuple[str, str]:
    """Returns what follows from the lack of a device or a library, and the remedy."""
    if name == CUDA_DRIVER:
        remedy = "Check NVIDIA's container toolkit there, and that NVIDIA_DRIVER_CAPABILITIES includes `compute`."
        return "CUDA can't start", remedy
    if name.startswith("/dev/"):
        return "NCCL would fall back to TCP", "Check `image.args`."
    return "NCCL would fall back to TCP", "Add rdma-core to the image: apt-get install ibverbs-providers"


def networks(cluster: ClusterFacts, is_cut_off: bool) -> Iterator[Finding]:
    """Names containers that lack the host's network.

    It is an error only if the network test failed, since macvlan, say, may work.
    """
    apart = [name for name, facts in cluster.facts.items() if facts.container and facts.container.has_own_network]
    if apart and len(cluster.facts) > 1:
        message = "Its container lacks the host's network, so the host's NICs are not seen there."
        remedy = "Start the container with `--network host`, and with `--device /dev/infiniband` for RDMA."
        yield (error if is_cut_off else warning)("container-network", apart, message, remedy)
