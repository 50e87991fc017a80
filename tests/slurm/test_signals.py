"""Slurm's signals and its preemption, on a site that signals every process and on one that signals only tasks."""

import re
import time

import pytest

from tests.bed import slurm
from tests.bed.machine import HOME
from tests.bed.site import Site, eventually, printed

# Each process notes the signals that it handles. After SIGTERM, the rank needs its loader to write a checkpoint.
TRAINS = """
import json, multiprocessing, os, pathlib, signal, subprocess, sys, time
rank, pid, heard = os.environ.get("RANK") or os.environ.get("NODE_RANK", "driver"), os.getpid(), []
def hear(number, _):
    heard.append(number)
    who = rank if os.getpid() == pid else "loader"
    with open(f"heard-{os.environ['SLURM_JOB_ID']}", "a") as file:
        print(who, signal.Signals(number).name, file=file)
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
    signal.signal(number, hear)
loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=(900,), daemon=True)
loader.start()
signal.signal(signal.SIGTERM, hear)
if rank == "driver":
    import ray
    actor = ray.remote(num_cpus=0)(type("Actor", (), {"pid": lambda self: os.getpid()})).remote()
    ray.get(actor.pid.remote())
print(json.dumps(dict(os.environ)))
print("started")
while signal.SIGTERM not in heard and not pathlib.Path(f"end-{os.environ['SLURM_JOB_ID']}").exists():
    time.sleep(0.1)
if signal.SIGTERM in heard:
    time.sleep(float(sys.argv[1]))
elif rank == "driver":
    ray.get(actor.pid.remote())
# torchrun signals each worker's whole group.
assert loader.is_alive() or "GROUP_RANK" in os.environ and "NPROC_PER_NODE" in os.environ
print("saved")
"""
TORCHRUN = (
    "torchrun --nnodes=$NNODES --node-rank=$NODE_RANK --nproc-per-node=1 --master-addr=$MASTER_ADDR "
    "--master-port=$MASTER_PORT"
)


def site_with(**settings):
    with Site() as site:
        slurm.start(site, **settings)
        site.control.write("train.py", TRAINS)
        yield site


@pytest.fixture
def signals_all(bed):
    yield from site_with()


@pytest.fixture
def signals_tasks(bed):
    """It also hides its nodes from users, and has a short KillWait."""
    yield from site_with(proctrack="pgid", private="nodes", kill_wait=10)


def heard(site, job):
    """Maps each process that handled signals to their names, in order."""
    path, by_process = site.control.home / f"heard-{job}", {}
    for line in path.read_text().splitlines() if path.exists() else []:
        who, name = line.split()
        by_process.setdefault(who, []).append(name.removeprefix("SIG"))
    return by_process


def send_each(site, job, ranks, *signals):
    """Each is a name and scancel's options. Returns what the ranks should have heard."""
    names = []
    for name, *options in signals:
        slurm.run(site, "scancel", f"--signal={name}", *options, job)
        names.append(name)
        eventually(lambda: all(len(heard(site, job).get(rank, [])) >= len(names) for rank in ranks))
        # Two of a kind within a second would count as one.
        time.sleep(2)
    return names


def await_tasks(site):
    """Slurm starts a task with no signal ignored, so one that comes before the task's first command ends it."""
    eventually(lambda: sum("/bin/sh" not in command for command in site.processes("actions.slurm.node")) == 2)


def grace_of(site, job):
    return float(re.search(r"the job has (\d+) s for a checkpoint", slurm.output(site, job))[1])


