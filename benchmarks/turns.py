"""Lets two running jobs take turns on the machine, so that its speed drifts alike for both."""

import contextlib
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bed.site import eventually

TURN_SECONDS = 0.25


def processes_on(site):
    """The ids, as seen from here, of all processes on the test hosts."""
    namespaces = {os.readlink(f"/proc/{host.pid}/ns/pid") for host in site.hosts}
    found = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(entry / "ns/pid") in namespaces:
                found.add(int(entry.name))
    return found


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def clear_marks(site):
    for mark in site.shared.glob("*"):
        mark.unlink()


def await_ready(site, ranks):
    eventually(lambda: len(list(site.shared.glob("ready-*"))) == ranks, 120)


def in_turns(site, ranks, runs):
    """Each run blocks until its job ends. In its turn, all that a launcher started runs, not its ranks alone."""
    clear_marks(site)
    with ThreadPoolExecutor() as pool:
        futures, sides = [], []
        for run in runs:
            before = processes_on(site)
            futures.append(pool.submit(run))
            await_ready(site, ranks * len(futures))
            sides.append(processes_on(site) - before)
        (site.shared / "go").touch()
        try:
            for active, resting in itertools.cycle([sides, sides[::-1]]):
                send(resting, signal.SIGSTOP)
                send(active, signal.SIGCONT)
                time.sleep(TURN_SECONDS)
                if (site.shared / "done").exists() or any(future.done() for future in futures):
                    break
        finally:
            send(sides[0] | sides[1], signal.SIGCONT)
        return [future.result() for future in futures]
