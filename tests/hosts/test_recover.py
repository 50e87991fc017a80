"""Jobs that outlive a lost host or head, with nobody's help."""

import json
import time

import pytest

from tests.bed import steps
from tests.bed.site import CONTROL_ENV, eventually

RECOVER = ("--recover", "--lost-after=12", "--env=SECRET=hush", "--notify=cat >> /opt/shared/news || cat >> ~/news")


def news(site, folder=None):
    path = (folder or site.shared) / "news"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def causes(site, job):
    return [one["cause"] for one in site.json("jobs", job)["jobs"][0]["attempts"]]


def test_a_spare_a_reboot_with_no_spare_and_a_long_cut(site):
    head, second, third, _ = (site.add_host() for _ in range(4))
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, *RECOVER, "--launcher=torch", "--nodes=3")
    assert steps.await_attempt(site, job, -1, 3) == (0, ["gpu01", "gpu02", "gpu03"])

    second.lose_power_in_silence()
    assert steps.await_attempt(site, job, 0, 3) == (1, ["gpu01", "gpu04", "gpu03"])
    assert list(site.cordons()) == ["gpu02"]

    third.cut_link("enp65s0f0")
    eventually(lambda: any("gpu[02-03]" in one["text"] for one in news(site) if one["event"] == "waiting"))
    eventually(lambda: not third.processes("job.py"))
    site.reboot(second)
    site.cli("up", "--no-check", "--min-hosts=3", site.inventory())
    assert steps.await_attempt(site, job, 1, 3) == (2, ["gpu01", "gpu04", "gpu02"])
    assert list(site.cordons()) == ["gpu03"]

    head.sh("pkill -9 -f ' controlle[r] '")
    assert steps.await_attempt(site, job, 2, 3)[0] == 3
    (site.shared / f"{job}.end").touch()
    log = site.cli("logs", "-f", job).stdout
    assert "gpu02 has passed its test" in log and "[rank 2 gpu02] attempt 2 has hush" in log
    assert causes(site, job) == ["hardware", "hardware", "unknown", None]
    assert "Cause: hardware. gpu02 was lost." in site.cli("jobs", job).stdout
    eventually(lambda: news(site)[-1]["event"] == "succeeded")
    assert {one["event"] for one in news(site)} == {"restarted", "cordoned", "waiting", "succeeded"}
    steps.assert_no_overlap(site, job)
    eventually(lambda: not [file for file in head.home.rglob("*.json") if "hush" in file.read_text()])


@pytest.mark.long
def test_a_short_cut_costs_nothing_a_host_rejoins_by_itself_and_up_resumes_after_the_heads_reboot(site):
    head, worker = site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(steps.SCRIPT, "--recover", "--launcher=mpi")
    steps.await_attempt(site, job, -1, 2)
    worker.sh("nft 'table inet cut { chain in { type filter hook input priority 0; iifname ens5 drop; }; }'; sleep 10")
    worker.restore_links()
    eventually(lambda: (span := steps.spans(site, job)[0][1])[2] - span[1] > 25)
    assert causes(site, job) == [None]

    worker.cut_link("ens5")
    eventually(lambda: time.sleep(5) or site.json("status", expect=None)["hosts"][1]["state"] == "dead", 240)
    worker.restore_links()
    assert steps.await_attempt(site, job, 0, 2) == (1, ["gpu01", "gpu02"]) and not site.cordons()

    site.reboot(head)
    assert f"Resumed {job}" in site.cli("up", "--no-check", site.inventory()).stderr
    assert steps.await_attempt(site, job, 1, 2) == (2, ["gpu01", "gpu02"])
    steps.assert_no_overlap(site, job)
    site.cli("down", "--force")
    eventually(lambda: not site.processes())


@pytest.mark.long
def test_supervise_replaces_a_head_that_is_cut_off_and_then_one_that_is_lost_for_good(site):
    first, second, _ = (site.add_host() for _ in range(3))
    inventory = site.inventory()
    for number in range(2):
        site.control.start(
            ["sh", "-c", f"exec raybootstrap supervise {inventory} 2> supervise{number}.log"], env=CONTROL_ENV
        )
    eventually(
        lambda: any("3 hosts are up" in log.read_text() for log in site.control.home.glob("supervise*.log")), 240
    )
    # Hosts are started while these run, which on two cores can stall them for longer than RECOVER allows.
    driver = site.detach(steps.SCRIPT, *RECOVER, "--lost-after=20")
    ranks = site.detach(steps.SCRIPT, *RECOVER, "--lost-after=20", "--launcher=torch", "--nodes=2")
    before, _ = steps.await_attempt(site, ranks, -1, 2)
    assert steps.await_attempt(site, driver, -1, 1) == (0, ["gpu01"])

    first.drop("iifname != lo")
    attempt, hosts = steps.await_attempt(site, ranks, before, 2)
    assert sorted(hosts) == ["gpu02", "gpu03"] and steps.await_attempt(site, driver, 0, 1)[1] == ["gpu02"]
    site.control.sh("pkill -9 -o -f 'raybootstrap supervis[e]'")
    first.restore_links()
    assert [host["name"] for host in site.json("status", expect=None)["hosts"] if host["is_head"]] == ["gpu02"]
    eventually(lambda: site.json("status", expect=None)["ok"], 240)
    eventually(lambda: list(first.root.glob(f"tmp/rb-*/jobs/{ranks}/staged.json")), 240)
    logs = list(site.control.home.glob("supervise*.log"))
    eventually(lambda: any(log.read_text().endswith("3 hosts are up.\n") for log in logs), 240)
    assert max(steps.spans(site, ranks)) == attempt and not first.processes("gcs_server/gcs_server")

    site.cli("stop", driver)
    following = site.start_cli("logs", "-f", ranks)
    eventually(lambda: "hush" in following.stdout.readline())
    second.lose_power_in_silence()
    attempt, hosts = steps.await_attempt(site, ranks, attempt, 2)
    assert sorted(hosts) == ["gpu01", "gpu03"]
    (site.shared / f"{ranks}.end").touch()
    assert f"gpu01] attempt {attempt} has hush" in following.communicate(timeout=400)[0]
    assert [(job["id"], job["state"]) for job in site.json("jobs")["jobs"]] == [
        (driver, "stopped"),
        (ranks, "succeeded"),
    ]
    # A job's line may be a colleague's, so it runs on a host and not beside `supervise`.
    assert [one["hosts"] for one in news(site) if one["event"] == "head-lost"][-1] == ["gpu02"]
    assert not news(site, site.control.home)
    for job in (ranks, driver):
        steps.assert_no_overlap(site, job)
