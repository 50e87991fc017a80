"""Reads from NCCL's log what it really used."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

from raybootstrap.core.nccl import messages

VERSION = re.compile(r"NCCL version (\d+\.\d+\.\d+)")
BOOTSTRAP = re.compile(r"Bootstrap ?: Using ([^\s:]+)")
SOCKET_NICS = re.compile(r"\[\d+\]([^\s:]+):")
RDMA_DEVICES = re.compile(r"\[\d+\] ?([\w.-]+):\d+")
TRANSPORT = re.compile(r"Channel .* via (?:(NET/[^/]+)/\d+(?:\(\d+\))?(/GDRDMA)?|(\w+))")


class NcclUse(NamedTuple):
    interfaces: tuple[str, ...] = ()
    transports: tuple[str, ...] = ()
    # Less those that a healthy run has too.
    warnings: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    rdma_devices: tuple[str, ...] = ()
    # Why it went on without RDMA.
    fallbacks: tuple[str, ...] = ()

    @property
    def networks(self) -> list[str]:
        return [name for name in self.transports if name.startswith("NET/")]

    @property
    def used_rdma(self) -> bool:
        return any(name != "NET/Socket" for name in self.networks)

    @property
    def used_gpudirect(self) -> bool:
        return any(name.endswith("/GDRDMA") for name in self.networks)


def read(lines: Iterable[str]) -> NcclUse:
    interfaces, socket_nics, transports, warnings, versions, devices, fallbacks = [], [], [], [], [], [], []
    for line in lines:
        interfaces += BOOTSTRAP.findall(line)
        socket_nics += SOCKET_NICS.findall(line.partition("NET/Socket : Using")[2])
        devices += RDMA_DEVICES.findall(line.partition("NET/IB : Using")[2].partition("OOB")[0])
        transports += ["".join(parts) for parts in TRANSPORT.findall(line)]
        versions += VERSION.findall(line)
        if messages.FALLBACK.search(line):
            fallbacks.append(messages.bare(line))
        elif "NCCL WARN " in line and not messages.is_harmless(line):
            warnings.append(line.partition("NCCL WARN ")[2])
    if "NET/Socket" in transports:
        interfaces += socket_nics
    kinds = (interfaces, transports, warnings, versions, devices, fallbacks)
    return NcclUse(*(tuple(dict.fromkeys(found)) for found in kinds))
