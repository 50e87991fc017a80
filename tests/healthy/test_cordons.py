"""A person's cordon, the watchers, and `check-gpus` on CPUs."""

import json

import pexpect

from tests.bed.site import CONTROL_ENV, blame, eventually

WAITS = """
    import os, time
    print("started")
    while not os.path.exists("/opt/shared/uncordoned"):
        time.sleep(0.1)
"""
ON_ALL = ("--launcher", "node", "--cwd", "/tmp")


def test_a_persons_cordon_leaves_running_work_alone_and_only_they_lift_it(lab):
    job = lab.detach(WAITS, "--launcher", "node")
    lab.await_log(job, "started", 4)
    assert "gpu09 is not in the inventory" in lab.cli("cordon", "gpu09", expect=2).stderr
    try:
        assert lab.json("cordon", "gpu[03-04]", "--reason", "new <cable>")["hosts"][0]["cordoned"] == "new <cable>"
        report = lab.json("submit", *ON_ALL, "--", "true")
        assert (report["details"]["hosts"], blame(report)) == (
            ["gpu01", "gpu02"],
            {"host-cordoned": ["gpu03", "gpu04"]},
        )
        assert "job-cannot-fit" in blame(lab.json("submit", *ON_ALL, "--hosts", "gpu03", "--", "true", expect=1))

        report = lab.json("check-gpus", "--device", "cpu", "--seconds", "1", "--hosts", "gpu[02-03]")
        assert report["passed"] and not blame(report) and "gpus-not-tested" in str(report["findings"])
        assert [[gpu["name"] for gpu in host["gpus"]] for host in report["hosts"]] == [["CPU"], ["CPU"]]

        words = lab.control.command(["raybootstrap", "status", "--watch"], env={**CONTROL_ENV, "TERM": "xterm"})
        terminal = pexpect.spawn(words[0], words[1:], timeout=90, encoding="utf-8")
        terminal.expect(f"4 of 4 hosts up, 2 cordoned, 1 job.*{job} running.*new <cable>")
        terminal.sendintr()
        terminal.read()
        terminal.close()
    finally:
        lab.cli("uncordon", "gpu03", "gpu04")
        (lab.shared / "uncordoned").touch()
    assert not lab.cordons() and lab.json("logs", "-f", job)["details"]["state"] == "succeeded"


def test_a_watcher_that_has_died_is_missed_and_up_replaces_it(lab):
    assert len(lab.processes(" watcher")) == 4
    [record] = lab.hosts[1].root.glob("tmp/rb-*/health/watcher.json")
    lab.hosts[1].sh(f"kill -9 {json.loads(record.read_text())['pid']}")
    eventually(lambda: len(lab.processes(" watcher")) == 3)
    assert blame(lab.json("status")) == {"not-watched": ["gpu02"]}
    assert {host["action"] for host in lab.json("up", "--no-check", "inventories/example.yaml")["hosts"]} == {"keep"}
    assert len(lab.processes(" watcher")) == 4
    assert not [
        log.read_text() for host in lab.hosts for log in host.root.glob("tmp/rb-*/health/*.log") if log.stat().st_size
    ]
