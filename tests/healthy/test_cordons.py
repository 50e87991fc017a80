"""A person's cordon, the watchers, and `check-gpus` on CPUs."""

import pexpect
import pytest

from tests.bed.site import CONTROL_ENV, blame, eventually

WAITS = """
    import os, time
    print("started")
    while not os.path.exists("/opt/shared/uncordoned"):
        time.sleep(0.1)
"""
ON_ALL = ("--launcher", "node", "--cwd", "/tmp")


@pytest.mark.long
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


def test_a_service_that_dies_is_started_again_and_up_replaces_one_that_has_lost_its_daemon(lab):
    def service_of(host):
        return host.sh("pgrep -f ' servic[e] [0-9]*$' || true").split()

    for host in lab.hosts[:2]:
        [pid] = service_of(host)
        host.sh(f"kill -9 {pid}")
        eventually(lambda: service_of(host) not in ([], [pid]))  # noqa: B023
    eventually(lambda: not blame(lab.json("status")))

    lab.hosts[1].sh("pkill -9 -f ' keeper /tmp/rb-[0-9a-f]*$'; pkill -9 -f ' servic[e] [0-9]*$'")
    assert blame(lab.json("status")) == {"not-watched": ["gpu02"]}
    assert {host["action"] for host in lab.json("up", "--no-check", "inventories/example.yaml")["hosts"]} == {"keep"}
    assert [len(service_of(host)) for host in lab.hosts] == [1] * 4
    logs = [log.read_text() for host in lab.hosts for log in host.root.glob("tmp/rb-*/service.log")]
    assert len(logs) == 4 and "Traceback" not in "".join(logs)
