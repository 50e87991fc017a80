"""The head service on real hosts: what survives its death, its disk, its links and the loss of its host."""

import json
import time

import pytest

from tests.bed import steps
from tests.bed.machine import HOME
from tests.bed.site import CONTROL_ENV, eventually

RANKS = ("--recover", "--launcher=torch", "--nodes=2")
STATE = f"{HOME}/.raybootstrap"
KILL_THE_SERVICE = "pkill -9 -f ' servic[e] [0-9]*$'"


def details(site, job):
    return site.json("jobs", job)["jobs"][0]


def stored_state(host, job):
    file = host.home / f".raybootstrap/clusters/lab/jobs/{job}/state.json"
    return json.loads(file.read_text())["state"] if file.exists() else None


def await_steps_after_now(site, job, attempt=0):
    now = time.time()
    eventually(lambda: all(last > now for _, _, last in steps.spans(site, job)[attempt].values()))


def test_supervise_replaces_a_lost_head_and_every_job_and_log_is_still_there(site):
    first, second, third = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", inventory := site.inventory())
    writes = "print('before the loss'); open('result', 'w').write('42')"
    earlier = json.loads(site.submit(writes, "--json", "--launcher=node", "--hosts=gpu03").stdout)["job"]
    job = site.detach(steps.SCRIPT, *RANKS, "--env=SECRET=hush")
    assert steps.await_attempt(site, job, -1, 2) == (0, ["gpu01", "gpu02"])
    site.control.start(["sh", "-c", f"exec raybootstrap supervise {inventory} 2> supervise.log"], env=CONTROL_ENV)
    copy = second.home / f".raybootstrap/clusters/lab/jobs/{job}/log.jsonl"
    eventually(lambda: copy.exists() and copy.read_text().count("attempt 0") == 2)

    first.lose_power_in_silence()
    assert sorted(steps.await_attempt(site, job, 0, 2)[1]) == ["gpu02", "gpu03"]
    (site.shared / f"{job}.end").touch()
    # A login to the lost host would cost each command its deadline.
    survivors = ("-i", site.inventory(hosts=["gpu02", "gpu03"]))
    log = site.cli("logs", *survivors, "-f", job).stdout
    assert log.count("attempt 0 has hush") == log.count("attempt 1 has hush") == 2
    listed = site.json("jobs", *survivors)["jobs"]
    assert [(one["id"], one["state"]) for one in listed] == [(earlier, "succeeded"), (job, "succeeded")]
    assert "before the loss" in site.cli("logs", *survivors, earlier).stdout
    site.cli("fetch", *survivors, earlier, "result", cwd=HOME)
    assert [file.read_text() for file in site.control.home.rglob("result")] == ["42"]
    assert "before the loss" in site.cli("resubmit", *survivors, earlier).stdout
    steps.assert_no_overlap(site, job)
    eventually(lambda: stored_state(third, job) == "succeeded")


@pytest.mark.long
def test_a_killed_service_and_a_flapping_link_cost_nothing_and_an_ending_outlasts_a_full_home(site):
    head, worker, _ = (site.add_host() for _ in range(3))
    head.sh(f"mkdir {STATE}; mount -t tmpfs -o size=16m,uid=4242 small {STATE}")
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, *RANKS)
    assert steps.await_attempt(site, job, -1, 2) == (0, ["gpu01", "gpu02"])
    for host in (head, worker):
        host.sh(KILL_THE_SERVICE)
    for _ in range(4):
        time.sleep(3)
        worker.cut_link("ens5")
        time.sleep(8)
        worker.restore_links()
    await_steps_after_now(site, job)
    assert [attempt["cause"] for attempt in details(site, job)["attempts"]] == [None]

    head.sh(f"cat /dev/zero >{STATE}/filler 2>&1 || true")
    (site.shared / f"{job}.end").touch()
    eventually(lambda: stored_state(worker, job) == "succeeded", 120)
    eventually(lambda: not head.processes(" controller "))
    head.sh(f"{KILL_THE_SERVICE}; rm {STATE}/filler")
    eventually(lambda: details(site, job)["state"] == "succeeded")
    assert list(steps.spans(site, job)) == [0] and site.json("status")["ok"]


