"""Reads from NCCL's log what it really used."""

import re
from collections.abc import Iterable
from typing import NamedTuple

BOOTSTRAP = re.compile(r"Bootstrap ?: Using ([^\s:]+)")
SOCKET_NICS = re.compile(r"\[\d+\]([^\s:]+):")
TRANSPORT = re.compile(r"Channel .* via (?:(NET/[^/]+)/\d+(?:\(\d+\))?(/GDRDMA)?|(\w+))")


class NcclUse(NamedTuple):
    interfaces: tuple[str, ...]
    transports: tuple[str, ...]
    warnings: tuple[str, ...]


def read(lines: Iterable[str]) -> NcclUse:
    interfaces, socket_nics, transports, warnings = [], [], [], []
    for line in lines:
        interfaces += BOOTSTRAP.findall(line)
        socket_nics += SOCKET_NICS.findall(line.partition("NET/Socket : Using")[2])
        transports += ["".join(parts) for parts in TRANSPORT.findall(line)]
        warnings += line.split("NCCL WARN ", 1)[1:]
    if "NET/Socket" in transports:
        interfaces += socket_nics
    return NcclUse(*(tuple(dict.fromkeys(found)) for found in (interfaces, transports, warnings)))