def test_where_slurm_signals_everything_only_the_ranks_hear_it_and_each_signal_once(signals_all):
    site = signals_all
    site.control.write("prolog", "#!/bin/sh\necho export FROM_PROLOG=$SLURM_SPANK_LICENCE\n", 0o755)
    arguments = f"--srun-arg --label --srun-arg=--task-prolog={HOME}/prolog --grace 1m30s"
    line = f"exec raybootstrap slurm {arguments} --no-check --launcher node -- python train.py 5"
    variables = "export SLURM_SPANK_LICENCE=granted SLURM_NETWORK=job_vni"
    job = slurm.sbatch(site, f"{variables}\n{line}", "--gpus=6", "--mem-per-gpu=500")
    await_tasks(site)
    slurm.run(site, "scancel", "--signal=USR1", job)
    slurm.run(site, "scancel", "--signal=USR2", "--batch", job)
    slurm.await_output(site, job, "] started", 2)
    assert "SIGUSR2 came, before the job began." in slurm.output(site, job)
    assert slurm.steps(site, job) == ["gpu[01-02]"]
    ranks = printed(slurm.output(site, job))
    seen = [(rank["FROM_PROLOG"], rank["SLURM_NETWORK"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks]
    assert seen == [("granted", "job_vni", "0,1,2")] * 2
    assert len(site.processes(f"--object_store_memory={int(0.3 * (1500 << 20))}")) == 2

    names = send_each(site, job, "01", ["USR1"], ["USR2", "--batch"], ["USR1", "--full"], ["USR2"])
    slurm.preempt(site)
    slurm.assert_nothing_is_left(site, job)
    assert heard(site, job) == {rank: [*names, "TERM"] for rank in "01"}
    assert slurm.output(site, job).count("] saved") == 2, slurm.output(site, job)
    assert grace_of(site, job) == 90
    assert "host-left-running" not in slurm.output(site, job)


def test_where_slurm_signals_only_tasks_the_ranks_hear_it_and_have_the_grace_of_a_preemption(signals_tasks):
    site = signals_tasks
    # A shell with a trap on EXIT catches every signal, and must still be passed over.
    site.control.write("wrapper", "#!/bin/bash\ntrap 'echo done' EXIT\npython train.py 15\n", 0o755)
    line = "exec raybootstrap slurm --no-check --launcher torch -- ./wrapper"
    job = slurm.sbatch(site, line, "--gpus=3", "--cpus-per-task=2")
    slurm.await_output(site, job, "] started", 3)
    assert "gpu-count-mismatch" not in slurm.output(site, job)

    names = send_each(site, job, "012", ["USR1"], ["USR2", "--batch"], ["INT"])
    slurm.preempt(site)
    slurm.assert_nothing_is_left(site, job)
    assert heard(site, job) == {rank: [*names, "TERM"] for rank in "012"}
    assert slurm.output(site, job).count("] saved") == 3, slurm.output(site, job)


@pytest.mark.long
def test_the_warning_before_a_time_limit_and_a_long_preemption_reach_the_workers_of_a_users_torchrun(signals_all):
    site = signals_all
    site.control.write("wrapper", f"#!/bin/sh\nexec {TORCHRUN} train.py 110\n", 0o755)
    line = "exec raybootstrap slurm --launcher node -- ./wrapper"
    job = slurm.sbatch(site, line, "--signal=USR1@1800", "--time=120")
    # Ray starts, and the check runs, under a rain of signals.
    await_tasks(site)
    while "gave the right values" not in slurm.output(site, job):
        assert not slurm.has_ended(site, job), slurm.output(site, job)
        slurm.run(site, "scancel", "--signal=USR2", job)
        time.sleep(0.5)
    slurm.await_output(site, job, "] started", 2)
    slurm.as_root(site, f"scontrol update JobId={job} TimeLimit=30")
    eventually(lambda: heard(site, job) == {rank: ["USR1"] for rank in "01"}, 120)
    send_each(site, job, "", ["USR2", "--batch"])
    eventually(lambda: heard(site, job) == {rank: ["USR1", "USR2"] for rank in "01"})

    slurm.preempt(site)
    slurm.await_output(site, job, "] saved", 2)
    slurm.assert_nothing_is_left(site, job)
    assert slurm.GRACE_TIME / 2 < grace_of(site, job) < slurm.GRACE_TIME + 60


@pytest.mark.long
@pytest.mark.parametrize(("launcher", "ranks"), [("ray", ["driver"]), ("mpi", ["0", "1"])])
def test_a_driver_and_mpi_ranks_hear_each_signal_and_succeed(signals_all, launcher, ranks):
    site = signals_all
    job = slurm.sbatch(site, f"exec raybootstrap slurm --no-check --launcher {launcher} -- python train.py 0")
    slurm.await_output(site, job, "started\n", len(ranks))
    names = send_each(site, job, ranks, ["USR1"], ["USR2", "--batch"], ["USR2"])
    site.control.write(f"end-{job}", "")
    slurm.assert_nothing_is_left(site, job)
    assert heard(site, job) == dict.fromkeys(ranks, names)
    assert "ExitCode=0:0" in slurm.run(site, "scontrol", "show", "job", job), slurm.output(site, job)


@pytest.mark.long
def test_a_job_that_is_requeued_saves_and_starts_again(signals_all):
    site = signals_all
    line = "exec raybootstrap slurm --no-check --launcher torch -- python train.py 3"
    job = slurm.sbatch(site, line, "--requeue", "--open-mode=append")
    slurm.await_output(site, job, "] started", 2)
    slurm.run(site, "scontrol", "requeue", job)
    slurm.await_output(site, job, "] saved", 2)
    eventually(lambda: slurm.run(site, "squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING", 120)
    # Slurm would wait for two minutes.
    slurm.as_root(site, f"scontrol update JobId={job} StartTime=now")
    slurm.await_output(site, job, "] started", 4)
    site.control.write(f"end-{job}", "")
    slurm.assert_nothing_is_left(site, job)
    assert slurm.output(site, job).count('"SLURM_RESTART_COUNT": "1"') == 2
    assert "ExitCode=0:0" in slurm.run(site, "scontrol", "show", "job", job), slurm.output(site, job)
