"""`up`, beside what a careful person would write by hand, and beside Ray's own launcher."""

import contextlib
import sys
import time

import yaml

from benchmarks.row import JOBS, Row, copy_jobs, end_a_peers_ray, over_ssh, timed
from benchmarks.training import torchrun
from tests.bed.machine import PYTHON_BIN, USER
from tests.bed.site import CONTROL_ENV, SMALL_RAY, Site

ROUND_TRIP_SECONDS = 0.05
JOIN_SECONDS = 150
SIZES = " ".join(f"--{key.replace('_', '-')}={value}" for key, value in SMALL_RAY.items())
TOKEN = "export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=benchmark"
RAY = f"{TOKEN}; {PYTHON_BIN}/ray"
PATIENT_RAY = (
    f"{TOKEN} RAY_gcs_server_port_wait_time_s=120 RAY_agent_register_timeout_ms=120000; {sys.executable} patient_ray.py"
)
AGENT_PORTS = "--dashboard-agent-grpc-port=21001 --metrics-export-port=21002 --runtime-env-agent-port=21003"
# Until the job that `up` offered has ended, it takes a core.
SETTLE_SECONDS = 6


def four():
    return Site(4)


@contextlib.contextmanager
def four_with_gpus():
    with Site(4) as site:
        for host in site.hosts:
            host.give_cuda(2)
        yield site


def twelve():
    return Site(12)


@contextlib.contextmanager
def four_far_away():
    with Site(4) as site:
        stanzas = (
            f"Host {host.name}\n HostName 127.0.0.1\n Port {2201 + index}\n HostKeyAlias {host.name}\n"
            for index, host in enumerate(site.hosts)
        )
        site.control.write(".ssh/config", "".join(stanzas))
        site.control.start([sys.executable, JOBS / "far_link.py", ROUND_TRIP_SECONDS, 4]).stdout.readline()
        yield site


def up(site):
    return timed(lambda: site.cli("up", "--no-check", site.inventory()))


def cold_up(site):
    seconds = up(site)
    site.cli("down")
    return seconds


def cold_up_and_check(site):
    seconds = timed(lambda: site.cli("up", site.inventory()))
    site.cli("down")
    return seconds


def again_and_cold(site, ours_first):
    cold = up(site)
    time.sleep(SETTLE_SECONDS)
    again = up(site)
    site.cli("down")
    return again, cold


def ssh_ray_start(site, ray=RAY, options="", then=lambda: None):
    copy_jobs(site)
    head, ray = site.hosts[0].fast_address, f"{ray} start {SIZES} {options}"
    commands = {host: f"{ray} --node-ip-address={host.fast_address} --address={head}:6379" for host in site.hosts}
    commands[site.hosts[0]] = (
        f"{ray} --node-ip-address={head} --head --disable-usage-stats && python3 await_ray.py {len(site.hosts)}"
    )
    commands = {host: f"{command} && python3 await_agent.py" for host, command in commands.items()}
    try:
        return timed(lambda: over_ssh(site, commands)) + timed(then)
    finally:
        end_a_peers_ray(site)


def ssh_ray_start_and_torchrun(site):
    return ssh_ray_start(site, then=lambda: torchrun(site, "one_all_reduce.py nccl", ranks=2))


def ray_up(site):
    """Until its workers have joined, or have had their time. It needs rsync, and SSH from the head to them."""
    head, *workers = (host.management_address for host in site.hosts)
    own = "--node-ip-address=$(hostname -I | grep -o '10.77.[0-9.]*')"
    config = {
        "cluster_name": "peer",
        "provider": {"type": "local", "head_ip": head, "worker_ips": workers},
        "auth": {"ssh_user": USER, "ssh_private_key": "~/.ssh/id_ed25519"},
        "min_workers": len(workers),
        "max_workers": len(workers),
        "head_start_ray_commands": [
            f"{RAY} start {SIZES} {own} --head --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml"
        ],
        "worker_start_ray_commands": [f"{RAY} start {SIZES} {own} --address=$RAY_HEAD_IP:6379"],
    }
    for host in site.hosts:
        # rsync can't bear a banner.
        host.write(".bashrc", f"PATH={PYTHON_BIN}:$PATH\n")
    command = [
        "ray",
        "up",
        "-y",
        "--no-config-cache",
        "--disable-usage-stats",
        site.control.write("peer.yaml", yaml.safe_dump(config)),
    ]
    start = time.perf_counter()
    done = site.control.run(command, env=CONTROL_ENV)
    exited = time.perf_counter() - start
    while (joined := len(site.processes("raylet/raylet "))) < len(
        site.hosts
    ) and time.perf_counter() - start < JOIN_SECONDS:
        time.sleep(1)
    seconds = time.perf_counter() - start
    print(f"  ray up: exit {done.returncode} after {exited:.0f} s; {joined} hosts had a raylet after {seconds:.0f} s")
    end_a_peers_ray(site)
    for machine in [site.control, *site.hosts]:
        machine.sh("rm -rf /tmp/ray*")
    return seconds


ROWS = {
    "up-check": Row(four_with_gpus, cold_up_and_check, ssh_ray_start_and_torchrun, 0.75),
    "up": Row(four, cold_up, ssh_ray_start, 1.0),
    "up-again": Row(four, again_and_cold, None, 0.1),
    "ray-up": Row(four, cold_up, ray_up, None),
    "up-far": Row(four_far_away, cold_up, ssh_ray_start, 1.1),
    "up-12": Row(twelve, cold_up, lambda site: ssh_ray_start(site, PATIENT_RAY, AGENT_PORTS), 1.0),
}
