"""`ray start`, by the Python that has Ray. The `ray` script on PATH may belong to another."""

from __future__ import annotations

import gc
import os
import socket
import sys
import time

from raybootstrap.core.names import DAEMON_VARIABLE
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.ray_adapter import private_api
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import ports, processes

# How long `up` waits for a host. None of Ray's own deadlines may pass first.
START_SECONDS = 180
PATIENCE = (
    "RAY_raylet_start_wait_time_s",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT",
    "RAY_NUM_REDIS_GET_RETRIES",
)
# TCP backs off on a link that flaps, and with Ray's own 10 s it would end a node that our heartbeats find alive.
# A node whose port is closed still fails each of its five checks at once.
HEALTH_CHECK_SECONDS = 30
ASK_SECONDS = 20
# Counted from the first of the cluster's ports. The daemons and the service have those below it.
FIRST_SPARE_PORT = 10
UNSUPPORTED_STATUS, NO_HEAD_STATUS = 96, 97


def main() -> None:
    # Importing Ray makes many objects and no garbage.
    gc.set_threshold(100_000)
    node = node_state.current()
    os.environ.pop(DAEMON_VARIABLE, None)
    # A worker for each core would take all the threads that a cgroup allows, on a large host.
    for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(name, "0")
    for name in PATIENCE:
        os.environ.setdefault(name, str(START_SECONDS))
    os.environ.setdefault("RAY_health_check_timeout_ms", str(HEALTH_CHECK_SECONDS * 1000))
    if lacking := private_api.missing():
        print(f"Ray {sys.modules['ray'].__version__} lacks {', '.join(lacking)}")
        sys.exit(UNSUPPORTED_STATUS)
    private_api.tell_the_raylet_its_agents_port(node["ports"]["agent_http"])
    private_api.wait_longer_for_the_raylet(START_SECONDS, _raylet_lives)
    if not node["is_head"]:
        _await_head(node)
        planned = f"--node-manager-port={node['ports']['node_manager']}"
        sys.argv = [f"--node-manager-port={_raylet_port(node)}" if word == planned else word for word in sys.argv]
    private_api.run_command_line()


def _raylet_lives() -> bool:
    return any(process.name == "raylet" for process in processes.descendants([os.getpid()]))


def _raylet_port(node: NodeRecord) -> int:
    """Returns the planned port, or for a host that rejoins one that it has not had.

    Ray's head keeps its connection to a lost raylet's port, and in the end tries that only every two minutes. It would
    take a new raylet at the same port for dead within 20 s, again and again.
    """
    planned = node["ports"]["node_manager"]
    try:
        used = private_api.raylet_ports(node["head_address"], node["address"], ASK_SECONDS)
    except Exception as error:
        print(f"The head did not say which ports this host has had, so it takes the planned one: {error!r}")
        return planned
    spare = range(planned + FIRST_SPARE_PORT, node["ports"]["last_master"] + 1)
    return next((port for port in spare if port not in used and ports.is_free(port)), planned) if used else planned


def _await_head(node: NodeRecord) -> None:
    """Workers start beside the head, and Ray itself would wait only 40 s for the head's raylet."""
    raylet = node["head_address"].rpartition(":")[0], node["ports"]["node_manager"]
    deadline = time.monotonic() + START_SECONDS + 20
    while True:
        try:
            socket.create_connection(raylet, 5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                print(f"The head's raylet at {raylet[0]}:{raylet[1]} did not answer: {error}")
                sys.exit(NO_HEAD_STATUS)
        time.sleep(0.1)
