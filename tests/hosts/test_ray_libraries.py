"""Stock Ray Train and Ray Tune in a shared `--cwd`, through a power cut."""

import os
import re

import pytest

from tests.bed.machine import HOME, UID
from tests.bed.site import SMALL_RAY, eventually

pytestmark = pytest.mark.long

TRAIN = """
import os, pathlib, tempfile, time, torch, ray.train, ray.train.torch
from ray.train import Checkpoint, CheckpointConfig, RunConfig, ScalingConfig
def train():
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(64, 64))
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), 0
    if last := ray.train.get_checkpoint():
        saved = torch.load(pathlib.Path(last.path, "model.pt"))
        model.load_state_dict(saved["model"])
        first = saved["epoch"] + 1
    print(f"starts at {first} on {os.uname().nodename}", flush=True)
    for epoch in range(first, 999 if first == 0 else first + 2):
        for _ in range(20):
            optimizer.zero_grad(), model(torch.ones(4, 64)).pow(2).mean().backward(), optimizer.step(), time.sleep(0.25)
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"model": model.state_dict(), "epoch": epoch}, pathlib.Path(folder, "model.pt"))
            is_first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({}, checkpoint=Checkpoint.from_directory(folder) if is_first else None)
        print(f"saved {epoch}", flush=True)
run = RunConfig(name="run", storage_path=os.path.abspath("out"), checkpoint_config=CheckpointConfig(num_to_keep=2))
scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
"""
TUNE = """
import os, pathlib, tempfile, time
from ray import tune
def trial(config):
    last = tune.get_checkpoint()
    saved = [int(pathlib.Path(last.path, name).read_text()) for name in ("model.pt", "optimizer.pt")] if last else [-1]
    [first] = {epoch + 1 for epoch in saved}
    print(f"starts at {first} on {os.uname().nodename}", flush=True)
    for epoch in range(first, 999 if first == 0 else first + 2):
        for _ in range(config["pace"]):
            print("training", time.time(), flush=True), time.sleep(1)
        with tempfile.TemporaryDirectory() as folder:
            for name in ("model.pt", "optimizer.pt"):
                pathlib.Path(folder, name).write_text(str(epoch).ljust(100_000))
            tune.report({"epoch": epoch}, checkpoint=tune.Checkpoint.from_directory(folder))
        print(f"saved {epoch}", flush=True)
if tune.Tuner.can_restore(path := os.path.abspath("out/run")):
    tuner = tune.Tuner.restore(path, trial, resume_errored=True)
else:
    kept = tune.CheckpointConfig(num_to_keep=2)
    run = tune.RunConfig(name="run", storage_path=os.path.abspath("out"), verbose=0, checkpoint_config=kept)
    tuner = tune.Tuner(trial, param_space={"pace": tune.grid_search([5, 7])}, run_config=run)
assert not tuner.fit().errors
"""


@pytest.mark.parametrize("script", [TRAIN, TUNE], ids=["train", "tune"])
def test_it_resumes_after_the_loss_of_a_host(site, script):
    hosts = {host.name: host for host in [site.add_host() for _ in range(3)]}
    site.cli("up", "--no-check", site.inventory(ray=SMALL_RAY))
    project = site.shared / "project"
    project.mkdir(), os.chown(project, UID, UID), (project / "job.py").write_text(script)
    options = ["--detach", "--recover", "--cwd", "/opt/shared/project"]
    job = site.json("submit", *options, "--", "python", "job.py", cwd=HOME)["job"]
    site.await_log(job, "saved 5")
    assert "checkpoint_" in eventually(lambda: site.json("jobs", job)["jobs"][0]["checkpoint"])["name"]
    used = re.findall(r"starts at 0 on (gpu0[23])", site.cli("logs", job).stdout)

    hosts[used[0]].lose_power_in_silence()

    site.await_log(job, "the job resumes from")
    log = site.cli("logs", "-f", job).stdout
    starts = re.findall(r"starts at (\d+)", log.partition("the job resumes from")[2])
    assert starts and min(map(int, starts)) >= 2 and "warning:" not in log, log


IN_ITS_RUNS_FOLDER = """
import os, sys, time, torch, ray.train, ray.train.torch
def train():
    os.makedirs("out", exist_ok=True)
    for epoch in range(99):
        time.sleep(3), torch.save({"epoch": epoch}, "out/ckpt.pt")
        ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory("out") if %s else None)
        print(f"saved {epoch}", flush=True)
run = ray.train.RunConfig(name="run", storage_path="/opt/shared/runs")
ray.train.torch.TorchTrainer(train, run_config=run).fit()
"""


@pytest.mark.parametrize("reports", [False, True])
def test_a_worker_that_saves_in_ray_trains_folder_is_warned_unless_it_reports_the_checkpoint(site, reports):
    site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory(ray=SMALL_RAY))
    (site.shared / "runs").mkdir(), os.chown(site.shared / "runs", UID, UID)
    job = site.detach(IN_ITS_RUNS_FOLDER % reports, "--recover")
    site.await_log(job, "saved 15")
    assert ("nothing of its work is protected" in site.cli("logs", job).stdout) != reports
