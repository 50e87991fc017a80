"""A host's RDMA NICs, each with the GPU that tests it."""

from collections.abc import Mapping, Sequence

from raybootstrap.core.nccl_test.rails import Nic
from raybootstrap.model import fabric
from raybootstrap.model.rdma import RdmaPort


def nics(ports: Sequence[RdmaPort], gpu_paths: Sequence[tuple[str, ...]], env: Mapping[str, str]) -> list[Nic]:
    """`gpu_paths` are those of the job's GPUs on the PCI bus, by LOCAL_RANK."""
    chosen = fabric.among(ports, gpu_paths, env)
    if chosen.kind == "EFA":
        count = min(len(gpu_paths), len(chosen.active))
        return [Nic(None, local * len(gpu_paths) // count, chosen.line_gbit("") / count) for local in range(count)]
    in_order = sorted(chosen.ports, key=lambda port: (port.pci_path[-1:], port.name))
    return [
        Nic(port.name, _nearest(port, gpu_paths, order), min(port.gbit, port.pci_gbit or port.gbit), port.is_active)
        for order, port in enumerate(in_order)
    ]


def _nearest(port: RdmaPort, gpu_paths: Sequence[tuple[str, ...]], order: int) -> int:
    """A virtual machine hides its PCIe switches, and lists NICs and GPUs in the same order."""
    shared = [len(set(port.pci_path) & set(path)) for path in gpu_paths]
    nearest = [local for local, depth in enumerate(shared) if depth == max(shared)]
    return nearest[order % len(nearest)]
