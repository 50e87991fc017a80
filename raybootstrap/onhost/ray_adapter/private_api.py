"""Every use of Ray's private Python API. `up` tests each on every host, before it starts Ray there."""

from __future__ import annotations

import importlib
import inspect
import time
from typing import Any, Callable

# Each function, with the leading parameters that we rely on.
NEEDED = {
    "ray._private.services.start_ray_process": ["command", "process_type"],
    "ray._private.services.get_node": [],
    "ray._private.state.available_resources_per_node": [],
    "ray._private.state.GlobalState": [],
    "ray.core.generated.gcs_pb2.WorkerTableData": [],
    "ray._private.runtime_env.plugin.RuntimeEnvPlugin": [],
    "ray.scripts.scripts.main": [],
}
AGENT_PORT_FLAG = "dashboard_agent_listen_port"


def missing() -> list[str]:
    """Lists the private functions that this Ray lacks. It raises if Ray can't be imported at all."""
    lacking = []
    for path, parameters in NEEDED.items():
        module, _, name = path.rpartition(".")
        try:
            function = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}.") or error.name == "ray":
                raise
            function = None
        if not function or (
            parameters and list(inspect.signature(function).parameters)[: len(parameters)] != parameters
        ):
            lacking.append(path)
    return lacking


def free_resources() -> dict[str, dict[str, float]]:
    """Returns each node's free resources, by node id."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def killed_for_memory() -> dict[tuple[str, str], bool]:
    """Says of each worker that has ended, by its address and pid, whether Ray's memory monitor has killed it."""
    from ray._private.state import state
    from ray.core.generated import common_pb2, gcs_pb2

    workers = map(gcs_pb2.WorkerTableData.FromString, state._connect_and_get_accessor().get_worker_table())
    return {
        (worker.worker_address.ip_address, str(worker.pid)): worker.exit_type == common_pb2.NODE_OUT_OF_MEMORY
        for worker in sorted(workers, key=lambda worker: worker.end_time_ms)
        if not worker.is_alive
    }


def raylet_ports(head: str, address: str, seconds: float) -> set[int]:
    """Returns the port of every raylet that the head has known at this address, dead ones too."""
    client = importlib.import_module("ray._raylet").GcsClient(address=head)
    nodes = client.get_all_node_info(timeout=seconds).values()
    return {node.node_manager_port for node in nodes if node.node_manager_address == address}


def plugin_class() -> Any:
    from ray._private.runtime_env.plugin import RuntimeEnvPlugin

    return RuntimeEnvPlugin


def run_command_line() -> None:
    from ray.scripts import scripts

    scripts.main()


def tell_the_raylet_its_agents_port(port: int) -> None:
    """Patches Ray to pass the agent's port to the raylet.

    Left to find it out, the raylet crashes if its agent takes over 15 s to start, as from a cold share.
    """
    from ray._private import services

    start = services.start_ray_process

    def start_with_port(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == "raylet":
            # With `undefok`, a raylet that has no such flag passes over it.
            command = [*command, f"--undefok={AGENT_PORT_FLAG}", f"--{AGENT_PORT_FLAG}={port}"]
        return start(command, process_type, *rest, **options)

    services.start_ray_process = start_with_port


def wait_longer_for_the_raylet(seconds: float, raylet_lives: Callable[[], bool]) -> None:
    """Patches Ray to wait longer for the raylet.

    `ray start` gives its own raylet 30 s to register, and has no setting for that.
    """
    from ray._private import services

    get_node = services.get_node

    def get_node_patiently(*arguments: Any, **options: Any) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return get_node(*arguments, **options)
            except RuntimeError:
                if not raylet_lives():
                    raise SystemExit("Ray's raylet ended before it had registered.") from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    services.get_node = get_node_patiently
