"""InfiniBand, RoCE and EFA devices, from sysfs."""

from __future__ import annotations

import glob
import os
from typing import TypedDict

from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import list_visible, read_text

# Ports have room for 256, and use the first few.
MOST_GIDS = 32
AMAZON = "0x1d0f"
EFA_PLACES = ("opt/amazon/ofi-nccl", "opt/amazon/aws-ofi-nccl", "opt/aws-ofi-nccl", "opt/amazon/efa")
EFA_LIBRARIES = ("libnccl-net*.so", "libfabric.so.1")


class GidFacts(TypedDict):
    index: int
    value: str
    type: str
    nic: str


class PortFacts(TypedDict):
    device: str
    port: str
    state: str
    rate: str
    link_layer: str
    vendor: str
    pci_path: list[str]
    pci_speed: str
    pci_width: str
    nics: list[str]
    gids: list[GidFacts]


class EfaLibraries(TypedDict):
    installed: list[str]
    loadable: list[str]


def ports(root: str = "") -> list[PortFacts]:
    devices = f"{root}/sys/class/infiniband"
    return [
        _port(f"{devices}/{name}", port)
        for name in list_visible(devices)
        for port in list_visible(f"{devices}/{name}/ports")
    ]


def pci_path(device: str) -> list[str]:
    """From the root complex down, through every bridge."""
    return [part for part in os.path.realpath(device).rpartition("/devices/")[2].split("/") if ":" in part]


def efa_libraries(env: dict[str, str], root: str = "") -> EfaLibraries:
    """The files where AWS installs them, and those that the loader would find."""

    def within(folders: list[str]) -> list[str]:
        return sorted(path for folder in folders for name in EFA_LIBRARIES for path in glob.glob(f"{folder}/{name}"))

    installed = within([f"{root}/{place}/{lib}" for place in EFA_PLACES for lib in ("lib*", "lib/*-linux-gnu")])
    cached = [line.rpartition(" ")[2] for line in timeouts.run(["/sbin/ldconfig", "-p"], env, 3)["stdout"].splitlines()]
    loadable = within([*filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))])
    loadable += [path for path in cached if "/libnccl-net" in path or "/libfabric.so" in path]
    return {"installed": installed, "loadable": loadable}


def _port(device: str, number: str) -> PortFacts:
    folder = f"{device}/ports/{number}"
    link_layer = read_text(f"{folder}/link_layer")
    return {
        "state": read_text(f"{folder}/state"),
        "rate": read_text(f"{folder}/rate"),
        "link_layer": link_layer,
        "pci_speed": read_text(f"{device}/device/max_link_speed"),
        "pci_width": read_text(f"{device}/device/max_link_width"),
        "device": os.path.basename(device),
        "port": number,
        "vendor": read_text(f"{device}/device/vendor"),
        "pci_path": pci_path(f"{device}/device"),
        "nics": list_visible(f"{device}/device/net"),
        "gids": _gids(folder) if link_layer == "Ethernet" else [],
    }


def _gids(port: str) -> list[GidFacts]:
    values = {index: read_text(f"{port}/gids/{index}") for index in range(MOST_GIDS)}
    return [
        {
            "index": index,
            "value": value,
            "type": read_text(f"{port}/gid_attrs/types/{index}"),
            "nic": read_text(f"{port}/gid_attrs/ndevs/{index}"),
        }
        for index, value in values.items()
        if value.strip("0:")
    ]
