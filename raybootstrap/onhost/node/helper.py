"""A small process that runs operations on this host for one caller on the head, and ends when that hangs up.

It is apart from the host's service, so that hashing a checkpoint or a mount that hangs delays no heartbeat.
"""

from __future__ import annotations

import errno
import os
import random
import socket
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from raybootstrap.core.cluster.messages import HelperAddress, StartHelper
from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc import connection, server
from raybootstrap.onhost.rpc.connection import Connection, Key
from raybootstrap.onhost.rpc.frames import pack_json
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system import code_cache
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

CALLER_SECONDS = 120
# Both ends have proved that they have the key, and a listing of a million files is one frame.
MOST_FRAME_BYTES = (1 << 32) - 1


def start(node: NodeRecord, request: StartHelper) -> HelperAddress:
    """Starts a helper with the code that was staged for the job. It can be dialled at once."""
    code, purpose = Path(job_files.staged(node, request.job).code), os.urandom(8).hex()
    with _listen(node) as listener:
        arguments = str(listener.fileno()), purpose, str(request.silence_seconds)
        command = code_cache.light_command("helper", *arguments, code=code)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", pass_fds=[listener.fileno()])
        Task(process.wait)
        return HelperAddress(listener.getsockname()[1], purpose)


def _listen(node: NodeRecord) -> socket.socket:
    """Takes one of the ports of Ray's workers, which a firewall must let in anyway. Ray passes it over."""
    ports = range(node["ports"]["first_worker"], node["ports"]["last_worker"] + 1)
    for port in random.sample(ports, len(ports)):
        try:
            return socket.create_server((node["address"], port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise Refusal(f"ports {ports[0]}-{ports[-1]} on {node['name']} are all in use", "Wait for other jobs to end.")


def main() -> None:
    descriptor, purpose, silence_seconds = sys.argv[1:]
    node, listener = node_state.current(), socket.socket(fileno=int(descriptor))
    session, has_caller = server.open_session({}, node["cluster"], node["name"]), threading.Event()

    def talk(caller: Connection) -> None:
        has_caller.set()
        try:
            caller.fail_after_silence(float(silence_seconds))
            while True:
                Task(partial(_answer, session, caller, caller.receive_json(MOST_FRAME_BYTES)))
        finally:
            server.end_process()

    Task(partial(connection.serve, listener, Key.of_cluster(node["temp_dir"], purpose), talk))
    if has_caller.wait(CALLER_SECONDS):
        # `talk` ends the process.
        threading.Event().wait()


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
