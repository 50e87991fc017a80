"""A job's post on one host: turns requests into a warden's orders, and collects its events."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import threading
from typing import IO

from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system import code_cache, limits

# Beyond this backlog, processes that print are made to wait.
MOST_BATCHES = 2000
BATCHES_A_REPLY = 50


class HostExecutor:
    def __init__(self, job: str, gpu_ids: list[str] | None = None) -> None:
        self._node = node_state.current()
        stage = job_files.staged(self._node, job)
        self._folder, self._code = stage["folder"], stage["code"]
        self._private = job_files.private_dir(self._node, job)
        self._env = job_files.job_environment(self._node, job)
        if gpu_ids:
            self._env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        self._events: queue.Queue[list[Json]] = queue.Queue(MOST_BATCHES)
        self._orders: IO[bytes] | None = None
        self._port: master_port.Claim | None = None

    def claim_port(self) -> int:
        self._port = master_port.claim(self._node)
        return self._port.port

    def open(self) -> None:
        relay = os.path.join(self._node["temp_dir"], f"relay-{os.urandom(4).hex()}")
        command = code_cache.light_command("supervisor", relay)
        launcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        launcher.wait()
        self._orders = launcher.stdin
        threading.Thread(target=self._collect, args=(launcher.stdout,), daemon=True).start()

    def order(self, orders: list[Json]) -> None:
        if self._orders and not self._orders.closed:
            lines = (json.dumps(self._complete(order) if "argv" in order else order) for order in orders)
            # Nobody waits for this call, so a failure must travel as an event.
            try:
                self._orders.write("".join(line + "\n" for line in lines).encode())
                self._orders.flush()
            except Exception as error:
                self._events.put([{"kind": "lost", "reason": f"its processes could not be directed: {error!r}"}])

    def close(self) -> None:
        if self._orders:
            self._orders.close()

    def events(self, seconds: float) -> list[Json]:
        events: list[Json] = []
        try:
            for _ in range(BATCHES_A_REPLY):
                events += self._events.get(block=not events, timeout=seconds)
        except queue.Empty:
            pass
        return events

    def _collect(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.endswith(b"\n"):
                    self._events.put(json.loads(line))
        self._events.put([{"kind": "closed"}])

    def _complete(self, order: Json) -> Json:
        """An order's `env` beats the job's variables; its `defaults` yield to them."""
        defaults = dict(order.get("defaults", {}))
        if "core_sharers" in order:
            defaults["OMP_NUM_THREADS"] = str(limits.thread_share(order["core_sharers"]))
        defaults.update({name: str(self._private / file) for name, file in order.get("private_paths", {}).items()})
        env = {**defaults, **self._env, **order.get("env", {})}
        ours = [self._node["python"], self._code, *order["argv"]]
        argv = ours if order.get("is_module") else self._resolve(order["argv"])
        return {**order, "argv": argv, "env": env, "cwd": self._folder}

    def _resolve(self, argv: list[str]) -> list[str]:
        """`python` means the Python that has Ray, and a bare script is run by it, as torchrun does."""
        if argv[0] in ("python", "python3"):
            return [self._node["python"], *argv[1:]]
        path = os.path.join(self._folder, argv[0])
        if argv[0].endswith(".py") and os.path.isfile(path):
            return [path, *argv[1:]] if os.access(path, os.X_OK) else [self._node["python"], *argv]
        return argv
