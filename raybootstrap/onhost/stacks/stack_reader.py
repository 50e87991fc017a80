"""Reads the stacks of a job's processes on this host, and leaves them running."""

from __future__ import annotations

import json
import linecache
import os
import re
import socket
import time
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.diagnosis.report import Look, ProcessReport, RawFrame
from raybootstrap.core.names import JOB_VARIABLE, RAY_JOB_CONFIG_VARIABLE, RAY_JOB_VARIABLE
from raybootstrap.onhost.facts.pythons import which
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.stacks import stack_server
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.callers import is_own_unix_peer
from raybootstrap.onhost.system.files import list_visible, read_text

LOOKS, SECONDS_APART = 3, 0.6
ANSWER_SECONDS, ALL_SECONDS, BRIEF_SECONDS = 3, 25, 1
TELLING = re.compile(r"RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|RAYBOOTSTRAP_(RANK|HOSTS|PROCESSES)")
DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
OUR_HELPER = re.compile(r"/\.raybootstrap/code/\w+ |^\S*(prted|prterun|mpiexec) ")


class Brief(TypedDict):
    """A stack server's short answer."""

    # The main thread first, and the kernel's id of each.
    threads: list[list[RawFrame]]
    ids: list[int | None]
    collectives: int
    env: dict[str, str]
    uses_gpu: bool
    uses_mpi: bool
    uses_other_collectives: bool
    # By the kernel's id of a thread: the traceback of the error that it has in hand.
    errors: dict[str, list[str]]


def job_of(process: processes.Process) -> str:
    """Returns the id of the process's job. It is empty unless we started that job."""
    return processes.variable(process, JOB_VARIABLE) or ""


def is_of_job(process: processes.Process, job: str, ray_id: str | None) -> bool:
    """`ray_id` is for a job that Ray started: Ray's number for its driver, or empty while it has none."""
    if ray_id is None:
        return job_of(process) == job
    is_worker = bool(ray_id) and processes.variable(process, RAY_JOB_VARIABLE) == ray_id
    config = processes.variable(process, RAY_JOB_CONFIG_VARIABLE) or ""
    return is_worker or f'"job_submission_id": {json.dumps(job)}' in config


def ask_briefly(job: str, host: str, pid: int) -> Brief | None:
    """Asks a process's stack server. None if it is no Python, is a fork of one, or has a thread that holds the GIL."""
    connection = socket.socket(socket.AF_UNIX)
    with connection:
        connection.settimeout(BRIEF_SECONDS)
        try:
            _connect(connection, stack_server.address(job, host, pid))
            connection.sendall(stack_server.BRIEF)
            with connection.makefile("rb") as stream:
                answer: Brief = json.loads(stream.read())
        except (OSError, ValueError):
            return None
    return answer


def _connect(connection: socket.socket, address: str) -> None:
    connection.connect(address)
    if not is_own_unix_peer(connection):
        raise PermissionError("another user has taken the stack server's name")


@operation()
def gather(session: Session, *, job: str, ray_id: str | None = None) -> list[ProcessReport]:
    env = node_state.environment(node_state.require(session))
    table = processes.all_processes()
    ours = [
        process
        for process in table
        if is_of_job(process, job, ray_id) and not OUR_HELPER.search(processes.title(process))
    ]
    subjects = [_Subject(process, session.host, which("py-spy", env)) for process in ours]
    # One that takes too long is there all the same, and must not be taken for missing.
    reports = timeouts.in_parallel([subject.describe for subject in subjects], ALL_SECONDS)
    return [report or subject.outline() for subject, report in zip(subjects, reports) if subject.lives()]


