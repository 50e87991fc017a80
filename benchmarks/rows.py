"""What is measured, and what a careful person would write by hand instead."""

import itertools
import re
import shlex
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.turns import in_turns
from tests.bed.machine import CHECKOUT, HOME, PYTHON_BIN, UID
from tests.bed.site import CONTROL_ENV, SMALL_RAY, eventually

JOBS = CHECKOUT / "benchmarks/jobs"
PORTS = itertools.count(29500)
STEP_HOSTS = 2
PLAN_AND_MEMORY = """
import atexit, resource
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10))
from raybootstrap.cli.main import main
main()
"""


class Row(NamedTuple):
    ours: Callable
    # None where `ours` measures both.
    peer: Callable | None
    target: float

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


def reported(output, name):
    return float(re.search(rf"{name} (\S+)", output)[1])


def over_ssh(site, commands):
    """Runs one shell command on each host, side by side, from the control machine."""
    starts = [f'ssh -n {host.name} {shlex.quote(command)} & all="$all $!"' for host, command in commands.items()]
    return site.control.sh("\n".join([*starts, "for one in $all; do wait $one; done"]), root=False)


def copy_jobs(site):
    for host in site.hosts:
        for file in JOBS.glob("*.py"):
            host.write(file.name, file.read_text())


def start_ours(site):
    copy_jobs(site)
    site.cli("up", "--no-check", site.inventory())
    site.cli("submit", "--cwd", HOME, "--launcher", "torch", "--", "python", "one_all_reduce.py")


def our_up(site):
    inventory = site.inventory()
    seconds = timed(lambda: site.cli("up", "--no-check", inventory))
    site.cli("down")
    return seconds


def ssh_ray_start(site):
    copy_jobs(site)
    head = site.hosts[0].fast_address
    sizes = " ".join(f"--{key.replace('_', '-')}={value}" for key, value in SMALL_RAY.items())
    ray = f"export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=benchmark; {PYTHON_BIN}/ray start {sizes}"
    commands = {host: f"{ray} --node-ip-address={host.fast_address} --address={head}:6379" for host in site.hosts}
    commands[site.hosts[0]] = (
        f"{ray} --node-ip-address={head} --head --disable-usage-stats && python3 await_ray.py {len(site.hosts)}"
    )
    seconds = timed(lambda: over_ssh(site, commands))
    for host in site.hosts:
        # Inside the test host, whose process table holds nothing but what this function started.
        host.sh(f"pkill -9 -u {UID}; rm -rf /tmp/ray")
    eventually(lambda: not site.processes())
    return seconds


def submit(site, launcher, script, count=4):
    options = ["--launcher", launcher, "--nodes", str(count)]
    return site.cli("submit", *options, "--", "python", script, cwd=JOBS).stdout


def torchrun(site, script, count=4):
    shape = f"--nnodes={count} --master-addr={site.hosts[0].fast_address} --master-port={next(PORTS)}"
    commands = {
        host: f"GLOO_SOCKET_IFNAME={host.fast_nic} {PYTHON_BIN}/torchrun {shape} --node-rank={rank} {script}"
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


def steps(launcher, peer):
    def measure(site, ours_first):
        script, order = f"{launcher}_steps.py", 1 if ours_first else -1
        runs = [lambda: submit(site, launcher, script, STEP_HOSTS), lambda: peer(site, script)]
        return [reported(output, "step") for output in in_turns(site, STEP_HOSTS, runs[::order])[::order]]

    return measure


def barriers(site, ours_first):
    output = submit(site, "torch", "barriers.py")
    return reported(output, "ours"), reported(output, "gloo")


def our_plan(site):
    inventory = site.inventory()
    start = time.perf_counter()
    done = site.control.run([PYTHON_BIN / "python", "-c", PLAN_AND_MEMORY, "plan", inventory], env=CONTROL_ENV)
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stderr
    *lines, megabytes = done.stdout.splitlines()
    print(f"  plan: {megabytes} MB at most, {len(lines) + len(done.stderr.splitlines())} lines of output")
    eventually(lambda: not site.hosts[-1].processes())
    return seconds


def pdsh(site):
    hosts = ",".join(host.name for host in site.hosts)
    return timed(lambda: site.control.sh(f"pdsh -S -R ssh -w {hosts} \"python3 -c 'print(1)'\"", root=False))


LARGE = {"plan": Row(our_plan, pdsh, 2)}
COLD = {"up": Row(our_up, ssh_ray_start, 1.25)}
WARM = {
    "submit": Row(
        lambda site: timed(lambda: submit(site, "torch", "one_all_reduce.py")),
        lambda site: timed(lambda: torchrun(site, "one_all_reduce.py")),
        1.4,
    ),
    "torch-step": Row(steps("torch", lambda site, script: torchrun(site, script, STEP_HOSTS)), None, 1.02),
    "mpi-step": Row(steps("mpi", mpiexec), None, 1.02),
    "barrier": Row(barriers, None, 10),
}
