"""`up`, `status` and `down`, on clusters that these tests may harm."""

import json
import re
import sys

import pytest

from tests.bed.machine import HOME
from tests.bed.site import SMALL_RAY, blame, eventually

SLEEPER = "import time; print('started'); time.sleep(600)"


def states(site, expect):
    return [host["state"] for host in site.json("status", expect=expect)["hosts"]]


def without_torch(host):
    host.write("hide/torch/__init__.py", "")
    host.add_to_login(f"export PYTHONPATH={HOME}/hide")


def test_up_converges_and_down_ends_only_its_own(site):
    head, worker = site.add_host(), site.add_host()
    for host in site.hosts:
        without_torch(host)
        host.add_to_login("export http_proxy=http://127.0.0.1:9 RAY_ADDRESS=127.0.0.1:1 RAY_AUTH_TOKEN=stale")
        host.write(".ray/auth_token", "the user's own", 0o600)
        host.sh("mkdir -m 700 /tmp/ray; cp /bin/sleep /tmp/raylet")
    listen = "import socket, time; kept = [socket.create_server(('', p)) for p in (6379, 20003)]; time.sleep(600)"
    strangers = [head.start([sys.executable, "-c", listen]), worker.start(["/tmp/raylet", "600"])]
    eventually(lambda: "20003" in head.sh("ss -ltn"))
    theirs = site.processes()

    report = site.json("up", site.inventory())
    assert blame(report) == {"check-skipped": ["gpu01", "gpu02"]}
    assert "nothing was verified" in report["findings"][0]["message"]
    assert (report["ports"]["gcs"], report["ports"]["node_manager"]) == (6380, 22000)
    site.await_log(lost := site.detach(SLEEPER, "--launcher=node", "--hosts=gpu02"), "started")
    worker.sh("pkill -9 -f '/raylet/rayle[t] '")
    assert "gpu02 was lost: Ray has ended there" in site.cli("logs", "-f", lost).stdout
    eventually(lambda: not site.processes("job.py"))
    assert states(site, 1) == ["alive", "dead"]
    assert [host["action"] for host in site.json("up", "--no-check")["hosts"]] == ["keep", "restart"]
    assert states(site, 0) == ["alive", "alive"]
    # Ray's head may be backing off from the old port.
    assert "--node_manager_port=22010" in worker.sh("pgrep -af '/raylet/rayle[t] '")

    script = "import os, time; print(os.environ['http_proxy'], os.environ['no_proxy']); time.sleep(600)"
    job = site.detach(script, "--launcher", "node")
    site.await_log(job, "http://127.0.0.1:9 localhost,127.0.0.1,10.78.0.1,10.78.0.2", 2)
    again = site.json("up", "--no-check")
    assert [host["action"] for host in again["hosts"]] == ["keep", "keep"]
    assert "jobs-running" in blame(site.json("up", "--no-check", site.inventory(env={"NEW": "1"}), expect=1))
    assert "jobs-running" in blame(site.json("down", expect=1))
    assert len(site.processes("job.py")) == 2

    worker.sh("pkill -9 -f ' keeper /tmp/rb-[0-9a-f]*$'")
    assert site.json("down", "--force")["ok"]
    eventually(lambda: site.processes() == theirs)
    assert all(stranger.poll() is None for stranger in strangers)
    assert not [path for host in site.hosts for path in host.root.glob("tmp/rb-*")]
    assert {(host.home / ".ray/auth_token").read_text() for host in site.hosts} == {"the user's own"}
    assert states(site, 1) == ["stopped", "stopped"]
    assert "http://127.0.0.1:9" in site.cli("logs", job).stdout
    assert (worker.home / f".raybootstrap/clusters/lab/jobs/{job}/work/job.py").exists()
    assert blame(site.json("submit", "--", "true", expect=1)) == {"cluster-down": ["gpu01"]}


SHOW_VARIABLES = """
import os, ray, subprocess
show = lambda: [os.getenv(name) for name in ("DATA", "GONE")] + [subprocess.check_output(["bash", "-c", "greet"])]
pins = [{f"node:10.78.0.{number}": 0.01} for number in (1, 2)]
print("seen", [show(), *ray.get([ray.remote(resources=pin)(show).remote() for pin in pins])])
"""


def test_a_second_up_notices_a_changed_login_a_host_that_runs_no_task_and_a_hung_agent(site):
    head, worker = site.add_host(), site.add_host()
    for host in site.hosts:
        host.write("site.sh", "export DATA=old GONE=old")
    site.cli("up", "--no-check", site.inventory(setup=". ~/site.sh"))
    assert "the login has changed" not in site.cli("up", "--no-check").stderr
    for host in site.hosts:
        host.write("site.sh", "export DATA=new; greet() { echo hello; }; export -f greet")
    assert "On gpu[01-02] the login has changed BASH_FUNC_greet%%, DATA, GONE." in site.cli("up", "--no-check").stderr
    done = site.cli("submit", "--", "python", "job.py", cwd=site.project({"job.py": SHOW_VARIABLES}))
    assert "seen " + str([["new", None, b"hello\n"]] * 3) in done.stdout

    # As a cleaner of /tmp would.
    worker.sh("rm /tmp/rb-*/ray/session_latest/sockets/*")
    report = site.json("up", expect=1)
    assert blame(report) == {"collective-failed": ["gpu02"]}
    assert "Ray ran no task there" in report["findings"][0]["message"]

    head.sh("pkill -STOP -f 'ray::DashboardAgen[t]|dashboard/agen[t].py'")
    assert blame(site.json("up", "--no-check", expect=1)) == {"ray-rejects-jobs": ["gpu01"]}


