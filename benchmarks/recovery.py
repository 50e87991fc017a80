"""From a silent power cut to the next training step. A job has two of three hosts, so one is spare.

Only our job has a checkpoint, of 1 GiB, since the peers would need shared storage for one.

python -m benchmarks.recovery [ours] [torchrun] [ray_train]
"""

import sys
import time

from benchmarks.row import JOBS, copy_jobs
from tests.bed.machine import PYTHON_BIN
from tests.bed.site import CONTROL_ENV, Site, eventually

STAMPS = "/opt/shared/stamps"
PATIENCE_SECONDS = 120
TARGETS = {"a worker": 25, "the head": 40}
SAVE_MIB = 1024


def ours(site):
    site.cli("up", "--no-check", site.inventory())
    site.control.start(["raybootstrap", "supervise", site.inventory()], env=CONTROL_ENV)
    options = ["--detach", "--recover", "--launcher=torch", "--nodes=2", f"--env=SAVE_MIB={SAVE_MIB}"]
    job = site.json("submit", *options, "--", "python", "stamps.py", STAMPS, cwd=JOBS)["job"]
    site.await_log(job, "is copied")


def torchrun(site):
    """Elastic, with the rendezvous on the first host. The third agent waits for a place."""
    meeting = f"--rdzv-backend=c10d --rdzv-endpoint={site.hosts[0].fast_address}:29400 --rdzv-id=peer"
    for host in site.hosts:
        own = f"--local-addr={host.fast_address} --rdzv-conf=is_host={int(host is site.hosts[0])}"
        line = f"{PYTHON_BIN}/torchrun --nnodes=2 --max-restarts=100 {meeting} {own} stamps.py {STAMPS}"
        env = {"GLOO_SOCKET_IFNAME": host.fast_nic, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        host.start(["sh", "-c", f"exec {line} > torchrun.log 2>&1"], env=env)
        if host is site.hosts[1]:
            eventually(lambda: stamps(site), 240)


def ray_train(site):
    """With Ray's own settings for missing a node. `up` only starts Ray."""
    site.cli("up", "--no-check", site.inventory())
    site.cli("submit", "--detach", "--", "python", "stamps.py", STAMPS, "2", cwd=JOBS)


def stamps(site):
    path = site.shared / "stamps"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [(float(line.split()[0]), line.split()[1:]) for line in lines if line.endswith("\n")]


def seconds_to_go_on(site, victim):
    time.sleep(10)
    start = time.time()
    victim.lose_power_in_silence()
    while time.time() - start < PATIENCE_SECONDS:
        if later := [at for at, hosts in stamps(site) if at > start + 2]:
            return later[0] - start
        time.sleep(1)
    return None


def measure(start, lost):
    with Site(3) as site:
        copy_jobs(site)
        start(site)
        in_use = eventually(lambda: stamps(site), 240)[-1][1]
        head, *workers = site.hosts
        victim = head if lost == "the head" else next(host for host in workers if host.name in in_use)
        seconds = seconds_to_go_on(site, victim)
        took = f"no step within {PATIENCE_SECONDS} s" if seconds is None else f"{seconds:.0f} s"
        if victim.name not in in_use:
            # The steps that follow may only be the last ones before the ranks notice.
            time.sleep(PATIENCE_SECONDS)
            took += f", with no rank there; the last step came {time.time() - stamps(site)[-1][0]:.0f} s ago"
        print(f"{start.__name__:10} {lost:9} {took}{f' (target {TARGETS[lost]})' * (start is ours)}", flush=True)


if __name__ == "__main__":
    for start in (ours, torchrun, ray_train):
        for lost in TARGETS if start.__name__ in (sys.argv[1:] or [start.__name__]) else ():
            measure(start, lost)
