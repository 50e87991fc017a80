"""Runs a job's processes on one host, and leaves none behind.

Orders arrive on stdin and events leave on stdout, as JSON lines. When stdin closes, for whatever reason,
everything below this process is ended.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from typing import Callable

from raybootstrap.onhost.executor.line_reader import LineReader
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system import limits, processes
from raybootstrap.onhost.system.files import RELAY_VARIABLE

LEFTOVER_SECONDS = 1


class Child:
    def __init__(self, order: Json, process: subprocess.Popen[bytes], relay: socket.socket | None) -> None:
        assert process.stdout
        self.who: Json = order["who"]
        self.process, self.relay = process, relay
        self.output = LineReader(process.stdout.fileno())
        self.running = True
        self.oom_kills = limits.oom_kills()


class ProcessSupervisor:
    def __init__(self, relay_path: str) -> None:
        self._selector = selectors.DefaultSelector()
        self._children: dict[int, Child] = {}
        self._prepared: dict[int, Json] = {}
        self._orders = b""
        self._open, self._stopping, self._quiet = True, False, False
        self._relay = socket.create_server(relay_path, family=socket.AF_UNIX, backlog=1024)
        wake, wake_signal = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(wake, lambda: os.read(wake, 4096))
        self._watch(0, self._read_orders)
        self._watch(self._relay.fileno(), self._answer_relay)

    def run(self) -> None:
        try:
            while self._open:
                self._step(0.1 if self._stopping and not self._quiet else None)
            self._stopping = True
            below = partial(processes.descendants, [os.getpid()])
            for process in below():
                processes.send(process, signal.SIGTERM)
            deadline = time.monotonic() + LEFTOVER_SECONDS
            while below() and time.monotonic() < deadline:
                self._step(0.02)
        finally:
            left = processes.kill_all(partial(processes.descendants, [os.getpid()]), 10)
            os.unlink(self._relay.getsockname())
        self._reap()
        for child in self._children.values():
            self._forward(child, to_the_end=True)
        for process in left:
            self._emit([{"kind": "note", "text": f"{process.name} (pid {process.pid}) would not die"}])

    def _step(self, seconds: float | None) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()
        self._reap()
        if self._stopping and not self._quiet:
            groups = {pid for pid, child in self._children.items() if child.who["is_users"]}
            self._quiet = not any(process.group in groups for process in processes.descendants([os.getpid()]))
            if self._quiet:
                self._reap()
                self._emit([{"kind": "quiet"}])

    def _watch(self, descriptor: int, react: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, react)

    def _read_orders(self) -> None:
        data = os.read(0, 1 << 16)
        *lines, self._orders = (self._orders + data).split(b"\n")
        for order in map(json.loads, lines):
            if order["do"] == "stop":
                self._stop()
            elif order["do"] == "prepare":
                self._prepared[order["who"]["rank"]] = order
            else:
                self._spawn(order)
        if not data:
            self._open = False
            self._selector.unregister(0)

    def _answer_relay(self) -> None:
        """Serves the programs that mpiexec runs in place of ssh and of each rank."""
        connection, _ = self._relay.accept()
        with connection.makefile("rb") as stream:
            message = json.loads(stream.readline() or "{}")
        if "rank" in message and not self._stopping:
            order = self._prepared.pop(message["rank"])
            self._spawn({**order, "env": {**message["env"], **order["env"]}}, connection)
        elif "command" in message:
            self._emit([{"kind": "launch", **message}])

    def _spawn(self, order: Json, relay: socket.socket | None = None) -> None:
        try:
            process = subprocess.Popen(
                order["argv"],
                env={**order["env"], RELAY_VARIABLE: self._relay.getsockname()},
                cwd=order["cwd"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
        except OSError as error:
            line = {"kind": "line", "who": order["who"], "text": f"{error.filename}: {error.strerror}"}
            status = 127 if isinstance(error, FileNotFoundError) else 126
            self._emit([line, {"kind": "exit", "who": order["who"], "status": status}])
            return
        child = self._children[process.pid] = Child(order, process, relay)
        self._watch(child.output.descriptor, partial(self._forward, child))

    def _stop(self) -> None:
        """Signals the ranks alone, so that their data loaders live on while they write a checkpoint."""
        self._stopping = True
        for pid, child in self._children.items():
            if child.who["is_users"]:
                _terminate(pid, whole_group=not child.running)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                child = self._children.get(ended[0])
                if child and child.running:
                    self._report_exit(child, ended[1])

    def _report_exit(self, child: Child, wait_status: int) -> None:
        status = processes.exit_status(wait_status)
        child.running, child.process.returncode = False, status
        self._forward(child, to_the_end=True)
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        out_of_memory = killed and limits.oom_kills() > child.oom_kills
        self._emit([{"kind": "exit", "who": child.who, "status": status, "out_of_memory": out_of_memory}])
        if self._stopping:
            _terminate(child.process.pid, whole_group=True)
        elif child.relay and status == 0:
            # mpiexec hears only of clean exits: at any other it would kill the rest without their grace.
            child.relay.close()

    def _forward(self, child: Child, to_the_end: bool = False) -> None:
        lines = child.output.read(to_the_end)
        self._emit([{"kind": "line", "who": child.who, "text": text} for text in lines])
        if child.output.closed and child.output.descriptor in self._selector.get_map():
            self._selector.unregister(child.output.descriptor)

    def _emit(self, events: list[Json]) -> None:
        pending = memoryview(json.dumps(events).encode() + b"\n" if events else b"")
        with contextlib.suppress(BrokenPipeError):
            while pending:
                pending = pending[os.write(1, pending) :]


def _terminate(pid: int, whole_group: bool) -> None:
    # A stopped process acts on SIGTERM only once it is continued.
    for number in (signal.SIGTERM, signal.SIGCONT):
        with contextlib.suppress(OSError):
            (os.killpg if whole_group else os.kill)(pid, number)


def main() -> None:
    # Ray kills a worker's children outright when the worker ends, so we stop being one.
    if os.fork():
        os._exit(0)
    os.setsid()
    processes.adopt_orphans()
    limits.shed_handicaps()
    ProcessSupervisor(sys.argv[1]).run()
