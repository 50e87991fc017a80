"""`up` on a cluster that already runs, from more than one command at a time."""

import json
import sys

import pytest

from tests.bed.machine import HOME
from tests.bed.site import CONTROL_ENV, SMALL_RAY, blame, eventually

ON_EVERY_HOST = """
import os, time, ray
ray.init()
@ray.remote(num_cpus=0)
def look():
    return os.environ["RAYBOOTSTRAP_HOST"], os.environ["NCCL_SOCKET_IFNAME"], os.listdir()
seen = set()
while True:
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] not in seen:
            seen.add(node["NodeID"])
            print(ray.get(look.options(resources={f"node:{node['NodeManagerAddress']}": 0.01}).remote()))
    time.sleep(0.5)
"""


def up(site, hosts, *options, expect=0, name="lab"):
    return site.json("up", "--no-check", site.inventory(name, hosts=hosts), *options, expect=expect)


def actions(report):
    return {host["name"]: host["action"] for host in report["hosts"]}


def raylets(site):
    return {host.name: pids for host in site.hosts if (pids := host.sh("pgrep -x raylet || true").split())}


@pytest.mark.long
def test_hosts_come_and_go_around_a_running_job_on_one_shared_home(site):
    first = site.add_host()
    second, third = (site.add_host(mounts={HOME: first.home}) for _ in range(2))
    up(site, ["gpu01", "gpu02"])
    before = raylets(site)
    job = site.detach(ON_EVERY_HOST)
    site.await_log(job, "('gpu02', '=ens5', ['job.py'])")

    assert actions(up(site, "gpu[01-03]")) == {"gpu01": "keep", "gpu02": "keep", "gpu03": "start"}
    site.await_log(job, "('gpu03', '=ens5,enp65s0f0', ['job.py'])")
    assert before.items() < raylets(site).items()
    assert site.cli("exec", "--", "printenv", "NCCL_SOCKET_IFNAME").stdout == "== gpu[01-03]\n=ens5,enp65s0f0\n"

    third.stop_sshd()
    assert up(site, "gpu[01-03]", "--min-hosts=2")["left_out"] == ["gpu03"]
    third.start_sshd()
    assert set(actions(up(site, "gpu[01-03]")).values()) == {"keep"}
    assert site.json("submit", "--launcher=node", "--hosts=gpu03", "--cwd=.", "--", "true")["ok"]

    planned = site.json("plan", site.inventory(hosts=["gpu01", "gpu03"]))
    assert (planned["removed"], planned["kills_jobs"], blame(planned)) == (["gpu02"], [job], {"jobs-running": []})
    assert blame(up(site, ["gpu01", "gpu03"], expect=1)) == {"jobs-running": []} and second.processes()
    assert up(site, ["gpu01", "gpu03"], "--force")["findings"] == []
    assert site.json("jobs")["jobs"][0]["state"] == "stopped"
    eventually(lambda: not second.processes())

    assert up(site, ["gpu03"])["removed"] == ["gpu01"]
    assert list(raylets(site)) == [third.name]
    site.cli("down")
    eventually(lambda: not site.processes())


@pytest.mark.long
def test_going_on_without_the_first_host_and_rebuilding_after_a_reboot(site):
    broken, head, worker = (site.add_host() for _ in range(3))
    broken.stop_sshd()
    worker.give_gpus(2, apps=[{"gpu": 1, "pid": 7, "process_name": "python"}], readings={1: {"utilization.gpu": 97}})
    assert "too-few-hosts" in blame(up(site, "gpu[01-03]", "--min-hosts", "3", expect=1)) and not site.processes()

    report = up(site, "gpu[01-03]", "--min-hosts", "2")
    assert (report["left_out"], blame(report)["host-left-out"]) == (["gpu01"], ["gpu01"])
    status = site.json("status", expect=1)["hosts"]
    assert [(host["state"], host["is_head"]) for host in status] == [
        ("unreachable", False),
        ("alive", True),
        ("alive", False),
    ]
    assert [gpu["utilization"] for gpu in status[2]["gpus"]] == [0, 97]

    site.cli("cordon", "gpu03", "--reason", "a loud fan")
    site.reboot(head)
    assert actions(up(site, ["gpu02", "gpu03"])) == {"gpu02": "restart", "gpu03": "restart"}
    assert [len(pids) for pids in raylets(site).values()] == [1, 1] and site.json("status")["ok"]

    # The new head has never heard of the cordon.
    broken.start_sshd()
    site.cli("up", "--no-check", site.inventory(hosts=["gpu01", "gpu03"], head="gpu01"))
    assert site.cordons() == {"gpu03": "a loud fan"}


@pytest.mark.long
def test_two_ups_at_once_two_clusters_and_a_second_control_machine(site):
    host = site.add_host()
    lab, other = site.inventory(), site.inventory("other", ray={**SMALL_RAY, "num_cpus": 3})
    commands = [site.start_cli("up", "--json", "--no-check", file) for file in (lab, lab, other)]
    reports = [json.loads(command.communicate(timeout=400)[0]) for command in commands]
    assert [report["ok"] for report in reports] == [True] * 3, reports
    assert sorted(report["hosts"][0]["action"] for report in reports[:2]) == ["keep", "start"]
    assert len(raylets(site)["gpu01"]) == 2 and reports[0]["ports"] == reports[1]["ports"] != reports[2]["ports"]

    by_hand = f'{site.cli("env", other).stdout}\nexec python -c "$0"'
    script = "import ray, time; ray.init(); print(ray.cluster_resources()['CPU'], flush=True); time.sleep(600)"
    driver = host.start(["sh", "-c", by_hand, script], env={"RAY_AUTH_TOKEN": "stale"})
    assert driver.stdout.readline() == "3.0\n"
    assert "would kill driver-" in site.json("down", other, expect=1)["findings"][0]["message"]

    colleague = site.add_control("desktop")
    inventory = colleague.write("lab.yaml", (site.control.home / "lab.yaml").read_text())
    for words in (["status"], ["submit", "--", "true"], ["down"]):
        done = colleague.run(["raybootstrap", words[0], "-i", inventory, *words[1:]], env=CONTROL_ENV)
        assert done.returncode == 0, done.stderr
    assert len(raylets(site)["gpu01"]) == 1 and site.json("status", other)["ok"] and driver.poll() is None


def test_the_lock_of_a_holder_that_fell_asleep_lapses(site):
    host = site.add_host()
    hold = (
        "import sys, time; from raybootstrap.sources.load import load_inventory as load; from pathlib import Path;"
        "from raybootstrap.transport.fleet import Fleet; fleet = Fleet(load(Path(sys.argv[1])));"
        "from raybootstrap.onhost.node import lock;"
        "print(fleet.ask_head(lock.acquire, holder='a sleeper')['held_by'], flush=True); time.sleep(600)"
    )
    sleeper = site.control.start([sys.executable, "-c", hold, site.inventory()])
    assert sleeper.stdout.readline() == "None\n"
    assert "Waiting for a sleeper" in site.cli("down", site.inventory()).stderr
    assert sleeper.poll() is None and host.processes()
