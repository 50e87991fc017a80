"""LLaMA-Factory's own Ray entry point, unchanged, across two hosts with no GPUs."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.bed.machine import CHECKOUT
from tests.bed.site import eventually

DATA = [{"instruction": f"What is {number} plus one?", "input": "", "output": str(number + 1)} for number in range(16)]
CONFIG = {
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "dataset": "sums",
    "template": "chatml",
    "cutoff_len": 64,
    "output_dir": "out",
    "max_steps": 4,
    "logging_steps": 1,
    "per_device_train_batch_size": 1,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "report_to": "none",
    "ray_num_workers": 2,
}


@pytest.mark.long
def test_its_ray_mode_trains(site):
    place = Path(subprocess.check_output([CHECKOUT / ".ci/install-llamafactory"], text=True).strip())
    for _ in range(2):
        site.add_host(sees=[place]).write(".bashrc", f"PATH={place}/bin:$PATH\n")
    # With no GPUs it asks for ten CPUs for each CPU that the cluster has at its start. So the cluster must then grow.
    head, worker = (
        {"host": name, "env": {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpus})}}
        for name, cpus in (("gpu01", 10), ("gpu02", 90))
    )
    files = {
        "config.yaml": yaml.safe_dump({**CONFIG, "model_name_or_path": str(place / "model")}),
        "data/sums.json": json.dumps(DATA),
        "data/dataset_info.json": json.dumps({"sums": {"file_name": "sums.json"}}),
    }
    folder = site.project(files)
    site.cli("up", "--no-check", site.inventory(hosts=[head], gpus=0, interface="ens5"))
    line = ["--env", "USE_RAY=1", "--env", "OMP_NUM_THREADS=1", "--", "llamafactory-cli", "train", "config.yaml"]
    job = site.json("submit", "--detach", *line, cwd=folder)["job"]

    def waits_or_has_ended():
        (shown,) = site.json("jobs", job)["jobs"]
        return shown["unplaced"] or shown["ended"]

    assert eventually(waits_or_has_ended, 300) == ["a placement group, which needs 100 CPU"], site.cli("logs").stdout
    site.cli("up", "--no-check", site.inventory(hosts=[head, worker], gpus=0, interface="ens5"))

    log = site.cli("logs", "-f", job).stdout

    assert site.json("jobs", job)["jobs"][0]["state"] == "succeeded", log
    assert all(f"Process rank: {rank}, world size: 2" in log for rank in (0, 1)) and "ip=10.78.0.2" in log
    site.cli("fetch", job, "out/trainer_state.json", cwd=folder)
    state = site.control.home / Path(folder).name / "trainer_state.json"
    assert json.loads(state.read_text())["global_step"] == 4
