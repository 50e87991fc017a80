"""Starts and stops this host's Ray node."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, TypedDict

from raybootstrap.core.cluster.messages import ReloadMembers
from raybootstrap.core.copied_variables import FINGERPRINTS_VARIABLE, with_fingerprints
from raybootstrap.core.debug import ignoring
from raybootstrap.core.health.records import ServiceSettings, Watched
from raybootstrap.core.names import HOST_VARIABLE, KEY_FILE, NODE_DIR_VARIABLE
from raybootstrap.core.records import LastHead, MemberRecord, NodeEnvironment, NodeRecord
from raybootstrap.onhost.node import lock, shell_setup, start_failure
from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import health_files, node_state
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import require_record, write_private, write_record

STOP_SECONDS = 15
# In place of a status, where `ray start` still waits for a daemon that has crashed.
CRASHED = -1000
SERVICE = re.compile(r"/\.raybootstrap/code/\w+ (service \d+|watcher|dispatcher)$")


class Stopped(TypedDict):
    stopped: int
    # Those that would not die, in words.
    left: list[str]


class ServiceOrder(TypedDict):
    release: str
    # None keeps what the host's service was told before.
    watched: Watched | None
    # The source of NVIDIA's module, which the host need not have.
    pynvml: str
    # The cluster's key for TLS. A node that has one keeps it.
    key: str


@operation()
def start(
    session: Session,
    *,
    node: NodeRecord,
    env: dict[str, str],
    heads: dict[str, str],
    unset: list[str],
    token: str,
    service: ServiceOrder,
) -> None:
    lock.require(session)
    folder = Path(node["temp_dir"])
    code = code_cache.install(session.sources)
    # Recorded before anything is made, so that `down` finds it whenever we are interrupted.
    _record(session, node)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    write_private(folder / "token", token)
    whole = _variables(session, node, env, unset)
    raylet = daemons.raylet_environment(whole, str(folder))
    write_record(folder / "env.json", NodeEnvironment(env=with_fingerprints(whole), raylet=raylet, heads=heads))
    write_record(folder / "node.json", node)
    _write_service_settings(node, service, code)
    _start_daemon(node, code)


@operation()
def renew_service(session: Session, *, service: ServiceOrder) -> None:
    """Gives a running node's service new settings or new code, or starts it again. Ray and its jobs go on."""
    lock.require(session)
    node, code = node_state.require(session), code_cache.install(session.sources)
    before, daemon = node_state.service_settings(node), node_state.daemon(node)
    keeps_daemon = daemon is not None and before is not None and before.code == code.name
    if daemon and not keeps_daemon:
        processes.kill_all(lambda: [*filter(None, [node_state.daemon(node)])], STOP_SECONDS)
    _write_service_settings(node, service, code)
    # The first release had a watcher, and a dispatcher for the queue.
    services = [process for process in node_state.own_processes(node) if SERVICE.search(processes.title(process))]
    processes.kill_all(lambda: list(filter(processes.is_same, services)), STOP_SECONDS)
    if not keeps_daemon:
        _start_daemon(node, code)
    deadline = time.monotonic() + STOP_SECONDS
    while not health_files.is_served(node) and time.monotonic() < deadline:
        time.sleep(0.02)


def _variables(session: Session, node: NodeRecord, planned: dict[str, str], unset: list[str]) -> dict[str, str]:
    inherited = {name: value for name, value in session.login_env.items() if name not in unset}
    return {**inherited, **planned, NODE_DIR_VARIABLE: str(Path(node["temp_dir"])), HOST_VARIABLE: session.host}


def _store_variables(node: NodeRecord, old: NodeEnvironment, whole: dict[str, str]) -> None:
    """Changes the variables of jobs that start from now on. Ray's own processes keep those that they began with."""
    new = NodeEnvironment(env=with_fingerprints(whole), raylet=old["raylet"] or old["env"], heads=old["heads"])
    write_record(Path(node["temp_dir"], "env.json"), new)
    if new != old:
        shell_setup.write(node)


def _record(session: Session, node: NodeRecord) -> None:
    node_state.write(node)
    last = LastHead(node["head"], node["epoch"], node["head_address"], node["voters"])
    write_record(node_state.last_head_path(session), last)


def _write_service_settings(node: NodeRecord, order: ServiceOrder, code: Path) -> None:
    folder, before = health_files.folder_of(node), node_state.service_settings(node)
    watched = order["watched"] or (before.watched if before else require_record(folder / "watched.json", Watched))
    _keep_key(node, order["key"])
    _link_code(node, code)
    shell_setup.write(node)
    write_private(folder / "pynvml.py", order["pynvml"].encode(), sync=False)
    write_record(node_state.service_path(node), ServiceSettings(order["release"], code.name, watched), sync=False)


