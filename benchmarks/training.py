"""Jobs on a running cluster, beside the launchers that they replace."""

import contextlib
import itertools
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.row import JOBS, Row, copy_jobs, over_ssh, timed
from benchmarks.turns import await_ready, clear_marks, in_turns, processes_on
from tests.bed.machine import HOME, PYTHON_BIN
from tests.bed.site import Site

PORTS = itertools.count(29500)
STEP_HOSTS = 2


@contextlib.contextmanager
def running():
    with Site(4) as site:
        copy_jobs(site)
        site.cli("up", "--no-check", site.inventory())
        site.cli("submit", "--cwd", HOME, "--launcher", "torch", "--", "python", "one_all_reduce.py")
        site.shell = site.cli("env").stdout
        yield site


def reported(output, name):
    return float(re.search(rf"{name} (\S+)", output)[1])


def ray_job_submit(site):
    """On the head itself, so it pays for no SSH."""
    return timed(
        lambda: site.hosts[0].sh(f"{site.shell}\nray job submit --address http://127.0.0.1:8265 -- true", root=False)
    )


def submit(site, launcher, script, count=4, more=()):
    options = ["--launcher", launcher, "--nodes", str(count), *more]
    return site.cli("submit", *options, "--", "python", script, cwd=JOBS).stdout


def torchrun(site, script, count=4, ranks=1):
    master = f"--master-addr={site.hosts[0].fast_address} --master-port={next(PORTS)}"
    shape = f"--nnodes={count} --nproc-per-node={ranks} {master}"
    commands = {
        host: f"GLOO_SOCKET_IFNAME={host.fast_nic} NCCL_SOCKET_IFNAME={host.fast_nic} "
        f"{PYTHON_BIN}/torchrun {shape} --node-rank={rank} {script}"
        for rank, host in enumerate(site.hosts[:count])
    }
    return over_ssh(site, commands)


def mpiexec(site, script):
    head = site.hosts[0]
    head.write(".ssh/id_ed25519", (site.root / "login_key").read_text(), 0o600)
    head.write(".ssh/config", "StrictHostKeyChecking accept-new\n")
    hosts = ",".join(host.fast_address for host in site.hosts[:STEP_HOSTS])
    network = "--prtemca prte_if_include 10.78.0.0/24 --mca btl_tcp_if_include 10.78.0.0/24"
    # Test hosts share their cores, so binding would put every rank on the same one.
    return over_ssh(
        site, {head: f"{PYTHON_BIN}/mpiexec --host {hosts} {network} --bind-to none {sys.executable} {script}"}
    )


def all_reduce(ranks, target):
    return Row(
        running,
        lambda site: timed(lambda: submit(site, "torch", "one_all_reduce.py", more=[f"--nproc-per-node={ranks}"])),
        lambda site: timed(lambda: torchrun(site, "one_all_reduce.py", ranks=ranks)),
        target,
    )


def steps(launcher, peer, *more):
    def measure(site, ours_first):
        script, order = f"{launcher}_steps.py", 1 if ours_first else -1
        runs = [lambda: submit(site, launcher, script, STEP_HOSTS, more), lambda: peer(site, script)]
        return [reported(output, "step") for output in in_turns(site, STEP_HOSTS, runs[::order])[::order]]

    return measure


def processor_seconds(pids):
    """Maps each process that still runs to its processor time. Linux derives the id of that clock from the pid."""
    seconds = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            seconds[pid] = time.clock_gettime(~pid << 3 | 2)
    return seconds


def helpers_and_ranks(site, ours_first):
    """Returns the processor time of all that a job starts beside its ranks, and of the ranks, while they train."""
    clear_marks(site)
    before = processes_on(site)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(submit, site, "torch", "torch_steps.py", STEP_HOSTS, ["--checkpoints=saved"])
        await_ready(site, STEP_HOSTS)
        started = processes_on(site) - before
        ranks = {pid for pid in started if b"torch_steps.py" in Path(f"/proc/{pid}/cmdline").read_bytes()}
        start = end = processor_seconds(started)
        (site.shared / "go").touch()
        while not (site.shared / "done").exists() and not job.done():
            end = processor_seconds(started)
            time.sleep(0.25)
        job.result()
    used = {pid: end[pid] - start[pid] for pid in end}
    return sum(used[pid] for pid in used.keys() - ranks), sum(used[pid] for pid in ranks)


def barriers(site, ours_first):
    output = submit(site, "torch", "barriers.py")
    return reported(output, "ours"), reported(output, "gloo")


ROWS = {
    "submit": all_reduce(1, 0.9),
    "submit-2": all_reduce(2, 0.8),
    "submit-true": Row(
        running, lambda site: timed(lambda: site.cli("submit", "--", "true", cwd=JOBS)), ray_job_submit, 0.5
    ),
    "torch-step": Row(
        running,
        steps("torch", lambda site, script: torchrun(site, script, STEP_HOSTS), "--checkpoints=saved"),
        None,
        1.02,
    ),
    "helpers": Row(running, helpers_and_ranks, None, 0.02),
    "mpi-step": Row(running, steps("mpi", mpiexec), None, 1.02),
    "barrier": Row(running, barriers, None, 10),
}
