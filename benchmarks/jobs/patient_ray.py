"""`ray start`, which waits for its agent as the stock one does, but without the 15 s limit that crashes the raylet."""

import os
import time

from ray._private import services
from ray.scripts.scripts import main

start = services.start_ray_process


def start_with_port(command, kind, *rest, **options):
    return start([*command, *["--dashboard_agent_listen_port=52365"] * (kind == "raylet")], kind, *rest, **options)


services.start_ray_process = start_with_port
main(standalone_mode=False)
while ":52365 " not in os.popen("ss -Hltn").read():
    time.sleep(0.5)