def test_a_dead_log_monitor_is_noticed_and_one_that_was_turned_off_is_not(site):
    _, worker = site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    assert blame(site.json("status")) == blame(site.json("up", "--no-check")) == {}

    site.await_log(job := site.detach(SLEEPER, "--launcher=node"), "started", 2)
    worker.sh("pkill -9 -f 'log_monito[r].py'")
    eventually(lambda: not worker.processes("log_monitor.py"))
    again = site.json("up", "--no-check")
    assert blame(site.json("status")) == blame(again) == {"ray-log-monitor-dead": ["gpu02"]}
    assert [host["action"] for host in again["hosts"]] == ["keep", "keep"] and len(site.processes("job.py")) == 2

    site.cli("stop", job)
    without = site.inventory(ray={**SMALL_RAY, "args": ["--include-log-monitor=false"]})
    assert blame(site.json("up", "--no-check", without)) == {}
    assert not site.processes("log_monitor.py") and blame(site.json("status")) == {}


def test_a_host_whose_ray_fails_is_explained_and_the_rest_undone(site):
    site.add_host(), site.add_host()
    entries = ["gpu01", {"host": "gpu02", "env": {"RAY_START_HOOK": "no_such_hook.start"}}]

    report = site.json("up", site.inventory(hosts=entries), expect=1)

    assert blame(report) == {"ray-start-failed": ["gpu02"]}
    assert "No module named 'no_such_hook'" in report["findings"][0]["message"]
    assert report["findings"][0]["remedy"] == "Remove it from the inventory."
    eventually(lambda: not site.processes())


def test_up_outwaits_a_slow_agent_and_does_not_succeed_unless_ray_shows_every_gpu(site):
    host = site.add_host()
    host.give_gpus(2)
    # Ray's own patience with it is 15 s.
    host.write(
        "slow/sitecustomize.py", "import sys, time; time.sleep(17 * ('dashboard/agent' in str(sys.orig_argv[:3])))"
    )
    host.add_to_login(f"export PYTHONPATH={HOME}/slow")
    report = site.json("up", site.inventory(ray={**SMALL_RAY, "args": ["--num-gpus=1"]}), expect=1)
    assert blame(report) == {"host-not-joined": ["gpu01"]} and "1 of its 2 GPUs" in report["findings"][0]["message"]
    eventually(lambda: not site.processes())


@pytest.mark.long
def test_lost_hosts_are_named_and_the_rest_cleaned(site):
    _, starved, doomed = (site.add_host() for _ in range(3))
    no_room = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    site.cli("up", "--no-check", site.inventory(hosts=["gpu01", {"host": "gpu02", "env": no_room}, "gpu03"]))

    # Ranks are no workers of Ray's, so its memory monitor leaves them alone.
    site.submit("import time; time.sleep(5)", "--launcher", "node", "--hosts", starved.name)

    job = site.detach(SLEEPER, "--launcher", "torch", "--hosts", "gpu01,gpu03")
    site.await_log(job, "started", 2)
    check = site.start_cli("check-nccl", "--json", "--backend", "gloo", "--hosts", "gpu01,gpu03")
    eventually(lambda: list(doomed.root.glob("tmp/rb-*/jobs/check-*/trials/1-0.out")), 120)
    doomed.cut_power()
    assert list(blame(site.json("diagnose", job, expect=1)).values()) == [["gpu03"]]
    assert blame(json.loads(check.communicate(timeout=120)[0])) == {"host-lost": ["gpu03"]}
    details = site.json("logs", "-f", job)["details"]
    assert (details["state"], details["failure"]["host"]) == ("failed", "gpu03")
    assert states(site, 1) == ["alive", "alive", "unreachable"]
    assert blame(site.json("down", "--force", expect=1)) == {"host-unreachable": ["gpu03"]}
    site.hosts.remove(doomed)
    eventually(lambda: not site.processes())


def test_localhost_needs_no_ssh_and_listens_on_loopback_alone(site):
    script = """
import subprocess, torch.distributed as dist
dist.init_process_group("gloo")
print(subprocess.run(["ss", "-Hltn"], capture_output=True, text=True).stdout)
dist.barrier(); dist.destroy_process_group()
"""
    folder = site.project({"job.py": script})
    inventory = site.inventory(hosts=["localhost"], gpus=0, ray=SMALL_RAY)
    job = ["--launcher", "torch", "--nproc-per-node", "2", "--", "python", "job.py"]

    output = site.cli("up", "--no-check", inventory, *job, cwd=folder).stdout
    assert re.search(r"own commands on any host: source ~/.raybootstrap/clusters/\S+/env.sh", output)

    listening = {line.split()[6].rpartition(":")[0] for line in output.splitlines() if " LISTEN " in line}
    assert listening and listening <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    report = site.json("check-nccl", "--max-bytes", "4096")
    assert (report["backend"], report["passed"], report["nccl_verified"]) == ("gloo", True, False)
    site.cli("down")
    eventually(lambda: not site.control.processes())
