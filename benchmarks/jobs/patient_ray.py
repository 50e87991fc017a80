"""The `ray` command, with the raylet told its agent's port as `up` tells it. Without that, a slow start crashes it."""

from ray._private import services
from ray.scripts.scripts import main

start = services.start_ray_process


def start_with_port(command, kind, *rest, **options):
    return start([*command, *["--dashboard_agent_listen_port=52365"] * (kind == "raylet")], kind, *rest, **options)


services.start_ray_process = start_with_port
main()
