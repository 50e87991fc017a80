"""Hosts that have only Debian's python3, and no internet."""

import os
import subprocess

import pytest

from tests.bed.machine import CHECKOUT, PYTHON_BIN
from tests.bed.site import blame, eventually

# The oldest that is supported. It has no tokens.
OLDEST_RAY = "2.44.0"
WHEELS = CHECKOUT / ".venv/wheelhouse"
PACKAGES = [f"ray=={OLDEST_RAY}", "numpy", "torch==2.13.0"]


@pytest.fixture
def wheels(bed, tmp_path):
    """Filled outside the test bed, where there is a package index."""
    version = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).split()[1]
    (tmp_path / "lab.yaml").write_text(f"hosts: [a]\nruntime: {{packages: {PACKAGES}, wheelhouse: '{WHEELS}'}}")
    subprocess.run(
        [PYTHON_BIN / "raybootstrap", "wheelhouse", "lab.yaml", "--python", version],
        cwd=tmp_path,
        check=True,
        env={**os.environ, "HOME": str(tmp_path)},
    )
    return WHEELS


@pytest.mark.long
def test_the_main_job_on_a_runtime_with_the_oldest_ray(site, wheels):
    for host in (site.add_host(), site.add_host()):
        host.write(".bashrc", "")
    [finding] = site.json("plan", site.inventory(), expect=1)["findings"]
    assert finding["code"] == "ray-missing" and "\nruntime:\n  packages:" in finding["remedy"]

    def runtimes():
        return [list(host.home.glob(".raybootstrap/runtimes/[!.]*/bin")) for host in site.hosts]

    inventory = site.inventory(
        gpus=0, ignore="ray-without-token", runtime={"packages": PACKAGES, "wheelhouse": str(wheels)}
    )
    assert site.json("plan", inventory)["builds_runtime"] == ["gpu01", "gpu02"]
    cut_short = site.start_cli("up", inventory)
    eventually(lambda: site.processes("pip sync"), 300)
    site.control.sh("pkill -9 -f 'raybootstra[p] up'")
    cut_short.wait()
    eventually(lambda: not site.processes())
    assert runtimes() == [[], []]

    report = site.json("up", inventory)
    assert report["check"]["passed"] and not blame(report)
    assert "ray-without-token" in {finding["code"] for finding in report["findings"]}
    assert {(host["python"], host["versions"]["ray"]) for host in report["hosts"]} == {
        (report["hosts"][0]["python"], OLDEST_RAY)
    }
    assert (
        "2 ranks on gloo" in site.cli("submit", "--launcher", "torch", "--", "python", "examples/ddp/train.py").stdout
    )
    again = site.json("up", "--no-check")
    assert (again["builds_runtime"], [host["action"] for host in again["hosts"]]) == ([], ["keep", "keep"])
    site.cli("down")
    eventually(lambda: not site.processes())
    assert not [path for host in site.hosts for path in host.home.glob(".raybootstrap/runtimes/[.w]*")]
