"""Runs `ray start`, then stays as the ancestor of all that Ray and its jobs ever start on this host."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import network
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system import limits, processes
from raybootstrap.onhost.system.files import read_record, write_record


def main() -> None:
    folder = Path(sys.argv[1])
    node = read_record(folder / "node.json")
    processes.adopt_orphans()
    # systemd-tmpfiles leaves a locked folder alone, however old its files are.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    limits.raise_soft_limits()
    command = [node["python"], sys.path[0], "ray_start", *node["command"][1:]]
    status = subprocess.call(command, env=node_state.environment(node), cwd=Path.home()) or _await_agent(node)
    with contextlib.suppress(OSError):
        write_record(folder / "started.json", {"status": status})
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _await_agent(node: Json) -> int:
    """The raylet dies with its agent, so a node has not started until that listens."""
    while node["ports"]["agent_http"] not in network.listening_ports():
        if not any(process.name == "raylet" for process in processes.descendants([os.getpid()])):
            print("Ray's raylet ended before its agent was ready.", flush=True)
            return 1
        time.sleep(0.1)
    return 0
