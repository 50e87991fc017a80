"""Acts for a job on one host: starts a supervisor for each attempt, passes orders to it, and collects its events."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import threading
from typing import IO, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.placement import in_mask_order
from raybootstrap.core.jobs.protocol import Bug, Closed, Event, Lost, Note, Order, Spawn
from raybootstrap.core.names import LEASE_VARIABLE
from raybootstrap.onhost.executor import orphans, supervisor_socket
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.rpc.server import problem_of
from raybootstrap.onhost.store import health_files, job_files, node_state
from raybootstrap.onhost.system import code_cache, limits

# Beyond this backlog, processes that print are made to wait. All of it lies between a stop and the job's end.
BACKLOG_BYTES, EVENTS_A_REPLY = 2 << 20, 2000


class HostExecutor:
    def __init__(self, job: str, gpu_ids: Sequence[str] = ()) -> None:
        self._node, self._job = node_state.current(), job
        stage = job_files.staged(self._node, job)
        self._folder, self._code = stage.folder, stage.code
        self._private = job_files.private_dir(self._node, job)
        self._env = job_files.job_environment(self._node, job)
        self.gpu_ids = in_mask_order(gpu_ids, node_state.environment(self._node).get("CUDA_VISIBLE_DEVICES"))
        if gpu_ids:
            self._env["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpu_ids)
        self._events: queue.Queue[tuple[list[Event], int]] = queue.Queue()
        self._backlog, self._room = 0, threading.Condition()
        self._orders: IO[bytes] | None = None
        self._port: master_port.Claim | None = None
        self._lease: dict[str, str] = {}

    def claim_port(self) -> int:
        self._port = master_port.claim(self._node)
        return self._port.port

    def health(self) -> health_files.HealthView:
        return health_files.view(self._node["cluster"], self._node["name"], self._node, health_files.KEPT_EVENTS)

    def open(self, lease: str | None = None) -> None:
        """Starts a supervisor.

        With a lease, the host's service kills the supervisor and all below it when that runs out.
        """
        relay = supervisor_socket.new_path(self._node["temp_dir"], self._job)
        command, self._lease = code_cache.light_command("supervisor", relay), {LEASE_VARIABLE: lease} if lease else {}
        env = {**os.environ, **self._lease}
        launcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/", env=env)
        launcher.wait()
        self._orders = launcher.stdin
        threading.Thread(target=self._collect, args=(launcher.stdout, relay), daemon=True).start()

    def order(self, orders: Sequence[Order]) -> None:
        if not self._orders or self._orders.closed:
            return
        # Nobody waits for this call, so a failure must travel as an event.
        try:
            completed = [order if order["do"] == "stop" else self._complete(order) for order in orders]
            with ignoring(BrokenPipeError, because="the supervisor's end is an event of its own"):
                self._orders.write("".join(json.dumps(order) + "\n" for order in completed).encode())
                self._orders.flush()
        except Exception as error:
            self._events.put(([Bug(kind="bug", traceback=problem_of(error)["message"])], 0))

    def close(self) -> None:
        if self._orders:
            with ignoring(BrokenPipeError, because="the supervisor has ended already"):
                self._orders.close()

    def give_up(self, reason: str) -> None:
        """Ends the job's processes here, and reports the host as lost."""
        self._events.put(([Lost(kind="lost", reason=reason)], 0))
        self.close()

    def events(self, seconds: float) -> list[Event]:
        """Waits for events. Nothing follows a `lost`."""
        events: list[Event] = []
        while len(events) < EVENTS_A_REPLY and not (events and events[-1]["kind"] == "lost"):
            try:
                batch, size = self._events.get(block=not events, timeout=seconds)
            except queue.Empty:
                break
            events += batch
            with self._room:
                self._backlog -= size
                self._room.notify_all()
        return events

    def _collect(self, stream: IO[bytes], relay: str) -> None:
        with stream:
            for line in stream:
                if line.endswith(b"\n"):
                    with self._room:
                        self._room.wait_for(lambda: self._backlog < BACKLOG_BYTES)
                        self._backlog += len(line)
                    self._events.put((json.loads(line), len(line)))
        # A supervisor that ends in good order removes its socket.
        left = orphans.end_abandoned(self._node["temp_dir"]) if os.path.exists(relay) else []
        notes = [Note(kind="note", text=f"{process.name} (pid {process.pid}) would not die") for process in left]
        self._events.put(([*notes, Closed(kind="closed")], 0))

    def _complete(self, order: Spawn) -> Spawn:
        defaults = dict(order["defaults"])
        if order["core_sharers"]:
            defaults["OMP_NUM_THREADS"] = str(limits.thread_share(order["core_sharers"]))
        defaults.update({name: str(self._private / file) for name, file in order["private_paths"].items()})
        argv = [self._node["python"], self._code, *order["argv"]] if order["is_ours"] else self._resolve(order["argv"])
        env = {**defaults, **self._env, **order["env"], **self._lease}
        return {**order, "argv": argv, "env": env, "cwd": self._folder}

    def _resolve(self, argv: list[str]) -> list[str]:
        """Returns the command to run.

        `python` means the Python that has Ray, and a bare script is run by it, as torchrun does.
        """
        if argv[0] in ("python", "python3"):
            return [self._node["python"], *argv[1:]]
        path = os.path.join(self._folder, argv[0])
        if argv[0].endswith(".py") and os.path.isfile(path):
            return [path, *argv[1:]] if os.access(path, os.X_OK) else [self._node["python"], *argv]
        return argv
