"""Unmodified scripts resume on hosts that share no storage, after rank 0's host has lost power."""

from tests.bed.machine import CHECKOUT
from tests.bed.site import eventually
from tests.healthy.test_files import wheel

# Runs a script, and holds its first attempt just before a file whose name ends so is opened or renamed.
HOLD = """
import os, runpy, sys, time
def hold(event, arguments):
    if event in ("open", "os.rename") and str(arguments[0]).endswith(ending):
        open(f"/opt/shared/held-{os.environ['RAYBOOTSTRAP_JOB']}", "w").close()
        time.sleep(600)
_, ending, *sys.argv = sys.argv
if os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0":
    sys.addaudithook(hold)
import extra
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_trainer_and_a_sharded_save_outlive_rank_0s_host(site):
    _, first, *_ = (site.add_host() for _ in range(4))
    site.cli("up", "--no-check", site.inventory())
    files = {path.name: path.read_text() for path in (CHECKOUT / "examples/checkpoints").glob("*.py")}
    folder = site.project({**files, "hold.py": HOLD})
    options = ["-d", "--recover", "--env=OMP_NUM_THREADS=1", "--checkpoints=out", "--with", wheel(site, "extra", "1.0")]
    options += ["--launcher=torch", "--nodes=2", "--hosts=gpu02,gpu03,gpu04", "--", "python", "hold.py"]
    # One is in the middle of its third save, and the other of its second.
    trainer = site.json("submit", *options, "60/trainer_state.json", "with_trainer.py", "--steps=60", cwd=folder)["job"]
    sharded = site.json("submit", *options, "40/.metadata.tmp", "sharded.py", "--steps=60", cwd=folder)["job"]
    eventually(lambda: len(list(site.shared.glob("held-*"))) == 2, 300)
    site.await_log(trainer, "checkpoint-40 is copied")
    site.await_log(sharded, "step-20 is copied")

    first.lose_power_in_silence()

    log = site.cli("logs", "-f", sharded).stdout
    assert "step-40 is set aside: gpu02 was lost" in log and "the job falls back to step-20" in log
    assert "[rank 0 gpu04] resuming from step 20" in log and "[rank 1 gpu03] resuming from step 20" in log
    assert log.count("the weights sum to") == 2 and log.count(" is set aside") == 1
    log = site.cli("logs", "-f", trainer).stdout
    assert log.count("resuming from out/checkpoint-40") == 2 and "the job falls back to checkpoint-40" in log
    assert [job["state"] for job in site.json("jobs")["jobs"]] == ["succeeded"] * 2
    assert list(site.hosts[2].home.glob(f".raybootstrap/clusters/lab/jobs/{sharded}/set-aside/*/step-40/*.distcp"))
    assert not list(site.hosts[2].home.glob(".raybootstrap/clusters/lab/jobs/*/copies/*/*@*"))

    on_two = ["--launcher=node", "--hosts=gpu03,gpu04", "--max-restarts=1"]
    site.reboot(first)
    assert "need no copies" in site.submit("", *on_two, "--checkpoints=/opt/shared/out").stdout
    assert "checkpoints-local" not in site.submit("", *on_two).stderr
    site.hosts[3].sh("umount /opt/shared")
    assert "checkpoints-local" in site.submit("", *on_two).stderr
