"""Jobs whose hosts come and go."""

import re

import pytest

from tests.bed.site import eventually

pytestmark = pytest.mark.long
# It deletes its only save before it writes the next, and is held between the two files of the one that is named.
SCRIPT = """
import glob, os, pathlib, shutil, time
found = sorted(glob.glob("out/*/*"))
print("found", [(os.path.basename(name), open(name).read()) for name in found], flush=True)
step = int(open(found[0]).read()) if found else 0
while True:
    for _ in range(24):
        print("training", flush=True), time.sleep(0.25)
    step += 1
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs(folder := f"out/checkpoint-{step}")
    pathlib.Path(folder, "model.pt").write_text(str(step))
    if os.path.exists("/opt/shared/hold"):
        pathlib.Path("/opt/shared/held").write_text(str(step))
        time.sleep(3600)
    pathlib.Path(folder, "optimizer.pt").write_text(str(step))
    print("saved", step, flush=True)
"""


def saves(site, job):
    return [int(step) for step in re.findall(r"saved (\d+)\n", site.cli("logs", job).stdout)]


def cut_the_next_save(site, job, host):
    (site.shared / "hold").touch()
    held = site.shared / "held"
    eventually(lambda: held.exists() and held.read_text(), 120)
    whole = str(int(held.read_text()) - 1)
    (site.shared / "hold").unlink(), held.unlink()
    host.lose_power_in_silence()
    site.await_log(job, f"found {[('model.pt', whole), ('optimizer.pt', whole)]}")
    return int(whole)


@pytest.mark.parametrize("is_shared", [False, True])
def test_each_takes_over_from_the_other(site, is_shared):
    _, first, second = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", site.inventory())
    first.sh("install -d -m 777 /opt/shared/project")
    options = ["--recover", "--lost-after=12", "--launcher=node", "--nodes=1", "--hosts=gpu02,gpu03"]
    options += ["--cwd=/opt/shared/project"] * is_shared
    job = site.json("submit", "-d", *options, "--", "python", "-c", SCRIPT, cwd=site.project({"a": ""}))["job"]
    # A host takes what was written 150 s after it last heard of the job for somebody else's.
    site.await_log(job, "saved 3")
    eventually(lambda: max(saves(site, job)) >= (28 if is_shared else 3), 400)
    cut_the_next_save(site, job, first)

    site.reboot(first)
    site.cli("up", "--no-check", site.inventory())
    latest = max(saves(site, job))
    eventually(lambda: max(saves(site, job)) >= latest + 4, 120)
    assert cut_the_next_save(site, job, second) >= latest + 4
    assert "was changed" not in site.cli("logs", job).stdout
    site.cli("stop", job)


SAVES_IN_PLACE = """
import os, pathlib, time
model = pathlib.Path("model.pt")
print("found", model.exists() and model.read_text(), flush=True)
while not model.exists() or model.read_text() != "mine":
    for _ in range(24):
        print("training", flush=True), time.sleep(0.25)
    if os.environ["RANK"] == "0":
        model.write_text("the job's")
"""


def test_a_replaced_save_reaches_new_hosts_once_its_own_is_back(site):
    hosts = {host.name: host for host in (site.add_host() for _ in range(5))}
    site.cli("up", "--no-check", site.inventory())
    options = ["--recover", "--launcher=torch", "--nodes=2", "--hosts=gpu02,gpu03,gpu04,gpu05"]
    command = ["python", "-c", SAVES_IN_PLACE]
    job = site.json("submit", "-d", *options, "--", *command, cwd=site.project({"a": ""}))["job"]
    site.await_log(job, "is copied, and would outlive")
    site.cli("stop", job)
    first, second = (hosts[name] for name in site.json("jobs", job)["jobs"][0]["hosts"])
    first.sh(f"printf mine > ~/.raybootstrap/clusters/lab/jobs/{job}/work/model.pt", root=False)
    first.cut_power(), second.cut_power()

    # It is refused for as long as Ray takes the two for alive.
    eventually(lambda: site.cli("resubmit", job, "--in-place", "-d", expect=None).returncode == 0, 240)
    [again] = {found["id"] for found in site.json("jobs")["jobs"]} - {job}
    eventually(lambda: "no other host has its newest snapshot" in site.cli("jobs", again).stdout, 120)
    site.reboot(first)
    site.cli("up", "--no-check", "--min-hosts=4", site.inventory())
    log = site.cli("logs", "-f", again).stdout
    assert log.count("found mine") == 2 and f"changed on {first.name}" in log, log
