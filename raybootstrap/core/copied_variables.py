"""Tells what a driver has merely copied from its own host's environment from what its user has set on purpose.

Each host's environment has a variable with a fingerprint of every other one, which travels with any whole copy.
"""

from __future__ import annotations

import hashlib
import re
from typing import Mapping

from raybootstrap.core import names

FINGERPRINTS_VARIABLE = "RAYBOOTSTRAP_FINGERPRINTS"
# env.sh puts its host's folders into these, and notes which in the second variable.
ADDED_BY_SHELL = {name: f"RAYBOOTSTRAP_ADDED_TO_{name}" for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")}
# These say where a process is. No other host's or process's value can be right.
NEVER_COPIED = (
    FINGERPRINTS_VARIABLE,
    *ADDED_BY_SHELL.values(),
    names.NODE_DIR_VARIABLE,
    names.SHELL_NODE_DIR_VARIABLE,
    names.HOST_VARIABLE,
    names.CLAIMS_VARIABLE,
    names.STEPS_VARIABLE,
    names.READS_VARIABLE,
    names.RELAY_VARIABLE,
    names.RAY_JOB_VARIABLE,
    names.RAY_JOB_CONFIG_VARIABLE,
    *names.RAY_TLS_FILES,
    "RAY_AUTH_TOKEN_PATH",
    "RAY_API_SERVER_ADDRESS",
    "RAY_RAYLET_PID",
    "RAY_NODE_ID",
)
# These describe a host's hardware, so a host that has none of that name must not get another's.
OF_THE_HARDWARE = ("NCCL_", "GLOO_", "TP_SOCKET_", "VLLM_HOST_IP", "FI_", "UCX_", "NVSHMEM_", "CUDA_VISIBLE_DEVICES")


def with_fingerprints(env: Mapping[str, str]) -> dict[str, str]:
    listed = ",".join(_fingerprint(name, value) for name, value in env.items() if name not in NEVER_COPIED)
    return {**env, FINGERPRINTS_VARIABLE: listed}


def of_the_network(planned: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a host's planned variables that name its NIC or its address."""
    return {name: value for name, value in planned.items() if name.endswith(("_SOCKET_IFNAME", "_HOST_IP", "_IB_HCA"))}


def set_on_purpose(given: Mapping[str, str], own: Mapping[str, str], heads: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a runtime_env's variables that a worker should get on top of its host's `own`.

    `heads` is the head's `of_the_network`, by which a copy of only some variables is recognised.
    """
    fingerprints = set(given.get(FINGERPRINTS_VARIABLE, "").split(","))

    def yields_to_the_host(name: str, value: str) -> bool:
        is_copied = _fingerprint(name, value) in fingerprints or heads.get(name) == value
        return name in NEVER_COPIED or (is_copied and (name in own or name.startswith(OF_THE_HARDWARE)))

    env = {name: value for name, value in given.items() if not yields_to_the_host(name, value)}
    return {**env, **{name: _with_own_folders(name, given, own) for name in ADDED_BY_SHELL if name in env}}


def _with_own_folders(name: str, given: Mapping[str, str], own: Mapping[str, str]) -> str:
    """In a copied search path, this host's folders take the place of those of the driver's host."""
    listed = f":{given[name]}:"
    if added := given.get(ADDED_BY_SHELL[name]):
        listed = listed.replace(f":{added}:", f":{own.get(name, '')}:")
    theirs = given.get(names.NODE_DIR_VARIABLE)
    if theirs and theirs != own.get(names.NODE_DIR_VARIABLE):
        listed = re.sub(f":{re.escape(theirs)}/[^:]*", "", listed)
    return given[name] if listed == f":{given[name]}:" else ":".join(filter(None, listed.split(":")))


def _fingerprint(name: str, value: str) -> str:
    return hashlib.sha256(f"{name}={value}".encode(errors="backslashreplace")).hexdigest()[:8]
