"""Which RDMA ports NCCL should use on each host."""

from collections.abc import Mapping
from typing import NamedTuple

from raybootstrap.model.facts import HostFacts
from raybootstrap.model.rdma import RdmaPort

# Two devices whose paths share a root complex and a root port sit behind one PCIe switch.
SWITCH_DEPTH = 2


class Fabric(NamedTuple):
    # Whether they are up or not.
    ports: list[RdmaPort]
    # Other active ports stand beside them, which NCCL would take too.
    has_bystanders: bool

    @property
    def active(self) -> list[RdmaPort]:
        return [port for port in self.ports if port.is_active]

    @property
    def kind(self) -> str | None:
        return "/".join(sorted({port.kind or "" for port in self.active})) or None


def is_turned_off(kind: str | None, env: Mapping[str, str]) -> bool:
    switch = env.get("NCCL_NET_PLUGIN") == "none" if kind == "EFA" else env.get("NCCL_IB_DISABLE", "0") not in ("0", "")
    return switch or env.get("NCCL_NET", "").lower() == "socket"


def fabrics(hosts: Mapping[str, HostFacts], settings: Mapping[str, Mapping[str, str]]) -> dict[str, Fabric]:
    """A port that is down on every host was never cabled, and does not count."""
    cabled = {port.name for facts in hosts.values() for port in facts.rdma_ports if port.is_active}
    return {name: _fabric(facts, settings[name], cabled) for name, facts in hosts.items()}


def _fabric(facts: HostFacts, env: Mapping[str, str], cabled: set[str]) -> Fabric:
    ports = [
        port for port in facts.rdma_ports if port.kind and port.name in cabled and not is_turned_off(port.kind, env)
    ]
    if efa := [port for port in ports if port.kind == "EFA"]:
        return Fabric(efa, False)
    if "NCCL_IB_HCA" in env:
        return Fabric([port for port in ports if port.is_selected_by(env["NCCL_IB_HCA"])], False)
    paths = facts.gpu_report.pci_paths
    switches = {paths.get(gpu.bus_id[-12:].lower(), ())[:SWITCH_DEPTH] for gpu in facts.gpu_report.parse()[0]}
    near = [port for port in ports if len(port.pci_path) > SWITCH_DEPTH and port.pci_path[:SWITCH_DEPTH] in switches]
    # Sure only if every GPU has a port beside it, and they are all of one kind. The rate proves nothing.
    if {port.pci_path[:SWITCH_DEPTH] for port in near} == switches and len({port.kind for port in near}) == 1:
        return Fabric(near, any(port.is_active for port in ports if port not in near))
    return Fabric(ports, False)
