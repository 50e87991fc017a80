"""NICs and listening ports."""

from __future__ import annotations

import ctypes
import os
import socket
from typing import TypedDict

from raybootstrap.onhost.system.files import read_text

IFF_UP, IFF_RUNNING = 0x1, 0x40
TCP_LISTEN = "0A"


class NicFacts(TypedDict):
    name: str
    addresses: list[str]
    up: bool
    speed_mbit: int | None
    mtu: int | None
    arp_type: int | None
    kind: str | None


class _Entry(ctypes.Structure):
    """The leading fields of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def nics() -> list[NicFacts]:
    """Those with an IP address, in getifaddrs order, which is the order NCCL picks in."""
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "getifaddrs failed")
    found: dict[str, NicFacts] = {}
    pointer = first.value
    while pointer:
        entry = _Entry.from_address(pointer)
        pointer = entry.next
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if family not in (socket.AF_INET, socket.AF_INET6):
            continue
        name = os.fsdecode(entry.name)
        if name not in found:
            found[name] = _describe(name, entry.flags)
        if family == socket.AF_INET:
            address, mask = (ctypes.string_at(field + 4, 4) for field in (entry.address, entry.netmask))
            prefix = bin(int.from_bytes(mask, "big")).count("1")
            found[name]["addresses"].append(f"{socket.inet_ntoa(address)}/{prefix}")
    libc.freeifaddrs(first)
    return list(found.values())


def listening_ports() -> list[int]:
    return sorted(set(listening_sockets().values()))


def listening_sockets() -> dict[str, int]:
    """Each one's port, by the name that it has in /proc/PID/fd."""
    tables = (read_text(f"/proc/net/{table}").splitlines()[1:] for table in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table]
    return {f"socket:[{row[9]}]": int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == TCP_LISTEN}


def _describe(name: str, flags: int) -> NicFacts:
    folder = f"/sys/class/net/{name.partition(':')[0]}"
    uevent = dict(line.partition("=")[::2] for line in read_text(f"{folder}/uevent").splitlines())
    return {
        "name": name,
        "addresses": [],
        "up": flags & (IFF_UP | IFF_RUNNING) == IFF_UP | IFF_RUNNING,
        "speed_mbit": _positive(f"{folder}/speed"),
        "mtu": _positive(f"{folder}/mtu"),
        "arp_type": _positive(f"{folder}/type"),
        "kind": "tun" if os.path.exists(f"{folder}/tun_flags") else uevent.get("DEVTYPE"),
    }


def _positive(path: str) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() and 0 < int(text) < 2**32 - 1 else None
