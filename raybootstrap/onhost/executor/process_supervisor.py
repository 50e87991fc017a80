"""Runs a job's processes on one host, and leaves none behind.

Orders arrive on stdin and events leave on stdout, as JSON lines. When stdin closes, for whatever reason,
everything below this process is ended.
"""

from __future__ import annotations

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
import traceback
from functools import partial
from typing import Callable, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.protocol import (
    Bug,
    Event,
    Exit,
    Launch,
    Line,
    Note,
    Order,
    Quiet,
    Spawn,
    Terminated,
    unhandled,
)
from raybootstrap.core.names import RELAY_VARIABLE, SHIELD_VARIABLE
from raybootstrap.onhost.executor import passed_signals, supervisor_socket
from raybootstrap.onhost.executor.leftovers import Leftovers
from raybootstrap.onhost.executor.line_reader import LineReader
from raybootstrap.onhost.system import limits, processes

LEFTOVER_SECONDS = 1


class Child:
    def __init__(self, order: Spawn, process: subprocess.Popen[bytes], relay: socket.socket | None) -> None:
        assert process.stdout
        self.role = order["role"]
        self.process, self.relay = process, relay
        self.output = LineReader(process.stdout.fileno())
        self.running = True
        self.oom_kills = limits.oom_kills()


class ProcessSupervisor:
    def __init__(self, relay_path: str) -> None:
        self._selector = selectors.DefaultSelector()
        self._children: dict[int, Child] = {}
        self._prepared: dict[int | None, Spawn] = {}
        # The connection of a shell's rank, while that waits for its user.
        self._shell: socket.socket | None = None
        # The last rank to succeed, while what the ranks have left running may still be at work.
        self._lingering: tuple[Child, Leftovers] | None = None
        self._orders = b""
        self._open, self._stopping, self._quiet = True, False, False
        self._relay = socket.create_server(relay_path, family=socket.AF_UNIX, backlog=1024)
        wake, wake_signal = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._has_sigterm = self._has_told = False
        # When each of the scheduler's other signals last reached the ranks.
        self._signalled: dict[int, float] = {}
        self._terminated_orphans: set[int] = set()
        if SHIELD_VARIABLE in os.environ:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            for number in passed_signals.PASSED:
                signal.signal(number, self._on_signal_to_all)
        limits.undo_inherited_settings()
        self._watch(wake, lambda: os.read(wake, 4096))
        self._watch(0, self._read_orders)
        self._watch(self._relay.fileno(), self._answer_relay)

    def run(self) -> None:
        try:
            while self._open:
                self._step(0.1 if self._lingering or (self._stopping and not self._quiet) else None)
            self._stopping = True
            below = partial(processes.descendants, [os.getpid()])
            for process in below():
                processes.send(process, signal.SIGTERM)
            deadline = time.monotonic() + LEFTOVER_SECONDS
            while below() and time.monotonic() < deadline:
                self._step(0.02)
        except Exception:
            self._emit([Bug(kind="bug", traceback=traceback.format_exc())])
        finally:
            left = processes.kill_all(partial(processes.descendants, [os.getpid()]), 10)
            os.unlink(self._relay.getsockname())
        self._reap()
        for child in self._children.values():
            self._forward(child, to_the_end=True)
        for process in left:
            self._note(f"{process.name} (pid {process.pid}) would not die")

    def _step(self, seconds: float | None) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()
        if self._has_sigterm and not self._has_told:
            self._has_told = True
            self._emit([Terminated(kind="terminated")])
        self._reap()
        if self._lingering:
            self._linger(*self._lingering)
        if self._stopping and not self._quiet:
            groups = {pid for pid, child in self._children.items() if child.role["is_users"]}
            left = [process for process in processes.descendants([os.getpid()]) if process.group in groups]
            self._terminate_orphans(left)
            self._quiet = not left
            if self._quiet:
                self._reap()
                self._emit([Quiet(kind="quiet")])

    def _on_sigterm(self, *_: object) -> None:
        self._has_sigterm = True

    def _on_signal_to_all(self, number: int, _: object) -> None:
        """Notes when a signal came. A scheduler that signals this process has signalled the ranks as well."""
        self._signalled[number] = time.monotonic()

    def _pass_on(self, number: int, arrived: float) -> None:
        ranks = [pid for pid, child in self._children.items() if child.running and child.role["is_users"]]
        receivers = passed_signals.receivers(ranks, number)
        if ranks and not receivers:
            self._note(f"no rank here has a handler for {signal.Signals(number).name}")
        if number not in self._signalled or self._signalled[number] < arrived - passed_signals.ECHO_SECONDS:
            self._signalled[number] = arrived
            for process in receivers:
                processes.send(process, number)

    def _watch(self, descriptor: int, react: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, react)

    def _read_orders(self) -> None:
        data = os.read(0, 1 << 16)
        *lines, self._orders = (self._orders + data).split(b"\n")
        for line in lines:
            self._obey(json.loads(line))
        if not data:
            self._open = False
            self._selector.unregister(0)

    def _obey(self, order: Order) -> None:
        if order["do"] == "stop":
            self._stop()
        elif order["do"] == "prepare":
            self._prepared[order["role"]["rank"]] = order
        elif order["do"] == "spawn":
            self._spawn(order)
        else:
            unhandled(order["do"])

    def _answer_relay(self) -> None:
        """Serves the programs that mpiexec runs in place of ssh and of each rank, a scheduler's helper, and a shell."""
        connection, _ = self._relay.accept()
        with connection.makefile("rb") as stream:
            message = json.loads(stream.readline() or "{}")
        if "rank" in message and not self._stopping:
            order = self._prepared.pop(message["rank"])
            self._spawn({**order, "env": {**message["env"], **order["env"]}}, connection)
        elif "command" in message:
            self._emit([Launch(kind="launch", index=message["index"], command=message["command"])])
        elif "signal" in message:
            self._pass_on(message["signal"], message["arrived"])
        elif message.get("shell") == "rank":
            self._shell = connection
        elif message.get("shell") == "user" and self._shell:
            with self._shell, ignoring(OSError, because="the rank has ended, which its user then sees"):
                supervisor_socket.send_descriptors(self._shell, [connection.fileno()])
            self._shell = None

    def _spawn(self, order: Spawn, relay: socket.socket | None = None) -> None:
        ignored = passed_signals.ignored_at_start(order["argv"], order["cwd"], order["role"]["is_users"])
        try:
            process = subprocess.Popen(
                order["argv"],
                env={**order["env"], RELAY_VARIABLE: self._relay.getsockname()},
                cwd=order["cwd"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=partial(_prepare_child, ignored),
            )
        except OSError as error:
            line = Line(kind="line", role=order["role"], text=f"{error.filename}: {error.strerror}")
            status = 127 if isinstance(error, FileNotFoundError) else 126
            self._emit([line, Exit(kind="exit", role=order["role"], status=status, out_of_memory=False)])
            return
        child = self._children[process.pid] = Child(order, process, relay)
        self._watch(child.output.descriptor, partial(self._forward, child))

    def _stop(self) -> None:
        """Signals the ranks alone, so that their data loaders live on while they write a checkpoint."""
        self._stopping = True
        for pid, child in self._children.items():
            # A second SIGTERM would interrupt the handler of the first.
            if child.role["is_users"] and not self._has_sigterm:
                if child.running:
                    _terminate(pid, whole_group=False)
                else:
                    self._terminate_group(pid)

    def _terminate_group(self, leader: int) -> None:
        if self._spares_grandchildren:
            return
        group = [process for process in processes.descendants([os.getpid()]) if process.group == leader]
        # A filter ends when its input does. Ended sooner, it would break the pipe of a rank that is saving.
        if not any(map(processes.is_filter, group)):
            _terminate(leader, whole_group=True)
            return
        for process in (process for process in group if not processes.is_filter(process)):
            _terminate(process.pid, whole_group=False)

    @property
    def _spares_grandchildren(self) -> bool:
        """Whether SIGTERM is left to us under a scheduler, where a rank is often a script around the real program."""
        return SHIELD_VARIABLE in os.environ and not self._has_sigterm

    def _terminate_orphans(self, left: Sequence[processes.Process]) -> None:
        """Signals each process once its parent has ended, so that it keeps its own children for a checkpoint."""
        for process in left if self._spares_grandchildren else ():
            is_orphan = process.parent == os.getpid() and process.pid not in self._children
            if is_orphan and process.pid not in self._terminated_orphans and not processes.is_filter(process):
                self._terminated_orphans.add(process.pid)
                _terminate(process.pid, whole_group=False)

    def _reap(self) -> None:
        with ignoring(ChildProcessError, because="no child is left"):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                child = self._children.get(ended[0])
                if child and child.running:
                    self._report_exit(child, ended[1])

    def _report_exit(self, child: Child, wait_status: int) -> None:
        status = processes.exit_status(wait_status)
        child.running, child.process.returncode = False, status
        self._forward(child, to_the_end=True)
        is_last = not any(other.running and other.role["is_users"] for other in self._children.values())
        has_succeeded = not status and child.role["is_users"] and not self._stopping
        if has_succeeded and is_last and not self._lingering and self._left_running():
            self._lingering = child, Leftovers(self._note)
        else:
            self._announce_exit(child)

    def _left_running(self) -> list[processes.Process]:
        table, running = processes.all_processes(), [pid for pid, child in self._children.items() if child.running]
        in_use = {*running, *(process.pid for process in processes.descendants(running, table))}
        return [process for process in processes.descendants([os.getpid()], table) if process.pid not in in_use]

    def _linger(self, child: Child, leftovers: Leftovers) -> None:
        """Holds back the last rank's exit, which would end the job, while a compressor or an upload is at work."""
        if self._stopping or not leftovers.are_worth_waiting_for(self._left_running()):
            self._lingering = None
            self._announce_exit(child)

    def _announce_exit(self, child: Child) -> None:
        status = child.process.returncode
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        out_of_memory = killed and limits.oom_kills() > child.oom_kills
        self._emit([Exit(kind="exit", role=child.role, status=status, out_of_memory=out_of_memory)])
        if self._stopping:
            self._terminate_group(child.process.pid)
        elif child.relay and status == 0:
            # mpiexec hears only of clean exits: at any other it would kill the rest without their grace.
            child.relay.close()

    def _forward(self, child: Child, to_the_end: bool = False) -> None:
        pieces = child.output.read(to_the_end)
        self._emit(
            [Line(kind="redraw" if piece.is_redraw else "line", role=child.role, text=piece.text) for piece in pieces]
        )
        if child.output.closed and child.output.descriptor in self._selector.get_map():
            self._selector.unregister(child.output.descriptor)

    def _note(self, text: str) -> None:
        self._emit([Note(kind="note", text=text)])

    def _emit(self, events: Sequence[Event]) -> None:
        pending = memoryview(json.dumps(events).encode() + b"\n" if events else b"")
        with ignoring(BrokenPipeError, because="the executor has gone, so the input ends too"):
            while pending:
                pending = pending[os.write(1, pending) :]


def _prepare_child(ignored: Sequence[int]) -> None:
    processes.die_with_parent()
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def _terminate(pid: int, whole_group: bool) -> None:
    # A stopped process acts on SIGTERM only once it is continued.
    for number in (signal.SIGTERM, signal.SIGCONT):
        with ignoring(ProcessLookupError, PermissionError, because="it has ended, or the kill follows"):
            (os.killpg if whole_group else os.kill)(pid, number)


def main() -> None:
    # The daemon becomes its parent, and so ends the ranks if this process is killed.
    if os.fork():
        os._exit(0)
    os.setsid()
    processes.adopt_orphans()
    ProcessSupervisor(sys.argv[1]).run()
