"""RDMA ports, as sysfs has them."""

import re

from raybootstrap.model import nccl_lists
from raybootstrap.model.base import Frozen

AMAZON = "0x1d0f"


class Gid(Frozen):
    index: int
    value: str
    type: str
    nic: str = ""

    @property
    def is_routable(self) -> bool:
        """RoCE v2, and made from an IPv4 address."""
        return self.type == "RoCE v2" and self.value.startswith("0000:0000:0000:0000:0000:ffff:")


class RdmaPort(Frozen):
    device: str
    port: str
    state: str
    rate: str = ""
    link_layer: str = "InfiniBand"
    vendor: str = ""
    pci_path: tuple[str, ...] = ()
    # The most that its PCIe link can do, like `32.0 GT/s PCIe` and `16`.
    pci_speed: str = ""
    pci_width: str = ""
    nics: tuple[str, ...] = ()
    gids: tuple[Gid, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def is_active(self) -> bool:
        return self.state.endswith(": ACTIVE")

    @property
    def kind(self) -> str | None:
        return "EFA" if self.vendor == AMAZON else {"InfiniBand": "InfiniBand", "Ethernet": "RoCE"}.get(self.link_layer)

    @property
    def gbit(self) -> float:
        return float(number[0]) if (number := re.match(r"\d+(\.\d+)?", self.rate)) else 0

    @property
    def card(self) -> str:
        """The ports of one card are functions of one PCI device."""
        return self.pci_path[-1].rpartition(".")[0] if self.pci_path else self.device

    @property
    def pci_gbit(self) -> float | None:
        speed = re.match(r"\d+(\.\d+)?", self.pci_speed)
        return float(speed[0]) * int(self.pci_width) if speed and self.pci_width.isdigit() else None

    def is_selected_by(self, setting: str) -> bool:
        return nccl_lists.selects(setting, self.device, self.port)


class EfaLibraries(Frozen):
    installed: tuple[str, ...] = ()
    loadable: tuple[str, ...] = ()
