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

    def is_selected_by(self, setting: str) -> bool:
        return nccl_lists.selects(setting, self.device, self.port)


class EfaLibraries(Frozen):
    installed: tuple[str, ...] = ()
    loadable: tuple[str, ...] = ()
