"""The record of this host's Ray node, and what is observed of it."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.health.records import ServiceSettings
from raybootstrap.core.names import JOB_VARIABLE, KEY_FILE, NODE_DIR_VARIABLE, SHELL_NODE_DIR_VARIABLE
from raybootstrap.core.records import LastHead, MemberRecord, NodeEnvironment, NodeRecord, PortsRecord, StartOutcome
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import (
    NODE_FORMAT,
    DamagedRecord,
    cluster_dir,
    read_record,
    read_text,
    require_record,
    write_record,
)
from raybootstrap.onhost.system.processes import Process
from raybootstrap.onhost.system.refusal import Refusal

# Its process is a plain `python`, so only the command line tells.
LOG_MONITOR = re.compile(r"\blog_monitor\.py\b")


class NodeView(TypedDict):
    """This host's Ray node, as the probe reports it. `model.facts.Node` explains the fields."""

    name: str
    head: str
    instance: str
    fingerprint: str
    is_head: bool
    address: str
    temp_dir: str
    ports: PortsRecord
    members: list[MemberRecord]
    roster: list[dict[str, Any]]
    running: bool
    has_lost_log_monitor: bool
    processes: int
    jobs: list[str]
    has_other_work: bool
    origin: str | None
    started: float
    epoch: int
    voters: list[str]
    release: str | None


def record_path(cluster: str, host: str) -> Path:
    return cluster_dir(cluster) / "nodes" / f"{quote(host, safe='')}.json"


def last_head_path(session: Session) -> Path:
    return cluster_dir(session.cluster) / "last-head.json"


def last_head(session: Session) -> LastHead | None:
    with ignoring(DamagedRecord, because="the other hosts know the head too"):
        last = read_record(last_head_path(session), LastHead)
        node = find(session) if last and not last.address else None
        return replace(last, head=node["head"], address=node["head_address"]) if last and node else last
    return None


def write(node: NodeRecord) -> None:
    write_record(record_path(node["cluster"], node["name"]), node, version=NODE_FORMAT)


def key(node: NodeRecord) -> str:
    """Returns the cluster's key for TLS."""
    return Path(node["temp_dir"], KEY_FILE).read_text()


def service_path(node: NodeRecord) -> Path:
    return Path(node["temp_dir"], "service.json")


def service_settings(node: NodeRecord) -> ServiceSettings | None:
    """Reads the settings of the host's service. Returns None while the first release's service runs there."""
    return read_record(service_path(node), ServiceSettings)


def shares_the_heads_home(node: NodeRecord) -> bool:
    """Whether this host is a worker whose home is the same filesystem as the head's."""
    with ignoring(DamagedRecord, because="its copies are then written twice, which does no harm"):
        head = _read(record_path(node["cluster"], node["head"]))
        return not node["is_head"] and head is not None and head["instance"] == node["instance"]
    return False


def ray_daemons(node: NodeRecord) -> set[str]:
    """Names the processes without which Ray is dead on this host."""
    return {"raylet", "gcs_server"} if node["is_head"] else {"raylet"}


def started(node: NodeRecord) -> float:
    """Returns when the node was started, or 0 if its folder has gone, as after a reboot."""
    with ignoring(OSError, because="the node is then not running"):
        return Path(node["temp_dir"], "node.json").stat().st_mtime
    return 0


def find(session: Session) -> NodeRecord | None:
    """Returns the record of this host's node in the session's cluster, whether it is running or not."""
    path = record_path(session.cluster, session.host)
    try:
        if own := _read(path):
            return own
    except DamagedRecord:
        return next((node for node in running_here() if node["cluster"] == session.cluster), None)
    # The home may be shared by all hosts, and the inventory may now call this one by another name.
    for other in path.parent.glob("*.json"):
        with ignoring(DamagedRecord, because="it is another host's"):
            node = _read(other)
            if node and daemon(node):
                return node
    return None


def running_here() -> list[NodeRecord]:
    """Lists this user's running nodes on this host, of any cluster, from the records in their own folders."""
    nodes, table = [], processes.all_processes()
    for folder in filter(None, {processes.variable(process, NODE_DIR_VARIABLE) for process in table}):
        with ignoring(Refusal, PermissionError, because="it is not a node that this login can use"):
            if node := _read(Path(folder, "node.json")):
                node["keeper_pid"] = next((process.pid for process in table if _is_daemon(process.pid, folder)), None)
                nodes.append(node)
    return nodes


def require(session: Session) -> NodeRecord:
    node = find(session)
    if not node or not is_alive(node):
        raise Refusal(f"Ray is not running here for cluster {session.cluster}", "Run `raybootstrap up`.")
    return node