class _Subject:
    def __init__(self, process: processes.Process, host: str, py_spy: str | None) -> None:
        self._process, self._py_spy = process, py_spy
        self._address = stack_server.address(job_of(process), host, process.pid)
        self._proc = f"/proc/{process.pid}"
        # Those that it has set itself, which /proc does not show.
        self._own_variables: dict[str, str] = {}

    def lives(self) -> bool:
        return bool(processes.look_up(self._process.pid))

    def outline(self) -> ProcessReport:
        pairs = (entry.partition("=") for entry in read_text(f"{self._proc}/environ").split("\0"))
        title = processes.title(self._process)
        return {
            "pid": self._process.pid,
            "parent": self._process.parent,
            # Arguments may hold secrets.
            "name": title.split()[0] if title.startswith("ray::") else self._process.name,
            "env": {name: value for name, _, value in pairs if TELLING.fullmatch(name)},
            "stopped": processes.is_stopped(self._process),
            "kernel_wait": read_text(f"{self._proc}/wchan").strip("0"),
            "looks": [],
            "source": {},
        }

    def describe(self) -> ProcessReport:
        found = self.outline()
        for read in [self._spy] if found["stopped"] else [self._ask, self._spy, self._signal]:
            if first := read():
                found["env"].update(self._own_variables)
                found["looks"], found["source"] = [first], self._source_lines(first["threads"])
                for _ in range(LOOKS - 1 if first["threads"] else 0):
                    time.sleep(SECONDS_APART)
                    found["looks"] += filter(None, [read()])
                break
        return found

    def _ask(self) -> Look | None:
        seen = None
        with ignoring(OSError, ValueError, because="it is then read in another way"), socket.socket(
            socket.AF_UNIX
        ) as connection:
            connection.settimeout(ANSWER_SECONDS)
            try:
                _connect(connection, self._address)
            except ConnectionRefusedError:
                # A fork, such as a data loader, has the stack server's file but not its thread.
                return Look(threads=[], via=None, uses_torch=False, collective=None) if self._dump_file() else None
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as stream:
                answer = json.loads(stream.readline())
                self._own_variables = answer["env"]
                seen = Look(threads=answer["threads"], via="witness", uses_torch=answer["uses_torch"], collective=None)
                seen["collective"] = json.loads(stream.read())
        return seen

    def _spy(self) -> Look | None:
        if not self._py_spy:
            return None
        command = [self._py_spy, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(self._process.pid)]
        outcome = timeouts.run(command, {}, ANSWER_SECONDS)
        if outcome["status"] != 0:
            return None
        threads = [
            [(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]]
            for thread in json.loads(outcome["stdout"])
        ]
        return _look(threads, "py-spy")

    def _signal(self) -> Look | None:
        """Safe only because the stack server did not answer: one thread has the GIL, so no frame is changing."""
        path, thread = self._dump_file(), self._server_thread()
        if not path or not thread:
            return None
        parts = []
        with ignoring(OSError, because="the process has ended"), open(path, errors="replace") as dump:
            dump.read()
            # To the stack server's own thread, so that no call of the program's is interrupted.
            os.kill(thread, stack_server.SIGNAL)
            time.sleep(SECONDS_APART)
            parts = dump.read().split("\n\n")
        return _look(
            [[(file, int(line), name) for file, line, name in DUMPED_FRAME.findall(part)] for part in parts], "signal"
        )

    def _server_thread(self) -> int | None:
        for name in list_visible(f"{self._proc}/task"):
            masks = dict(re.findall(r"Sig(Blk|Cgt):\s*(\w+)", read_text(f"{self._proc}/task/{name}/status")))
            blocked, caught = (int(masks.get(kind, "0"), 16) >> (stack_server.SIGNAL - 1) for kind in ("Blk", "Cgt"))
            if caught & 1 and blocked & 3 == 2:
                return int(name)
        return None

    def _dump_file(self) -> str | None:
        for path in (f"{self._proc}/fd/{name}" for name in list_visible(f"{self._proc}/fd")):
            with ignoring(OSError, because="it was closed meanwhile"):
                if os.readlink(path).startswith(f"/memfd:{stack_server.DUMP_NAME}"):
                    return path
        return None

    def _source_lines(self, threads: list[list[RawFrame]]) -> dict[str, str]:
        linecache.checkcache()
        places = {(file, line or 0) for thread in threads for file, line, _ in thread}
        lines = {
            f"{file}:{line}": linecache.getline(os.path.join(self._proc, "cwd", file), line) for file, line in places
        }
        return {place: text.strip()[:200] for place, text in lines.items()}


def _look(threads: list[list[RawFrame]], via: str) -> Look | None:
    """Without the stack server's own thread, and with the main one first."""
    kept = [thread for thread in threads if thread and thread[-1][2] != "_serve"]
    kept.sort(key=lambda thread: thread[-1][2] != "<module>")
    return Look(threads=kept, via=via, uses_torch=False, collective=None) if kept else None
