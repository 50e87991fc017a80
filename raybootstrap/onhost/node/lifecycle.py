"""Starts and stops this host's Ray node."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from raybootstrap.core.jobs.ranks import HOST_VARIABLE
from raybootstrap.onhost.node import lock, node_state
from raybootstrap.onhost.rpc.session import Json, Session
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import NODE_DIR_VARIABLE, read_record, read_text, write_private, write_record

STOP_SECONDS = 15
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
TROUBLE = re.compile(r"error|fail|exception|refused|in use|denied| [CEF] \d+ \d+\]", re.IGNORECASE)


def start(session: Session, node: Json, env: dict[str, str], unset: list[str], token: str) -> None:
    lock.require(session)
    folder = Path(node["temp_dir"])
    code = code_cache.install(session.sources)
    node = {**node, "name": session.host, "cluster": session.cluster}
    record = node_state.record_path(session.cluster, session.host)
    # Recorded before anything is made, so that `down` finds it whenever we are interrupted.
    write_record(record, node)
    write_record(node_state.last_head_path(session), {"head": node["head"], "since": time.time()})
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    inherited = {name: value for name, value in session.login_env.items() if name not in unset}
    marker = {NODE_DIR_VARIABLE: str(folder)}
    write_private(folder / "token", token)
    write_record(folder / "env.json", {"env": {**inherited, **env, **marker, HOST_VARIABLE: session.host}})
    write_record(folder / "node.json", node)
    with open(folder / "start.log", "wb") as log:
        keeper = subprocess.Popen(
            code_cache.light_command("keeper", str(folder), code=code),
            env={**os.environ, **marker},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )
    node["keeper_pid"] = keeper.pid
    write_record(record, node)
    # Popen returns before the kernel shows the new command line, by which the keeper is recognised.
    while not node_state.keeper(node) and keeper.poll() is None:
        time.sleep(0.005)


def await_start(session: Session, seconds: float) -> int | None:
    """The exit status of `ray start`, or None while it runs."""
    node = node_state.find(session)
    assert node
    deadline = time.monotonic() + seconds
    while True:
        alive = node_state.keeper(node)
        outcome = read_record(Path(node["temp_dir"], "started.json"))
        if outcome or not alive:
            return int(outcome["status"]) if outcome else 1
        if time.monotonic() > deadline:
            return None
        time.sleep(0.05)


def explain_failure(session: Session) -> str:
    """The telling lines of Ray's logs."""
    node = node_state.find(session)
    assert node
    folder = Path(node["temp_dir"])
    logs = folder / "ray/session_latest/logs"
    lines = [f"ray start: {line}" for line in _lines(folder / "start.log")[-3:]]
    for name in ("gcs_server.err", "raylet.err", "dashboard.err", "dashboard.log", "dashboard_agent.log"):
        lines += [f"{name}: {line}" for line in _lines(logs / name) if TROUBLE.search(line)][-2:]
    return "\n".join(line[:400] for line in lines)


def read_token(session: Session) -> str:
    return read_text(Path(node_state.require(session)["temp_dir"], "token"))


def refresh(session: Session, changes: Json, env: dict[str, str]) -> None:
    """What follows from the list of hosts changes without a restart."""
    lock.require(session)
    node = node_state.require(session)
    path = Path(node["temp_dir"], "env.json")
    old = read_record(path)
    write_record(path, {"env": {**old["env"], **env}, "raylet": old.get("raylet", old["env"])})
    write_record(node_state.record_path(session.cluster, node["name"]), {**node, **changes})


def stop(session: Session, is_locked: bool = True, only_by_name: bool = False) -> Json:
    """`only_by_name` is for a host that is no longer listed: its address may now be a listed host's."""
    if is_locked:
        lock.require(session)
    node = node_state.find(session)
    if not node or (only_by_name and node["name"] != session.host):
        return {"stopped": 0, "left": []}
    count = len(node_state.members(node))
    # The keeper goes last, so that orphans of the others are still found below it.
    left = processes.kill_all(lambda: node_state.members(node), STOP_SECONDS)
    left = left or processes.kill_all(lambda: [*filter(None, [node_state.keeper(node)])], STOP_SECONDS)
    if not left:
        if os.path.exists(node["temp_dir"]):
            shutil.rmtree(node["temp_dir"])
        node_state.record_path(session.cluster, node["name"]).unlink(missing_ok=True)
    return {"stopped": count, "left": [f"{process.name} (pid {process.pid})" for process in left]}


def _lines(path: Path) -> list[str]:
    lines = (line.strip() for line in COLOUR.sub("", read_text(path)).splitlines())
    return [line for line in lines if line.strip("-^~ ")]
