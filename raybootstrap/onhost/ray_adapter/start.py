"""`ray start`, by the Python that has Ray. The `ray` script on PATH may belong to another."""

from __future__ import annotations

import gc
from typing import Any

from raybootstrap.onhost.node import node_state

AGENT_PORT_FLAG = "dashboard_agent_listen_port"


def main() -> None:
    # Importing Ray makes many objects and no garbage.
    gc.set_threshold(100_000)
    from ray._private import services
    from ray.scripts import scripts

    if hasattr(services, "start_ray_process"):
        _tell_the_raylet_its_agents_port(services, node_state.current()["ports"]["agent_http"])
    scripts.main()


def _tell_the_raylet_its_agents_port(services: Any, port: int) -> None:
    """Left to find it out, the raylet crashes if its agent takes over 15 s to start, as from a cold share."""
    start = services.start_ray_process

    def start_with_port(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == "raylet":
            # With `undefok`, a raylet that has no such flag passes over it.
            command = [*command, f"--undefok={AGENT_PORT_FLAG}", f"--{AGENT_PORT_FLAG}={port}"]
        return start(command, process_type, *rest, **options)

    services.start_ray_process = start_with_port
