"""A small process that runs operations on this host for one caller on the head, and ends when that hangs up.

It is apart from the host's service, so that hashing a checkpoint or a mount that hangs delays no heartbeat.
"""

from __future__ import annotations

import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from raybootstrap.core.cluster.messages import StartHelper
from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.connection import Connection, Key
from raybootstrap.onhost.rpc.frames import pack_json
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system import code_cache
from raybootstrap.onhost.system.timeouts import Task

# Python may start slowly from a busy file server.
START_SECONDS = 100
# Both ends have proved that they have the key, and a listing of a million files is one frame.
MOST_FRAME_BYTES = (1 << 32) - 1


def start(node: NodeRecord, request: StartHelper, caller: Connection) -> None:
    """Starts a helper, which inherits the caller's socket."""
    arguments = "helper", str(caller.fileno()), str(request.silence_seconds)
    if request.job:
        command = code_cache.light_command(*arguments, code=Path(job_files.staged(node, request.job).code))
    else:
        command = [node["python"], str(code_cache.own_folder()), *arguments]
    Task(subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", pass_fds=[caller.fileno()]).wait)


def shake_hands(node: NodeRecord, stream: socket.socket, silence_seconds: float, *, is_helper: bool) -> Connection:
    """Begins a new TLS session on the socket, since the service's can't pass to another process."""
    try:
        connection = Connection(stream, Key.of_cluster(node["temp_dir"], "helper"), is_helper, START_SECONDS)
    except OSError:
        stream.close()
        raise
    connection.settimeout(None)
    connection.fail_after_silence(silence_seconds)
    return connection


def main() -> None:
    node, stream = node_state.current(), socket.socket(fileno=int(sys.argv[1]))
    stream.set_inheritable(False)
    session = server.open_session({}, node["cluster"], node["name"])
    try:
        caller = shake_hands(node, stream, float(sys.argv[2]), is_helper=True)
        while True:
            Task(partial(_answer, session, caller, caller.receive_json(MOST_FRAME_BYTES)))
    finally:
        server.end_process()


def _answer(session: Session, caller: Connection, call: dict[str, Any]) -> None:
    reply = server.answer(session, call["request"])
    try:
        frame = pack_json({"number": call["number"], "reply": reply})
    except TypeError as bug:
        frame = pack_json(
            {"number": call["number"], "reply": {**reply, "value": None, "problem": server.problem_of(bug)}}
        )
    with ignoring(OSError, because="the caller has gone, which ends this process"):
        caller.sendall(frame)
