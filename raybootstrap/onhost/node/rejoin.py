"""Starts Ray again on a worker that Ray gave up on while it was cut off."""

from __future__ import annotations

import os
from pathlib import Path

from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.node import lifecycle, lock, node_state
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import code_cache, processes


def restart_ray(node: NodeRecord) -> bool:
    """For the watcher, which lives on. Says whether it started one."""
    session = Session({}, node["cluster"], node["name"])
    if (
        node_state.start_status(node) is None
        or lock.acquire(session, holder=f"{node['name']}, which rejoins by itself")["held_by"]
    ):
        return False
    try:
        current = node_state.find(session)
        if not current or current["instance"] != node["instance"]:
            return False

        def rays() -> list[processes.Process]:
            watchers = {os.getpid(), *(one.pid for one in processes.descendants([os.getpid()]))}
            own = [*node_state.own_processes(current), *filter(None, [node_state.daemon(current)])]
            return [one for one in own if one.pid not in watchers]

        processes.kill_all(rays, lifecycle.STOP_SECONDS)
        Path(node["temp_dir"], "started.json").unlink()
        lifecycle.start_daemon(current, code_cache.own_folder())
        return True
    finally:
        lock.release(session)
