"""The helper step: one `srun` over the allocation's nodes, or over one of them."""

import json
import os
import queue
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable

from raybootstrap.actions.slurm import node
from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.core.nccl.messages import quoting
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.sources import slurm_env
from raybootstrap.sources.slurm import SlurmJob
from raybootstrap.sources.slurm_env import NodeShare

END_SECONDS = 45
OPTIONS = (
    "--job-name=raybootstrap",
    "--ntasks-per-node=1",
    "--overlap",
    "--whole",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    "--kill-on-bad-exit=0",
    "--wait=0",
)
REMEDIES = {
    "execve()|No module named|No such file": "Install raybootstrap on a file system that the nodes have too.",
    "unrecognized option": "This needs Slurm 22.05 or later.",
    "step creation|nodes are busy": "Run it straight from the batch script or from salloc, not under srun.",
}


class HelperStep:
    def __init__(self, job: SlurmJob, nodes: list[str], key: str, wait: float) -> None:
        self._nodes, self._wait = nodes, wait
        count, gpus = len(nodes), job.gpus_by_node.get(nodes[0])
        command = ["srun", f"--jobid={job.id}", f"--nodes={count}", f"--ntasks={count}", *OPTIONS]
        if gpus is not None:
            command += [f"--nodelist={nodes[0]}", f"--gpus={gpus}" if gpus else "--gres=none"]
        # In a session of its own, since srun takes a second Ctrl-C for an order to kill.
        self._srun = subprocess.Popen(
            [*command, sys.executable, "-m", node.__name__],
            env=slurm_env.for_srun(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._said: deque[str] = deque(maxlen=8)
        self._shares: queue.SimpleQueue[NodeShare] = queue.SimpleQueue()
        self._reading = in_background(self._read)
        in_background(lambda: self._tell({"cluster": job.cluster_name, "key": key, "wait": wait}))

    def await_nodes(self, raise_if_stopped: Callable[[], None]) -> dict[str, NodeShare]:
        deadline, shares = time.monotonic() + self._wait, dict[str, NodeShare]()
        while missing := [name for name in self._nodes if name not in shares]:
            raise_if_stopped()
            has_failed = self._reading.done() or any("Exited with exit code" in line for line in list(self._said))
            try:
                share = self._shares.get(timeout=1 if has_failed else 0.2)
                shares[share.name] = share
            except queue.Empty:
                if has_failed or time.monotonic() > deadline:
                    raise Failure(self._missing(missing, has_failed)) from None
        return shares

    def close(self, has_served: bool) -> list[Finding]:
        """Each node's task stops its own Ray before it ends."""
        try:
            status = self._srun.wait(END_SECONDS if has_served else 0)
        except subprocess.TimeoutExpired:
            self._srun.terminate()
            status = self._srun.wait(END_SECONDS)
        if not status or not has_served:
            return []
        message = quoting("Not every node said that it had stopped Ray:", list(self._said))
        return [warning("host-left-running", [], message, "Slurm ends what is left when the allocation ends.")]

    def _tell(self, orders: dict[str, object]) -> None:
        assert self._srun.stdin
        with self._srun.stdin as stream:
            print(json.dumps(orders), file=stream)

    def _read(self) -> None:
        for line in self._srun.stdout or ():
            if line.startswith(node.MARK):
                self._shares.put(NodeShare.model_validate_json(line.removeprefix(node.MARK)))
            elif line.strip():
                self._said.append(line.strip())

    def _missing(self, names: list[str], has_failed: bool) -> Finding:
        said = list(self._said)
        what = (
            "srun could not start raybootstrap there." if has_failed else f"It had not joined after {self._wait:g} s."
        )
        fitting = (text for signs, text in REMEDIES.items() if any(sign in "".join(said) for sign in signs.split("|")))
        return error("host-missing", names, quoting(what, said), next(fitting, "Check that `srun hostname` works."))
