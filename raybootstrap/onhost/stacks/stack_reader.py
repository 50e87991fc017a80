"""Reads the stacks of a job's processes on this host, and leaves them running."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
import socket
import time
from typing import Any

from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe.pythons import which
from raybootstrap.onhost.rpc.session import Json, Session
from raybootstrap.onhost.stacks import stack_server
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.files import JOB_VARIABLE, list_dir, read_text

LOOKS, SECONDS_APART = 3, 0.6
ANSWER_SECONDS, ALL_SECONDS = 3, 25
TELLING = re.compile(r"RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|RAYBOOTSTRAP_(RANK|HOSTS|PROCESSES)")
DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
OUR_HELPER = re.compile(r"/\.raybootstrap/code/\w+ |^\S*(prted|prterun|mpiexec) ")


def gather(session: Session, job: str) -> list[Json]:
    env = node_state.environment(node_state.require(session))
    table = processes.all_processes()
    ours = [one for one in table if processes.variable(one, JOB_VARIABLE) == job and not OUR_HELPER.search(_title(one))]
    tasks = [_Subject(process, job, session.host, which("py-spy", env)).describe for process in ours]
    return [*filter(None, timeouts.in_parallel([*tasks], ALL_SECONDS))]


def _title(process: processes.Process) -> str:
    return read_text(f"/proc/{process.pid}/cmdline").replace("\0", " ").strip()


class _Subject:
    def __init__(self, process: processes.Process, job: str, host: str, py_spy: str | None) -> None:
        self._process, self._py_spy = process, py_spy
        self._address = stack_server.address(job, host, process.pid)
        self._proc = f"/proc/{process.pid}"

    def describe(self) -> Json | None:
        pairs = (entry.partition("=") for entry in read_text(f"{self._proc}/environ").split("\0"))
        title = _title(self._process)
        found: Json = {
            "pid": self._process.pid,
            "parent": self._process.parent,
            # Arguments may hold secrets.
            "name": title.split()[0] if title.startswith("ray::") else self._process.name,
            "env": {name: value for name, _, value in pairs if TELLING.fullmatch(name)},
            "stopped": processes.is_stopped(self._process),
            "kernel_wait": read_text(f"{self._proc}/wchan").strip("0"),
            "looks": [],
        }
        for read in [self._spy] if found["stopped"] else [self._ask, self._spy, self._signal]:
            if first := read():
                found["env"].update(first.pop("env", {}))
                found.update(looks=[first], source=self._source_lines(first["threads"]))
                for _ in range(LOOKS - 1 if first["threads"] else 0):
                    time.sleep(SECONDS_APART)
                    found["looks"] += filter(None, [read()])
                break
        return found if processes.look_up(self._process.pid) else None

    def _ask(self) -> Json | None:
        seen = None
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_SECONDS)
            try:
                connection.connect(self._address)
            except ConnectionRefusedError:
                # A fork, such as a data loader, has the witness's file but not its thread.
                return {"threads": [], "is_fork": True} if self._dump_file() else None
            with connection.makefile("rb") as stream:
                seen = {**json.loads(stream.readline()), "via": "witness"}
                seen["collective"] = json.loads(stream.read())
        return seen

    def _spy(self) -> Json | None:
        if not self._py_spy:
            return None
        command = [self._py_spy, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(self._process.pid)]
        outcome = timeouts.run(command, {}, ANSWER_SECONDS)
        if outcome["status"] != 0:
            return None
        threads = [
            [[one["filename"], one["line"], one["name"]] for one in thread["frames"]]
            for thread in json.loads(outcome["stdout"])
        ]
        return _look(threads, "py-spy")

    def _signal(self) -> Json | None:
        """Safe only because the witness did not answer: one thread has the GIL, so no frame is changing."""
        path, thread = self._dump_file(), self._witness_thread()
        if not path or not thread:
            return None
        with open(path, errors="replace") as dump:
            dump.read()
            # To the witness's own thread, so that no call of the program's is interrupted.
            os.kill(thread, stack_server.SIGNAL)
            time.sleep(SECONDS_APART)
            parts = dump.read().split("\n\n")
        return _look(
            [[[file, int(line), name] for file, line, name in DUMPED_FRAME.findall(part)] for part in parts], "signal"
        )

    def _witness_thread(self) -> int | None:
        for name in list_dir(f"{self._proc}/task"):
            masks = dict(re.findall(r"Sig(Blk|Cgt):\s*(\w+)", read_text(f"{self._proc}/task/{name}/status")))
            blocked, caught = (int(masks.get(kind, "0"), 16) >> (stack_server.SIGNAL - 1) for kind in ("Blk", "Cgt"))
            if caught & 1 and blocked & 3 == 2:
                return int(name)
        return None

    def _dump_file(self) -> str | None:
        for path in (f"{self._proc}/fd/{name}" for name in list_dir(f"{self._proc}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith(f"/memfd:{stack_server.DUMP_NAME}"):
                    return path
        return None

    def _source_lines(self, threads: list[list[list[Any]]]) -> dict[str, str]:
        linecache.checkcache()
        places = {(file, line or 0) for thread in threads for file, line, _ in thread}
        lines = {
            f"{file}:{line}": linecache.getline(os.path.join(self._proc, "cwd", file), line) for file, line in places
        }
        return {place: text.strip()[:200] for place, text in lines.items()}


def _look(threads: list[list[list[Any]]], via: str) -> Json | None:
    """Without the witness's own thread, and with the main one first."""
    kept = [thread for thread in threads if thread and thread[-1][2] != "_serve"]
    return {"threads": sorted(kept, key=lambda thread: thread[-1][2] != "<module>"), "via": via} if kept else None
