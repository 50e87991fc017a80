"""The Ray actor that holds one instance of a WorkerGroup's class."""

from __future__ import annotations

import os
import signal
from typing import Any

import ray
from ray import cloudpickle

from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.system import limits


class Worker:
    def __init__(self, label: str) -> None:
        self._label = label
        self._instance: Any = None
        # By the time a method runs, Ray has set this to 1 unless the user had set it.
        with open("/proc/self/environ", "rb") as file:
            self._threads_are_users = b"\0OMP_NUM_THREADS=" in b"\0" + file.read()

    def __repr__(self) -> str:
        """Ray puts this before each line that the actor prints."""
        return self._label

    def gpu_ids(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def claim_port(self) -> int:
        self._claim = master_port.claim(node_state.current())
        return self._claim.port

    def construct(self, env: dict[str, str], recipe: bytes) -> None:
        """The class arrives pickled, because merely importing its module may start CUDA."""
        if not self._threads_are_users:
            os.environ["OMP_NUM_THREADS"] = str(limits.thread_share(int(env["LOCAL_WORLD_SIZE"])))
        os.environ.update(env)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        worker_class, args, kwargs = cloudpickle.loads(recipe)
        self._instance = worker_class(*args, **kwargs)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._instance, method)(*args, **kwargs)
