"""The main job on hosts whose Python, torch and Ray are not the control machine's."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.bed.machine import CHECKOUT
from tests.bed.site import blame, eventually

PRINT_VERSIONS = (
    "import platform, ray, torch; print('has', platform.python_version(), torch.__version__, ray.__version__)"
)


@pytest.mark.long
# A cluster of one host keeps to loopback, where its ranks meet in another way.
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(("python", "torch", "ray"), [("3.10", "2.4.1", "2.44"), ("3.14", "2.10.0", "2.61")])
def test_the_main_job(site, python, torch, ray, hosts):
    # Installed outside the test bed, where there are package indexes.
    place = Path(subprocess.check_output([CHECKOUT / ".ci/install-torch", python, torch, ray], text=True).strip())
    for _ in range(hosts):
        site.add_host(sees=[place]).write(".bashrc", f"PATH={place}/bin:$PATH\n")

    up = site.json("up", site.inventory(gpus=0, ignore="ray-without-token"))
    assert up["check"]["passed"] and not blame(up)

    check = site.json("check-nccl", "--max-bytes", str(1 << 20))
    assert check["passed"] and (check["backend"], check["world_size"]) == ("gloo", hosts)
    assert len({result["collective"] for result in check["results"]}) == 5

    versions = site.submit(PRINT_VERSIONS, "--launcher", "torch").stdout
    assert len(re.findall(rf"has {python}\.\d+ {torch}\S* {ray}\.\d+", versions)) == hosts

    folder = site.project({"train.py": (CHECKOUT / "examples/ddp/train.py").read_text()})
    launch = ["--launcher", "torch", "--nproc-per-node", str(2 // hosts)]
    trained = site.cli("submit", *launch, "--", "python", "train.py", cwd=folder).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", trained)]
    assert "2 ranks on gloo" in trained and losses[-1] < losses[0] / 4

    site.cli("down")
    eventually(lambda: not site.processes())
