"""Sites that are unlike the usual test bed, and healthy."""

import json
import sys

import pytest

from tests.bed.machine import HOME, PYTHON_BIN, SYSTEM_PATH
from tests.bed.site import CONTROL_ENV, SMALL_RAY, blame, eventually

LONG_TMPDIR = f"{HOME}/{'scratch-' * 9}"
DRIVER = """
import json, os, ray
ray.init()
seen = ray.remote(lambda: [os.environ.get(name) for name in ("A", "TMPDIR", "BASH_ENV")] + [os.path.exists("job.py")])
print("seen", json.dumps(ray.get(seen.options(resources=RESOURCES).remote())))
"""
UV_RUN = ["uv", "run", "--offline", "--no-project", "--no-cache", "--python", sys.executable]


def seen_by_a_task(site, resources, *python):
    folder = site.project({"job.py": DRIVER.replace("RESOURCES", repr(resources))})
    output = site.cli("submit", "--env", "A=1", "--", *python, "job.py", cwd=folder).stdout
    return json.loads(output.partition("seen ")[2].splitlines()[0])


@pytest.mark.long
def test_clones_with_one_name_one_tmp_a_reset_path_and_a_long_tmpdir(site):
    first = site.add_host(sshd=False)
    site.add_host(sshd=False, mounts={"/tmp": first.root / "tmp"})
    for host in site.hosts:
        host.sh("hostname ubuntu; echo '127.0.1.1 ubuntu' >> /etc/hosts")
        # Only sshd puts the Python on PATH, and Debian's /etc/profile takes it off.
        host.start_sshd(f"SetEnv=PATH={SYSTEM_PATH}:{PYTHON_BIN}")
        host.write(".bashrc", f"export TMPDIR={LONG_TMPDIR}; mkdir -p $TMPDIR\n")

    report = site.json("up", "--no-check", site.inventory(ray={**SMALL_RAY, "num_cpus": 192}))

    assert [(one["code"], one["severity"]) for one in report["findings"]] == [("hostname-shared", "info")]
    assert len(site.processes("ray::")) + len(site.processes("default_worker")) < 12
    assert seen_by_a_task(site, {"node:10.78.0.2": 0.01}, *UV_RUN) == ["1", LONG_TMPDIR, None, True]
    refused = site.json("submit", "--launcher", "mpi", "--", "true", cwd=site.project({"file": ""}), expect=1)
    assert blame(refused) == {"hostname-shared": ["gpu01", "gpu02"]}

    # Another project's file of the same stem, with fewer hosts.
    other = site.control.write("other/lab.yaml", "hosts: [gpu01]\n")
    for command in ("up", "down"):
        [finding] = [one for one in site.json(command, other, expect=1)["findings"] if one["severity"] == "error"]
        assert finding["code"] == "other-inventory" and f"{HOME}/lab.yaml" in finding["message"]
    renamed = site.inventory(name="renamed")
    for command in ("plan", "status", "down"):
        assert (
            "Your cluster lab (from /home/trainer/lab.yaml) runs there"
            in site.cli(command, renamed, expect=None).stderr
        )
    assert len(site.processes("raylet/raylet ")) == 2
    site.cli("down", "--force", other)
    eventually(lambda: not site.processes())


def test_up_and_a_job_on_localhost_under_uv_run(site):
    folder = site.project({"job.py": DRIVER.replace("RESOURCES", "{}")})
    up = ["raybootstrap", "up", "--no-check", site.inventory(hosts=["localhost"], gpus=0), "--env", "A=1"]
    done = site.control.run([*UV_RUN, *up, "--", "python", "job.py"], env=CONTROL_ENV, cwd=folder)
    assert 'seen ["1", null, null, true]' in done.stdout, done.stdout + done.stderr
    site.cli("down")


def test_a_ring_of_cables_is_described_and_nobody_is_blamed(site):
    hosts = [site.add_host(fast=False) for _ in range(3)]
    for cable in range(3):
        for end in (0, 1):
            host = hosts[(cable + end) % 3]
            site.plug(host, f"cable{cable}", f"cx{end}", f"192.168.{cable}.{end + 1}/24")
            host.report_speed(f"cx{end}", 200_000)
    [finding] = site.json("plan", site.inventory())["findings"]
    assert (finding["code"], finding["severity"], finding["hosts"]) == ("fast-links-partial", "info", [])
    assert "in a ring" in finding["message"] and "192.168.1.0/24 joins gpu[02-03]" in finding["message"]


def test_hosts_with_only_ipv6_and_a_host_behind_nat_are_not_told_to_open_a_firewall(site):
    head, gateway, hidden = (site.add_host(fast=False) for _ in range(3))
    for number, machine in enumerate([site.control, *site.hosts]):
        machine.sh(f"ip addr add fd00::1{number}/64 dev {'eno1' if number else 'wlan0'} nodad")
    for host in (head, hidden):
        host.sh("ip -4 addr flush dev eno1")
    entries = [{"host": f"fd00::1{number}", "name": f"gpu0{number}"} for number in (1, 3)]
    inventory = site.inventory(hosts=entries)
    [finding] = site.json("plan", "--accept-new-host-keys", inventory, expect=1)["findings"]
    assert finding["hosts"] == ["gpu01", "gpu03"] and "only IPv6" in finding["message"]

    head.sh("ip addr add 10.77.0.1/24 dev eno1")
    site.plug(gateway, "inside", "lan", "192.168.9.1/24")
    site.plug(hidden, "inside", "eth0", "192.168.9.2/24")
    hidden.sh("ip route add 10.77.0.0/24 via 192.168.9.1")
    masquerade = "table ip nat { chain out { type nat hook postrouting priority 100; oifname eno1 masquerade; }; }"
    gateway.sh(f"echo 1 > /proc/sys/net/ipv4/ip_forward; nft '{masquerade}'")
    [finding] = site.json("plan", inventory, expect=1)["findings"]
    assert finding["hosts"] == ["gpu03"] and "behind NAT" in finding["message"] and "firewall" not in finding["remedy"]
