"""The record of this host's Ray node, and what is observed of it."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from raybootstrap.onhost.rpc.session import Json, Refusal, Session
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import JOB_VARIABLE, NODE_DIR_VARIABLE, cluster_dir, read_record, read_text


def record_path(cluster: str, host: str) -> Path:
    return cluster_dir(cluster) / "nodes" / f"{quote(host, safe='')}.json"


def last_head_path(session: Session) -> Path:
    return cluster_dir(session.cluster) / "last-head.json"


def known_head(session: Session) -> Json | None:
    """The head that this host last joined. It outlasts `down`, since the job logs are there."""
    record, node = read_record(last_head_path(session)), find(session)
    is_live = bool(node and keeper(node))
    return (
        {**record, "head": node["head"] if node and is_live else record["head"], "is_live": is_live} if record else None
    )


def find(session: Session) -> Json | None:
    path = record_path(session.cluster, session.host)
    # The home may be shared by all hosts, and the inventory may now call this one by another name.
    others = (read_record(other) for other in path.parent.glob("*.json"))
    return read_record(path) or next((node for node in others if node and keeper(node)), None)


def require(session: Session) -> Json:
    node = find(session)
    if not node or not keeper(node):
        raise Refusal(f"Ray is not running here for cluster {session.cluster}")
    return node


def current() -> Json:
    """The node that this process runs under."""
    return dict(read_record(Path(os.environ[NODE_DIR_VARIABLE], "node.json")))


def members_of_cluster(node: Json) -> list[Json]:
    """On the head. Its record has them as they are now."""
    return list(read_record(record_path(node["cluster"], node["name"]))["members"])


def environment(node: Json) -> dict[str, str]:
    return dict(read_record(Path(node["temp_dir"], "env.json"))["env"])


def raylets_environment(node: Json) -> dict[str, str]:
    record = read_record(Path(node["temp_dir"], "env.json"))
    return dict(record.get("raylet", record["env"]))


def keeper(node: Json) -> processes.Process | None:
    pid = node.get("keeper_pid")
    # The folder's name is random, so a recycled pid does not match.
    if pid and read_text(f"/proc/{pid}/cmdline").endswith(f"\0keeper\0{node['temp_dir']}\0"):
        return processes.look_up(pid)
    return None


def members(node: Json) -> list[processes.Process]:
    """Everything below the keeper. The variable finds them even if the keeper was killed."""
    table, root = processes.all_processes(), keeper(node)
    marked = [process for process in table if processes.variable(process, NODE_DIR_VARIABLE) == node["temp_dir"]]
    below = processes.descendants([process.pid for process in [*marked, *filter(None, [root])]], table)
    return sorted({*marked, *below} - {root})


def describe(session: Session) -> Json | None:
    node = find(session)
    if not node:
        return None
    root = keeper(node)
    alive = processes.descendants([root.pid]) if root else members(node)
    needed = {"raylet", "gcs_server"} if node["is_head"] else {"raylet"}
    outcome = root and read_record(Path(node["temp_dir"], "started.json"))
    running = outcome == {"status": 0} and needed <= {process.name for process in alive}
    shown = ("name", "head", "instance", "fingerprint", "is_head", "address", "temp_dir", "ports", "members", "roster")
    jobs = {processes.variable(process, JOB_VARIABLE) for process in alive} - {None}
    return {**{key: node[key] for key in shown}, "running": running, "processes": len(alive), "jobs": [*jobs]}