@pytest.mark.long
def test_a_job_that_was_stopped_while_the_head_was_down_stays_stopped_under_the_next(site):
    head, _, _ = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, *RANKS)
    steps.await_attempt(site, job, -1, 2)
    site.reboot(head)
    assert site.json("stop", job)["details"]["state"] == "stopped" and not site.processes("job.py")
    head.lose_power_in_silence()
    assert "Resumed" not in site.cli("up", "--no-check", "--min-hosts=2").stderr
    eventually(lambda: details(site, job)["state"] == "stopped", 120)
    assert list(steps.spans(site, job)) == [0]


@pytest.mark.long
def test_a_home_that_stalls_kills_nothing_and_a_dead_raylet_on_the_head_blames_no_worker(site):
    head, _ = site.add_host(), site.add_host()
    head.sh(f"truncate -s 64M /tmp/disk; mkfs.ext4 -q /tmp/disk; mkdir {STATE}; mount -o loop /tmp/disk {STATE}")
    head.sh(f"chown 4242 {STATE}")
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, *RANKS)
    steps.await_attempt(site, job, -1, 2)
    head.sh(f"fsfreeze --freeze {STATE}; sleep 35; fsfreeze --unfreeze {STATE}")
    await_steps_after_now(site, job)
    assert [attempt["cause"] for attempt in details(site, job)["attempts"]] == [None]

    head.sh("pkill -9 -f 'raylet/rayle[t] '")
    eventually(lambda: "Ray has died on the head" in details(site, job)["message"], 120)
    eventually(lambda: not site.processes("job.py"))
    assert "gpu02 was lost" not in site.cli("logs", job).stdout
    assert f"Resumed {job}" in site.cli("up", "--no-check").stderr
    assert steps.await_attempt(site, job, 0, 2) == (1, ["gpu01", "gpu02"])
    steps.assert_no_overlap(site, job)


@pytest.mark.long
def test_attempts_never_overlap_without_recover_either(site):
    _, worker, _ = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, "--max-restarts=1", "--launcher=torch", "--nodes=2")
    assert steps.await_attempt(site, job, -1, 2) == (0, ["gpu01", "gpu02"])
    worker.cut_link("ens5")
    assert sorted(steps.await_attempt(site, job, 0, 2)[1]) == ["gpu01", "gpu03"]
    await_steps_after_now(site, job, 1)
    steps.assert_no_overlap(site, job)


@pytest.mark.long
def test_down_after_the_heads_reboot_ends_every_job_and_up_brings_none_back(site):
    head, _ = site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, *RANKS)
    later = site.detach("print('later')", f"--after={job}")
    steps.await_attempt(site, job, -1, 2)
    site.reboot(head)
    site.cli("down", "--force")
    assert json.loads((head.home / ".raybootstrap/clusters/lab/last-head.json").read_text())["was_taken_down"]
    assert "Resumed" not in site.cli("up", "--no-check").stderr
    assert [details(site, each)["state"] for each in (job, later)] == ["stopped", "lost"]
    assert "again" in site.submit("print('again')").stdout
    assert "BadFrame" not in head.sh("cat /tmp/rb-*/service.log")


@pytest.mark.long
def test_ray_keeps_a_node_whose_link_flaps_for_longer_than_its_own_health_checks(site):
    _, worker, _ = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", site.inventory())
    for _ in range(9):
        time.sleep(2)
        worker.cut_link("ens5")
        time.sleep(8)
        worker.restore_links()
    assert [host["state"] for host in site.json("status")["hosts"]] == ["alive"] * 3
