"""Daemons of Ray's that have died on a host whose Ray still runs."""

from collections.abc import Iterator

from raybootstrap.core.findings import Finding, warning
from raybootstrap.model.facts import Node


def log_monitor_runs(name: str, node: Node | None) -> Iterator[Finding]:
    """Only warns: it comes back only with a restart of Ray, which would kill jobs that do not need it."""
    if node and node.has_lost_log_monitor:
        message = (
            "Ray's log monitor has died, so Ray drivers get no output from the tasks and actors there. "
            f"Their output is still written to {node.temp_dir}/ray/session_latest/logs."
        )
        remedy = "When no job runs, copy any logs that you need, and run `raybootstrap down`, and then `up`."
        yield warning("ray-log-monitor-dead", [name], message, remedy)