def current() -> NodeRecord:
    """Returns the record of the node that this process runs under, as it was when the node started."""
    folder = os.environ.get(NODE_DIR_VARIABLE) or os.environ.get(SHELL_NODE_DIR_VARIABLE)
    if not folder:
        raise RuntimeError("This needs a cluster. On one of its hosts, source ~/.raybootstrap/clusters/NAME/env.sh.")
    return require_record(Path(folder, "node.json"), NodeRecord, _with_defaults)


def refreshed(node: NodeRecord) -> NodeRecord:
    """Reads the node's record in the home, which has the members and voters as they are now."""
    return find(Session({}, node["cluster"], node["name"])) or node


@operation()
def members(session: Session) -> list[MemberRecord]:
    if not (found := require(session)["members"]):
        raise Refusal("it is not the cluster's head", "Run `raybootstrap up`.", "cluster-down")
    return found


def stored_environment(node: NodeRecord) -> NodeEnvironment:
    return require_record(
        Path(node["temp_dir"], "env.json"), NodeEnvironment, lambda old: {"raylet": None, "heads": {}, **old}
    )


def environment(node: NodeRecord) -> dict[str, str]:
    return stored_environment(node)["env"]


def start_status(node: NodeRecord) -> int | None:
    """Returns the exit status of `ray start`, or None until it has ended."""
    outcome = read_record(Path(node["temp_dir"], "started.json"), StartOutcome)
    return outcome["status"] if outcome else None


def daemon(node: NodeRecord) -> Process | None:
    pid = node["keeper_pid"]
    return processes.look_up(pid) if pid and _is_daemon(pid, node["temp_dir"]) else None


def is_alive(node: NodeRecord) -> bool:
    """Whether our daemon or the raylet runs. Ray and its jobs go on if only the daemon is killed."""
    return bool(daemon(node)) or any(process.name == "raylet" for process in own_processes(node))


def own_processes(node: NodeRecord) -> list[Process]:
    """Lists the node's processes: those below the daemon, and those with its variable, and their descendants."""
    table, root = processes.all_processes(), daemon(node)
    marked = [process for process in table if processes.variable(process, NODE_DIR_VARIABLE) == node["temp_dir"]]
    below = processes.descendants([process.pid for process in [*marked, *filter(None, [root])]], table)
    return sorted(process for process in {*marked, *below} if process != root)


def describe(session: Session) -> NodeView | None:
    node = find(session)
    if not node:
        return None
    alive = own_processes(node)
    needed, settings = ray_daemons(node), service_settings(node)
    jobs = {process: processes.variable(process, JOB_VARIABLE) for process in alive}
    has_started = False
    with ignoring(DamagedRecord, because="a node whose start is in doubt is started again"):
        has_started = start_status(node) == 0
    is_running = has_started and needed <= {process.name for process in alive}
    return NodeView(
        name=node["name"],
        head=node["head"],
        origin=node["origin"],
        started=started(node),
        epoch=node["epoch"],
        voters=node["voters"],
        release=settings.release if settings else None,
        instance=node["instance"],
        fingerprint=node["fingerprint"],
        is_head=node["is_head"],
        address=node["address"],
        temp_dir=node["temp_dir"],
        ports=node["ports"],
        members=node["members"],
        roster=node["roster"],
        running=is_running,
        has_lost_log_monitor=is_running and _has_lost_log_monitor(node, alive),
        processes=len(alive),
        jobs=sorted({job for job in jobs.values() if job}),
        has_other_work=any(not job and _is_users_worker(process) for process, job in jobs.items()),
    )


def _has_lost_log_monitor(node: NodeRecord, alive: list[Process]) -> bool:
    """Whether Ray started the process that sends its workers' output to their drivers, and that has ended."""
    # Ray makes this file as it starts one. With `--include-log-monitor=false` there is neither.
    was_started = os.path.exists(Path(node["temp_dir"], "ray/session_latest/logs/log_monitor.err"))
    return was_started and not any(LOG_MONITOR.search(processes.title(process)) for process in alive)


def _is_users_worker(process: Process) -> bool:
    """Whether a process runs a user's task or actor, going by the title that Ray gives its workers."""
    idle_or_ours = ("ray::IDLE", "ray::Raybootstr", "ray::JobSupervi", "ray::Dashboard", "ray::RuntimeEnv", "ray::_")
    return process.name.startswith("ray::") and not process.name.startswith(idle_or_ours)


def _is_daemon(pid: int, folder: str) -> bool:
    # The folder's name is random, so a recycled pid does not match.
    return read_text(f"/proc/{pid}/cmdline").endswith(f"\0keeper\0{folder}\0")


def _read(path: Path) -> NodeRecord | None:
    return read_record(path, NodeRecord, _with_defaults)


def _with_defaults(record: dict[str, Any]) -> dict[str, Any]:
    return {"keeper_pid": None, "origin": None, "epoch": 0, "voters": [], **record}
