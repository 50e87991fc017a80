"""Which RDMA ports NCCL should use on each host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.nccl_test.transports import is_turned_off
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.rdma import RdmaPort

# Two devices whose paths share a root complex and a root port sit behind one PCIe switch.
SWITCH_DEPTH = 2
# One kind of port is the fabric if it has this many times the rate of the rest.
CLEAR_LEAD = 2
# A DGX Spark shows each 200 Gbit/s cable as two ports of that rate, and two cables carry no more than one.
MOST_GBIT = {"NVIDIA GB10": 200}


class Fabric(NamedTuple):
    # Whether they are up or not. One that is down may never have been cabled.
    ports: list[RdmaPort]
    # Other active ports stand beside them, which NCCL would take too.
    has_bystanders: bool

    @property
    def active(self) -> list[RdmaPort]:
        return [port for port in self.ports if port.is_active]

    @property
    def kind(self) -> str | None:
        return "/".join(sorted({port.kind or "" for port in self.active})) or None

    def line_gbit(self, gpu_model: str) -> float:
        """Of the active ports together. A card carries no more than its PCIe link, however many ports it has."""
        cards: dict[str, list[RdmaPort]] = {}
        for port in self.active:
            cards.setdefault(port.card, []).append(port)
        total = sum(min(_gbit(ports), ports[0].pci_gbit or _gbit(ports)) for ports in cards.values())
        return min(total, MOST_GBIT.get(gpu_model, total))


def fabric_of(facts: HostFacts, env: Mapping[str, str]) -> Fabric:
    paths = facts.gpu_report.pci_paths
    return among(facts.rdma_ports, [gpu_path(paths, gpu.bus_id) for gpu in facts.gpu_report.read().gpus], env)


def gpu_path(pci_paths: Mapping[str, Sequence[str]], bus_id: str) -> tuple[str, ...]:
    return tuple(pci_paths.get(bus_id[-12:].lower(), ()))


def among(all_ports: Sequence[RdmaPort], gpu_paths: Sequence[tuple[str, ...]], env: Mapping[str, str]) -> Fabric:
    ports = [port for port in all_ports if port.kind and not is_turned_off(port.kind, env)]
    if efa := [port for port in ports if port.kind == "EFA"]:
        return Fabric(efa, False)
    if "NCCL_IB_HCA" in env:
        return Fabric([port for port in ports if port.is_selected_by(env["NCCL_IB_HCA"])], False)
    chosen = _beside_the_gpus(gpu_paths, ports) or _of_the_leading_kind(ports) or ports
    return Fabric(chosen, any(port.is_active for port in ports if port not in chosen))


def fastest_kind(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """The ports of the kind whose active ones have the highest rate together."""
    kinds = [[port for port in ports if port.kind == kind] for kind in ("InfiniBand", "RoCE")]
    return max(kinds, key=_gbit)


def _beside_the_gpus(gpu_paths: Sequence[tuple[str, ...]], ports: list[RdmaPort]) -> list[RdmaPort] | None:
    """Sure only if every GPU has a port beside it, and they are all of one kind. One port's rate proves nothing."""
    switches = {path[:SWITCH_DEPTH] for path in gpu_paths}
    near = [port for port in ports if len(port.pci_path) > SWITCH_DEPTH and port.pci_path[:SWITCH_DEPTH] in switches]
    kinds = {port.kind for port in near if port.is_active}
    return near if {port.pci_path[:SWITCH_DEPTH] for port in near} == switches and len(kinds) == 1 else None


def _of_the_leading_kind(ports: list[RdmaPort]) -> list[RdmaPort] | None:
    """For a virtual machine, which hides its PCIe switches. Azure has one Ethernet port beside eight of InfiniBand."""
    leading = fastest_kind(ports)
    rest = _gbit([port for port in ports if port not in leading])
    return leading if rest and _gbit(leading) >= CLEAR_LEAD * rest else None


def _gbit(ports: Sequence[RdmaPort]) -> float:
    return sum(port.gbit for port in ports if port.is_active)
