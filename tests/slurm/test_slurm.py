"""`raybootstrap slurm`, under real Slurm, with no sshd."""

import json

import pytest

from tests.bed import engines, slurm
from tests.bed.machine import CHECKOUT, HOME
from tests.bed.site import Site, blame, printed

REPORTS = """
import json, os, pathlib, sys, time
print(json.dumps(dict(os.environ)))
while not pathlib.Path("go").exists():
    time.sleep(0.1)
time.sleep(600) if os.environ["RANK"] != "1" else sys.exit(7)
"""
CHECKPOINTS = """
import os, pathlib, signal, sys, time
def checkpoint(*_):
    time.sleep(7)
    print("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, checkpoint)
print("started")
time.sleep(600)
"""


@pytest.fixture(scope="module")
def lab(bed):
    with Site() as site:
        slurm.start(site)
        site.control.write("reports.py", REPORTS)
        site.control.write("checkpoints.py", CHECKPOINTS)
        yield site


@pytest.fixture(autouse=True)
def emptied(lab):
    yield
    slurm.run(lab, "scancel", "--me")


@pytest.mark.long
def test_two_allocations_share_the_nodes_and_each_ends_as_its_job_does(lab):
    line = "raybootstrap slurm --no-check --launcher torch -- python"
    shape = ["--ntasks=3", "--cpus-per-task=2", "--gpus-per-task=1"]
    first = slurm.sbatch(lab, f"{line} reports.py; echo status $?", *shape)
    second = slurm.sbatch(lab, f"{line} checkpoints.py", "--gres=gpu:1", "--cpus-per-task=2")
    slurm.await_output(lab, first, '"RANK"', 3)
    slurm.await_output(lab, second, "] started", 2)

    ranks = printed(slurm.output(lab, first))
    assert [(rank["RAYBOOTSTRAP_HOST"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks] == [
        ("gpu01", "0,1"),
        ("gpu01", "0,1"),
        ("gpu02", "0"),
    ]
    assert ranks[0]["SLURM_JOB_ID"] == first
    assert not {"SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_ID", "SLURM_NODELIST"} & ranks[0].keys()
    for job, gpus in ((first, [[0, 1], [0]]), (second, [[2], [1]])):
        status = lab.json("status", "-i", f"{HOME}/.raybootstrap/slurm/slurm-{job}.allocation", env=slurm.ENV)
        assert [[gpu["index"] for gpu in host["gpus"]] for host in status["hosts"]] == gpus
    assert [len(lab.processes(f",CPU,{cpus},")) for cpus in (4, 2)] == [1, 3]

    lab.control.write("go", "")
    slurm.await_output(lab, first, "status 7")
    slurm.run(lab, "scancel", second)
    slurm.assert_nothing_is_left(lab, first, second)
    assert slurm.output(lab, second).count("] saved") == 2, slurm.output(lab, second)


@pytest.mark.long
def test_a_cluster_that_is_held_takes_jobs_from_the_login_node_until_the_time_limit(lab):
    job = slurm.sbatch(lab, "raybootstrap slurm --no-check", "--time=30")
    slurm.await_output(lab, job, "Holding it up")
    assert [(host["state"], host["gpus"]) for host in lab.json("status", env=slurm.ENV)["hosts"]] == [("alive", [])] * 2
    assert "scancel" in lab.cli("down", expect=2, env=slurm.ENV).stderr
    command = ["--detach", "--launcher=node", f"--cwd={HOME}", "--", "python", "checkpoints.py"]
    lab.await_log(lab.json("submit", *command, env=slurm.ENV)["job"], "started", 2)

    lab.control.sh(f"SLURM_CONF={slurm.CONF} scontrol update JobId={job} EndTime=now+1")
    slurm.assert_nothing_is_left(lab, job)
    assert "DUE TO TIME LIMIT" in slurm.output(lab, job)
    logs = lab.json("logs", env=slurm.ENV)
    assert logs["details"]["state"] == "stopped" and json.dumps(logs["lines"]).count('"saved"') == 2
    assert "cluster-down" in blame(lab.json("submit", *command, expect=1, env=slurm.ENV))


def test_the_example_under_salloc_is_checked_and_trains(lab):
    assert "not inside a Slurm allocation" in lab.cli("slurm", expect=2, env=slurm.ENV).stderr
    words = ["salloc", "--nodes=2", "sh", "examples/slurm/train.sbatch", "--steps=30", f"--checkpoint={HOME}/model.pt"]
    done = lab.control.run(words, env=slurm.ENV, cwd=CHECKOUT)
    assert done.returncode == 0 and "gloo gave the right values on 2 ranks" in done.stdout, done.stdout + done.stderr
    assert "2 ranks on gloo" in done.stdout
    slurm.assert_nothing_is_left(lab)


def test_mig_slices_and_a_wrong_argument_for_srun_are_named(lab):
    lab.control.write("slices", "#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=MIG-4a1c,MIG-77e0\n", 0o755)

    def findings(srun_arg):
        words = ["salloc", "--nodes=2", "--gres=gpu:2", "raybootstrap", "slurm", "--json", f"--srun-arg={srun_arg}"]
        done = lab.control.run([*words, "--", "true"], env=slurm.ENV)
        assert done.returncode == 1, done.stdout + done.stderr
        return [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]

    [sliced] = findings(f"--task-prolog={HOME}/slices")
    assert (sliced["code"], sliced["hosts"]) == ("gpu-mig-enabled", ["gpu01", "gpu02"])
    assert "MIG-4a1c" in sliced["message"]
    [refused] = findings("--container-image=torch")
    assert "unrecognized option '--container-image=torch'" in refused["message"] and "--srun-arg" in refused["remedy"]
    slurm.assert_nothing_is_left(lab)


@pytest.mark.long
def test_with_its_finding_ignored_each_node_runs_one_process_on_its_mig_slices(lab):
    lab.control.write("slices", "#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=MIG-4a1c\n", 0o755)
    options = f"--srun-arg=--task-prolog={HOME}/slices --ignore gpu-mig-enabled --no-check --launcher torch"
    job = slurm.sbatch(lab, f"exec raybootstrap slurm {options} -- printenv CUDA_VISIBLE_DEVICES", "--gres=gpu:1")
    slurm.await_output(lab, job, "] MIG-4a1c", 2)
    slurm.assert_nothing_is_left(lab, job)


@pytest.mark.long
def test_an_image_runs_through_apptainer(lab):
    nodes = [host for host in lab.hosts if host.name.startswith("gpu")]
    [programs] = {engines.give_apptainer(node) for node in nodes}
    lab.control.write(".profile", "")
    engines.give_podman(nodes[0])
    engines.make_image(nodes[0], "localhost/train", "in-the-image")
    nodes[0].sh(f"{engines.PODMAN} save -o train.tar localhost/train; pkill catatonit", root=False)
    lab.control.write("image.yaml", json.dumps({"image": {"name": "train.tar", "mounts": engines.BORROWED}, "gpus": 0}))
    line = "raybootstrap slurm --no-check -i image.yaml --launcher node -- grep -H . /version"
    job = slurm.sbatch(lab, f"PATH=$PATH:{programs} {line}; echo exited with $?", "--nodes=2")
    slurm.await_output(lab, job, "exited with ")
    said = slurm.output(lab, job)
    assert said.count("/version:in-the-image") == 2 and "exited with 0" in said, said
    slurm.assert_nothing_is_left(lab, job)
