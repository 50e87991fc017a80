"""Runs `ray start`, then stays as the ancestor of all that Ray and its jobs ever start on this host."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from raybootstrap.core import debug
from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import NodeRecord, StartOutcome
from raybootstrap.onhost.executor import orphans
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import network
from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.system import limits, processes
from raybootstrap.onhost.system.files import write_record


def main() -> None:
    folder, node = Path(sys.argv[1]), node_state.current()
    processes.adopt_orphans()
    # systemd-tmpfiles leaves a locked folder alone, however old its files are.
    with ignoring(OSError, because="not every file system has locks"):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    limits.raise_soft_limits()
    command = [node["python"], sys.path[0], "ray_start", *node["command"][1:]]
    stored = node_state.stored_environment(node)
    status = subprocess.call(
        command, env=daemons.marked(stored["raylet"] or stored["env"]), cwd=Path.home()
    ) or _await_agent(node)
    debug.listen(lambda text: print(text, flush=True))
    with ignoring(OSError, because="`up` then runs out of time, and the daemon is still needed to clean up"):
        write_record(folder / "started.json", StartOutcome(status=status))
    _reap(node)


def _await_agent(node: NodeRecord) -> int:
    """The raylet dies with its agent, so a node has not started until that listens."""
    raylets = [process for process in processes.descendants([os.getpid()]) if process.name == "raylet"]
    while node["ports"]["agent_http"] not in network.listening_ports():
        if not any(processes.look_up(raylet.pid) for raylet in raylets):
            print("Ray's raylet ended before its agent was ready.", flush=True)
            return 1
        time.sleep(0.1)
    return 0


def _reap(node: NodeRecord) -> None:
    """Until no child is left. Jobs' supervisors are among them, and one that is killed can't clean up."""
    while True:
        try:
            _, status = os.wait()
        except ChildProcessError:
            return
        if status:
            orphans.end_abandoned(node["temp_dir"])
