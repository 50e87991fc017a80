"""One piece of work beside its peer."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.bed.machine import CHECKOUT, UID
from tests.bed.site import eventually

JOBS = CHECKOUT / "benchmarks/jobs"


class Row(NamedTuple):
    # Makes the context in which the row runs. Neighbouring rows with the same one share it.
    bed: Callable
    ours: Callable
    # None where `ours` measures both.
    peer: Callable | None
    target: float | None

    def measure(self, site, ours_first):
        if not self.peer:
            return self.ours(site, ours_first)
        order = (self.ours, self.peer) if ours_first else (self.peer, self.ours)
        seconds = {run: run(site) for run in order}
        return seconds[self.ours], seconds[self.peer]


def timed(task):
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


@contextlib.contextmanager
def loaded(loops_a_core=1):
    count = loops_a_core * os.cpu_count()
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def over_ssh(site, commands):
    """Runs one shell command on each host, side by side, from the control machine."""
    starts = [f'ssh -n {host.name} {shlex.quote(command)} & all="$all $!"' for host, command in commands.items()]
    return site.control.sh("\n".join([*starts, "for one in $all; do wait $one; done"]), root=False)


def copy_jobs(site):
    for host in site.hosts:
        for file in JOBS.glob("*.py"):
            host.write(file.name, file.read_text())


def end_a_peers_ray(site):
    for host in site.hosts:
        # Inside the test host, whose process table holds nothing but what the peer started.
        host.sh(f"pkill -9 -u {UID} || true; rm -rf /tmp/ray")
    eventually(lambda: not site.processes())