def _link_code(node: NodeRecord, code: Path) -> None:
    draft = Path(node["temp_dir"], f".{daemons.CODE_LINK}")
    draft.unlink(missing_ok=True)
    draft.symlink_to(code)
    draft.replace(draft.with_name(daemons.CODE_LINK))


def _keep_key(node: NodeRecord, key: str) -> None:
    if not (path := Path(node["temp_dir"], KEY_FILE)).exists():
        write_private(path, key, sync=False)


def _start_daemon(node: NodeRecord, code: Path) -> None:
    folder = node["temp_dir"]
    command = code_cache.light_command("keeper", folder, code=code)
    log = Path(folder, "daemon.log" if Path(folder, "started.json").exists() else "start.log")
    node["keeper_pid"] = pid = processes.start_detached(command, {**os.environ, NODE_DIR_VARIABLE: folder}, log)
    node_state.write(node)
    # It takes the kernel a moment to show the new command line, by which the daemon is recognised.
    while not node_state.daemon(node) and processes.look_up(pid):
        time.sleep(0.005)


@operation()
def await_start(session: Session, *, seconds: float) -> int | None:
    """Waits up to `seconds` for `ray start`. It returns the exit status, or None while that runs."""
    node = node_state.find(session)
    assert node
    deadline = time.monotonic() + seconds
    while True:
        # Looked at first: a daemon that had ended by now has written the status.
        is_alive = node_state.daemon(node)
        status = node_state.start_status(node)
        if status is not None or not is_alive:
            return 1 if status is None else status
        if time.monotonic() > deadline:
            return CRASHED if start_failure.is_doomed(node) else None
        time.sleep(0.05)


@operation()
def read_token(session: Session) -> str:
    return Path(node_state.require(session)["temp_dir"], "token").read_text()


@operation()
def read_key(session: Session, *, default: str) -> str:
    """Returns the cluster's key. A node that the first release started has none, and keeps `default` from now on."""
    lock.require(session)
    _keep_key(node := node_state.require(session), default)
    return node_state.key(node)


@operation()
def refresh(
    session: Session,
    *,
    members: list[MemberRecord],
    roster: list[dict[str, Any]],
    voters: list[str],
    env: dict[str, str],
) -> None:
    """Updates what follows from the list of hosts, which needs no restart."""
    lock.require(session)
    node = node_state.require(session)
    old = node_state.stored_environment(node)
    _store_variables(node, old, {**old["env"], **env})
    node["members"], node["roster"], node["voters"] = members, roster, voters
    _record(session, node)
    with ignoring(Unanswered, because="a service that starts reads the record"):
        if node["is_head"] and node_state.service_settings(node):
            ServiceClient.call_head(node, ReloadMembers())


@operation()
def refresh_variables(session: Session, *, env: dict[str, str], unset: list[str], stores: bool) -> list[str]:
    """Names the variables that this session's login gives otherwise than the node's did, apart from those in `env`."""
    node = node_state.require(session)
    old = node_state.stored_environment(node)
    # What follows from the list of hosts changes only together with that.
    planned = {name: value if name == "PATH" else old["env"].get(name, value) for name, value in env.items()}
    # A connection that was opened anew has had no login.
    new = _variables(session, node, planned, unset) if session.login_env else old["env"]
    compared = {*new, *old["env"]} - {FINGERPRINTS_VARIABLE}
    if stores:
        lock.require(session)
        _store_variables(node, old, new)
    return sorted(name for name in compared if new.get(name) != old["env"].get(name))


@operation()
def stop(session: Session, *, is_locked: bool = True, only_by_name: bool = False) -> Stopped:
    """Stops this host's node, and all that it started.

    `only_by_name` is for a host that is no longer listed: its address may now be a listed host's.
    """
    if is_locked:
        lock.require(session)
    node = node_state.find(session)
    if not node or (only_by_name and node["name"] != session.host):
        return Stopped(stopped=0, left=[])
    count = len(node_state.own_processes(node))
    if not (left := kill(node)):
        if os.path.exists(node["temp_dir"]):
            shutil.rmtree(node["temp_dir"])
        shell_setup.remove(node)
        node_state.record_path(session.cluster, node["name"]).unlink(missing_ok=True)
    return Stopped(stopped=count, left=left)


def kill(node: NodeRecord) -> list[str]:
    """Ends the node's processes and keeps its record, as a reboot would. Names those that would not die."""
    # Or the daemon would start the service again.
    node_state.service_path(node).unlink(missing_ok=True)
    # The daemon goes last, so that orphans of the others are still found below it.
    left = processes.kill_all(lambda: node_state.own_processes(node), STOP_SECONDS)
    left = left or processes.kill_all(lambda: [*filter(None, [node_state.daemon(node)])], STOP_SECONDS)
    # It may just have been starting the service.
    left = left or processes.kill_all(lambda: node_state.own_processes(node), STOP_SECONDS)
    return [f"{process.name} (pid {process.pid})" for process in left]
