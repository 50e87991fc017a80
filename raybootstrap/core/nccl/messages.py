"""What NCCL's, CUDA's and gloo's messages usually mean."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Meaning(NamedTuple):
    cause: str
    remedy: str


OWN_INTERFACE = "Remove your own NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME; `raybootstrap plan` shows their origin."
# Causes come before the complaints that they bring about elsewhere.
MEANINGS = {
    r"no socket interface found|Unable to find address for": Meaning(
        "the interface variable matches no NIC there", OWN_INTERFACE
    ),
    r"Duplicate GPU detected|Multiple ranks (detected|are) using the same GPU": Meaning(
        "two ranks share one GPU", "Select each rank's device by LOCAL_RANK, and give no two hosts one NCCL_HOSTID."
    ),
    r"Mismatched NCCL version": Meaning("the hosts run different versions of NCCL", "Install one torch on all."),
    r"Failed to bind NVLink SHARP|system not yet initialized": Meaning(
        "Fabric Manager is down, or was restarted", "Reset the GPUs and restart nvidia-fabricmanager, or reboot."
    ),
    r"Call to ibv_modify_qp failed": Meaning(
        "the RoCE GID index is wrong", "Remove NCCL_IB_GID_INDEX, and compare `show_gids` between the hosts."
    ),
    r"ibv_reg_mr|ibv_create_qp": Meaning(
        "too little memory may be locked for RDMA", "Set `memlock unlimited` in /etc/security/limits.d."
    ),
    r"Try selecting NICs of only one link type": Meaning(
        "InfiniBand and RoCE ports are mixed", "Set NCCL_IB_HCA to the fabric's ports."
    ),
    r"Got completion from peer": Meaning(
        "an RDMA peer does not answer", "Check `ibstat` and the switch; on RoCE, the GID and flow control too."
    ),
    r"shared memory segment|failed to extend": Meaning(
        "/dev/shm is too small", "Remount it larger, or start the container with --shm-size."
    ),
    r"network \S+ not found|Failed to initialize any NET plugin": Meaning(
        "the network that NCCL_NET names is not available", "Remove NCCL_NET, or install its plugin."
    ),
    r"(Cuda failure|CUDA).*out of memory": Meaning("a GPU is out of memory", "See who holds it with nvidia-smi."),
    r"Cuda failure|CUDA error": Meaning(
        "a GPU or its driver failed", "Look for Xid in `dmesg`, and check that the driver suits torch's CUDA."
    ),
    r"Message truncated|preamble\.length|Received data size doesn't match": Meaning(
        "ranks disagree about a collective or its size", "Make every rank call the same collectives, in one order."
    ),
    r"connectFullMesh.*127\.0\.[01]\.1": Meaning("a rank offered its peers a loopback address", OWN_INTERFACE),
    r"Connect to \S+ (failed|returned)|exceeded (retries|timeouts|error retry count)|connectFullMesh"
    r"|client socket has timed out": Meaning(
        "a rank can't connect to a peer", "Run `raybootstrap plan`, which tests every path and prints the ports."
    ),
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send)": Meaning(
        "a rank never joined a collective", "Submit with --hang-timeout to have that rank named."
    ),
    r"Connection (closed|reset) by (remote )?peer|Call to recv from": Meaning(
        "another rank died first, or the link to it was reset", "Look for the first rank to fail."
    ),
}


def translate(lines: Iterable[str]) -> Meaning | None:
    text = "\n".join(lines)
    return next((meaning for pattern, meaning in MEANINGS.items() if re.search(pattern, text, re.IGNORECASE)), None)
