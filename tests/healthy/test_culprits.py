"""check-nccl finds what was broken after `up`, on real gloo."""

import re

import pytest

from tests.bed import faults
from tests.bed.machine import HOME
from tests.bed.site import blame, eventually


@pytest.fixture
def check(lab):
    def run(*options, expect=1):
        report = lab.json("check-nccl", "--backend", "gloo", *options, expect=expect)
        eventually(lambda: not lab.processes("trial_"))
        return report

    yield run
    for host in lab.hosts:
        host.restore_links()
        host.sh(f"tc qdisc del dev {host.fast_nic} root || true")


def said(report, code):
    return next(finding["message"] for finding in report["findings"] if finding["code"] == code)


@pytest.mark.long
def test_a_host_that_sends_wrong_values_is_told_from_those_that_get_them(lab, check):
    report = check(faults.misbehave(lab.hosts[2], faults.SENDS_WRONG_VALUES))
    assert blame(report) == {"collective-wrong-values": ["gpu03"], "bad-host": ["gpu03"]}
    assert "4 of 4 ranks got wrong values" in said(report, "collective-wrong-values")


def test_a_rank_that_skips_a_collective(lab, check):
    blamed = blame(check(faults.misbehave(lab.hosts[1], faults.SKIPS)))
    assert "bad-host" in blamed and all(hosts == ["gpu02"] for hosts in blamed.values())


def test_a_stopped_rank(lab, check):
    assert blame(check(faults.misbehave(lab.hosts[3], faults.IS_STOPPED))) == {"rank-stopped": ["gpu04"]}


def test_a_hung_import_meets_its_deadline(lab, check):
    report = check(
        faults.plant(lab.hosts[1], "import time; time.sleep(600)", "torch.py"), "--hosts=gpu02", "--import-timeout=1"
    )
    assert blame(report) == {"collective-timeout": ["gpu02"]} and "still in import" in said(
        report, "collective-timeout"
    )


def test_a_torch_that_cannot_be_imported_is_quoted(lab, check):
    broken = faults.plant(lab.hosts[1], "raise ImportError('libcudnn.so.9: cannot open it')", "torch.py")
    report = check(broken, "--hosts=gpu02")
    assert blame(report) == {"collective-failed": ["gpu02"]} and "libcudnn.so.9" in said(report, "collective-failed")


def test_a_hung_collective_meets_its_deadline(lab, check):
    report = check(faults.misbehave(lab.hosts[1], faults.HANGS), "--hosts=gpu02", "--collective-timeout=2")
    assert "ran out of time, with rank 0 still in reduce_scatter of 4096 bytes" in said(report, "collective-timeout")


def test_a_pair_that_was_cut(lab, check):
    lab.hosts[1].drop("ip saddr 10.78.0.4")
    assert blame(check()) == {"bad-link": ["gpu02", "gpu04"]}
    assert blame(check("--hosts", "gpu02,gpu03,gpu04")) == {"bad-link": ["gpu02", "gpu04"]}


@pytest.mark.long
def test_a_link_that_passes_a_greeting_and_stalls_a_collective(lab, check):
    lab.hosts[1].drop("ip saddr 10.78.0.3 ct bytes > 100000")
    report = check()
    assert blame(report) == {"collective-timeout": ["gpu02", "gpu03"], "bad-link": ["gpu02", "gpu03"]}
    assert "fail together, though each passes with others" in said(report, "bad-link")


@pytest.mark.long
def test_a_slow_host_is_named_in_the_matrix_and_the_report(lab, check):
    for host in lab.hosts:
        host.slow_link(host.fast_nic, 200)
    lab.hosts[2].slow_link("enp65s0f0", 20)
    done = lab.cli("check-nccl", "--backend", "gloo", "--pairs", "--budget", "2", "--min-busbw", "0.1", expect=1)
    blamed = {"slow-host": ["gpu03"], "busbw-too-low": ["gpu03"]}
    assert re.findall(r"^[!✗] (\S+): .*\n.*\[(.*)\]", done.stderr, re.MULTILINE) == [("gpu03", code) for code in blamed]
    rows = [line.split()[2:] for line in done.stdout.splitlines() if re.match(r"\d gpu", line)]
    assert len(rows) == 4 and float(rows[0][1]) > 2 * float(rows[0][2])

    report = lab.json("report", "-o", f"{HOME}/report.html")
    page = (lab.control.home / "report.html").read_text()
    assert blame(report) == blamed and len(re.findall(r'hsl\(8 [^"]*" title="[^"]*gpu03', page)) == 6
