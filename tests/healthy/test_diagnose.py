"""Stuck jobs, under each launcher."""

import pytest

from tests.bed.machine import PYTHON_BIN
from tests.bed.site import blame

STUCK = """
import ctypes, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
os.mkfifo("go"), print("pid", os.getpid())
def evaluate():
    print("evaluating")
    open("go").read()
if dist.get_rank() == 2:
    evaluate()
dist.all_reduce(torch.ones(3))
print("reduced")
if dist.get_rank() == 1:
    ctypes.PyDLL(None).sleep(600)
dist.barrier()
"""


def diagnose(lab, job, expect=1):
    report = lab.json("diagnose", job, expect=expect)
    return report, report["findings"][0]


def test_the_odd_rank_a_stopped_one_and_one_that_holds_the_gil(lab):
    job = lab.detach(STUCK, "--launcher", "torch", "--nodes", "3", "--diagnose-after", "0")
    lab.await_log(job, "pid", 3)
    lab.await_log(job, "evaluating")

    report, odd = diagnose(lab, job)
    assert blame(report) == {"odd-rank": ["gpu03"]} and (odd["ranks"], odd["file"], odd["line"]) == ([2], "job.py", 7)
    assert [(stack["ranks"], stack["last_collective"]) for stack in report["stacks"]] == [
        ([0, 1], "#1 gloo:all_reduce of [[3]]"),
        ([2], None),
    ]

    pid = lab.cli("logs", job, "--rank", "0").stdout.split()[-1]
    lab.hosts[0].sh(f"kill -STOP {pid}")
    report, stopped = diagnose(lab, job)
    assert blame(report) == {"rank-stopped": ["gpu01"]} and "job.py:10" in stopped["message"]
    lab.hosts[0].sh(stopped["remedy"].partition("run: ")[2])

    lab.hosts[2].write(f".raybootstrap/clusters/lab/jobs/{job}/work/go", "")
    lab.await_log(job, "reduced", 3)
    assert diagnose(lab, job)[0]["stacks"][1]["read_by"] == "py-spy"
    # As where ptrace is not allowed.
    lab.hosts[1].sh(f"mount --bind /bin/false {PYTHON_BIN}/py-spy")
    report, odd = diagnose(lab, job)
    assert (odd["ranks"], odd["line"], report["stacks"][1]["read_by"]) == ([1], 13, "signal")
    assert report["details"]["state"] == "running"
    lab.cli("stop", job, "--grace", "0")


@pytest.mark.long
def test_a_silent_mpi_job_is_diagnosed_failed_and_restarted_unattached(lab):
    script = """
        import os, time
        from mpi4py import MPI
        print("started")
        if MPI.COMM_WORLD.rank == 1 and os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0":
            time.sleep(600)
        MPI.COMM_WORLD.Barrier()
    """
    options = ["--hosts", "gpu01,gpu02", "--diagnose-after", "10", "--hang-timeout", "20", "--max-restarts", "1"]
    job = lab.detach(script, "--launcher", "mpi", *options)
    lab.await_log(job, "restart 1 of 1")

    report = lab.json("logs", "-f", job)
    notes = [line["text"] for line in report["lines"] if line["source"] == "raybootstrap"]
    assert report["details"]["state"] == "succeeded" and any("has made no progress" in note for note in notes)
    assert any(note.startswith("gpu02: Rank 1 on gpu02 is at job.py:6") and "[odd-rank]" in note for note in notes)


def test_a_rank_that_left_and_ranks_that_wait_on_a_cut_link(lab):
    script = """
        import os, time
        from raybootstrap.job import barrier
        os.mkfifo("go")
        print("started")
        open("go").read()
        if os.environ["NODE_RANK"] != "1":
            barrier("end", timeout=600)
    """
    job = lab.detach(script, "--launcher", "node", "--exclude", "gpu01")
    lab.await_log(job, "started", 3)
    lab.hosts[1].drop("ip saddr 10.78.0.4")
    try:
        report, same = diagnose(lab, job)
    finally:
        lab.hosts[1].restore_links()
    assert blame(report) == {"bad-link": ["gpu02", "gpu04"]} and "All 3 ranks are at job.py:6" in same["message"]

    for host in lab.hosts[1:]:
        host.write(f".raybootstrap/clusters/lab/jobs/{job}/work/go", "")
    assert blame(diagnose(lab, job)[0]) == {"rank-missing": ["gpu03"]}
    lab.cli("stop", job, "--grace", "0")


@pytest.mark.long
def test_ray_train_workers_around_an_excluded_host_and_a_wait_for_resources(lab):
    script = """
        import os, time, ray, ray.train
        from ray.train.collective import barrier
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        def work():
            print("at work")
            while ray.train.get_context().get_world_rank() == 1 and not os.path.exists("/opt/shared/go"):
                time.sleep(1)
            barrier()

        storage = ray.train.RunConfig(storage_path="/opt/shared/stuck")
        DataParallelTrainer(work, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=storage).fit()
        group = ray.util.placement_group([{"CPU": 1}] * 5)
        print("asking for more")
        group.wait(600)
    """
    job = lab.detach(script, "--exclude", "gpu01,gpu02")
    lab.await_log(job, "at work", 2)
    report, odd = diagnose(lab, job)
    assert (odd["code"], odd["ranks"], odd["file"], odd["line"]) == ("odd-rank", [1], "job.py", 9)
    assert {host for stack in report["stacks"] if stack["ranks"] for host in stack["hosts"]} <= {"gpu03", "gpu04"}

    (lab.shared / "go").touch()
    lab.await_log(job, "asking for more")
    _, waits = diagnose(lab, job)
    assert waits["message"] == "Ray has not placed a placement group, which needs 5 CPU."
    lab.cli("stop", job, "--grace", "0")
