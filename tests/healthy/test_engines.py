"""The examples, on the real engines."""

import ast
import os
import re

import pytest

from raybootstrap.onhost.system.limits import thread_share
from tests.bed.site import eventually, printed

TWO = ["--hosts", "gpu01,gpu03"]


def example(lab, *words):
    return lab.cli("submit", *words).stdout


def loss(output, pattern):
    return float(re.search(pattern + r" (\d+\.\d+)", output)[1])


def assert_sharded(output, ranks):
    reports = re.findall(r"rank (\d) holds (\d+) of (\d+) parameters; loss (\S+) -> (\S+)", output)
    assert sorted(int(report[0]) for report in reports) == list(range(ranks))
    for _, held, whole, first, last in reports:
        assert abs(int(held) / int(whole) - 1 / ranks) < 0.01 and float(last) < float(first) / 3


@pytest.mark.long
def test_a_stock_torch_trainer_with_checkpoints(lab):
    output = example(
        lab, "--", "python", "examples/ray_train/train.py", "--storage", "/opt/shared/runs", "--workers", "3"
    )
    assert len(set(re.findall(r"ip=(10\.78\.0\.\d), pid=\d+\) world_rank", output))) > 1
    assert loss(output, "final loss") < 0.1
    assert len(list(lab.shared.glob("runs/*/checkpoint_*/model.pt"))) == 2


@pytest.mark.long
def test_accelerate_under_torch(lab):
    output = example(lab, "--launcher", "torch", *TWO, "--", "python", "examples/frameworks/with_accelerate.py")
    assert loss(output, "2 processes, loss") < 0.01


@pytest.mark.long
def test_lightning_under_torch(lab):
    output = example(lab, "--launcher", "torch", *TWO, "--", "python", "examples/frameworks/with_lightning.py")
    assert loss(output, "2 processes, loss") < 0.01


@pytest.mark.long
def test_torchrun_under_node_with_a_barrier_among_its_ranks(lab):
    command = ["sh", "examples/frameworks/torchrun.sh", "examples/barrier/prepare_data.py"]
    output = example(lab, "--launcher", "node", "--nproc-per-node", "2", *TWO, "--", *command)
    lines = re.findall(r"seed \d+ on (?:gpu\d\d ?){4}", output)
    assert len(lines) == 4 and len(set(lines)) == 1 and lines[0].endswith("gpu01 gpu01 gpu03 gpu03")


@pytest.mark.long
def test_the_ddp_example_resumes_after_a_rank_is_killed(lab):
    options = ["--launcher", "torch", "--max-restarts", "1", *TWO]
    job = lab.json("submit", "-d", *options, "--", "python", "examples/ddp/train.py", "--steps", "100000")["job"]
    lab.await_log(job, "step 50 ")
    lab.hosts[2].sh("pkill -9 -f 'ddp/train[.]py'")
    lab.await_log(job, "from step", 2)
    lab.cli("stop", job)

    output = lab.cli("logs", job).stdout
    assert "rank 1 on gpu03 was killed by SIGKILL; restart 1 of 1" in output
    assert int(re.findall(r"from step (\d+)", output)[1]) >= 50 and "killing" not in output.partition("restart 1")[2]


@pytest.mark.long
def test_deepspeed_zero3_under_torch_and_in_actors(lab):
    shipped = ["--working-dir", "examples/deepspeed"]
    assert_sharded(example(lab, *shipped, "--launcher", "torch", *TWO, "--", "python", "zero3.py"), 2)
    assert_sharded(example(lab, *shipped, "--", "python", "in_actors.py", "--nodes", "2"), 2)


def test_mpi_exchange_without_ssh_between_hosts(lab):
    assert lab.hosts[0].run(["ssh", "-o", "BatchMode=yes", "10.78.0.2", "true"]).returncode == 255
    output = example(lab, "--launcher", "mpi", "--", "python", "examples/mpi/exchange.py")
    expected = [f"[rank {n} gpu0{n + 1}] rank {n} got the right 2048 embeddings from 4 shards" for n in range(4)]
    # On a busy machine, mpiexec may warn of a race of its own.
    assert sorted(line for line in output.splitlines() if "setpgid" not in line) == expected


def test_mpi_from_a_driver(lab):
    output = example(lab, "--", "python", "examples/mpi/from_driver.py")
    assert output.count("got the right 2048 embeddings") == 4 and "the driver goes on" in output


@pytest.mark.long
def test_the_exchange_on_gloo_in_a_worker_group(lab):
    output = example(lab, "--working-dir", "examples/mpi", "--", "python", "exchange_on_gloo.py")
    assert output.count("got the right 2048 embeddings") == 4


def test_an_mpi_rank_starts_as_it_would_under_a_plain_mpiexec(lab):
    ranks = printed(
        example(lab, "--launcher", "mpi", "--hosts", "gpu[01-02]", "--", "python", "examples/speed/what_a_rank_gets.py")
    )
    machine = {"cpus": len(os.sched_getaffinity(0)), "threads": str(thread_share(1)), "all_open_files_allowed": True}
    assert ranks == [{"niceness": 0, "blocked_signals": [], "modules_of_the_launcher": [], **machine}] * 2


@pytest.mark.long
def test_a_worker_alone_on_its_host_gets_all_its_cores(lab):
    script = """
        import os, signal
        from raybootstrap.job import WorkerGroup

        class Probe:
            def look(self):
                return os.environ["OMP_NUM_THREADS"], os.nice(0), signal.pthread_sigmask(0, [])

        print(WorkerGroup(Probe, nodes=1).call("look"))
    """
    assert f"[('{thread_share(1)}', 0, set())]" in lab.submit(script).stdout


def test_mpi_ranks_use_the_chosen_network_and_an_abort_is_blamed(lab):
    script = """
        import json, os, time
        from mpi4py import MPI
        from raybootstrap.job import all_gather, barrier
        world = MPI.COMM_WORLD
        world.alltoall([b"x" * 100000] * world.size)
        sockets = os.popen(f"ss -Htnp | grep pid={os.getpid()},").read()
        seen = {"ranks": all_gather(world.rank), "cpus": len(os.sched_getaffinity(0)), "slow": "10.77." in sockets}
        print(json.dumps({**seen, "threads": os.environ["OMP_NUM_THREADS"]}))
        barrier()
        world.Abort(5) if world.rank == 3 else time.sleep(600)
    """
    done = lab.submit(script, "--launcher", "mpi", "--nproc-per-node", "2", *TWO, expect=5)
    expected = {"ranks": [0, 1, 2, 3], "cpus": len(os.sched_getaffinity(0)), "slow": False}
    assert printed(done.stdout) == [{**expected, "threads": str(thread_share(2))}] * 4
    assert "rank 3 on gpu03 exited with status 5" in done.stderr
    assert not lab.processes("job.py") and not lab.processes("prte") and not lab.processes("mpi_relay")


def test_a_barrier_names_who_did_not_arrive(lab):
    script = """
        import json, os, sys
        from raybootstrap.job import BarrierTimeout, barrier, broadcast
        for number in range(200):
            assert broadcast((number, os.environ["RANK"]), number % 4) == (number, str(number % 4))
        if os.environ["RANK"] != "2":
            try:
                barrier("saved", timeout=1)
            except BarrierTimeout as timeout:
                print(json.dumps({"text": str(timeout), "heavy": "torch" in sys.modules or "ray" in sys.modules}))
    """
    done = lab.submit(script, "--launcher", "torch", "--nproc-per-node", "2", *TWO)
    text = "barrier 'saved' (call 1) timed out. These did not arrive: rank 2 on gpu03"
    assert printed(done.stdout) == [{"text": text, "heavy": False}] * 3


@pytest.mark.long
def test_a_barrier_in_ray_train_workers(lab):
    script = """
        import socket, ray.train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from raybootstrap.job import BarrierTimeout, all_gather, barrier

        def work():
            hosts = all_gather(socket.gethostname())
            if ray.train.get_context().get_world_rank() == 0:
                try:
                    barrier("alone", timeout=1)
                except BarrierTimeout as timeout:
                    open("/opt/shared/barrier", "w").write(repr([hosts, timeout.missing]))

        scaling = ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
        storage = ray.train.RunConfig(storage_path="/opt/shared/b")
        DataParallelTrainer(work, scaling_config=scaling, run_config=storage).fit()
    """
    lab.submit(script)
    hosts, missing = ast.literal_eval((lab.shared / "barrier").read_text())
    assert hosts[0] != hosts[1] and missing == {hosts[1]: [1]}


@pytest.mark.long
def test_mpi_among_actors_in_two_groups_and_a_ranks_death(lab):
    output = example(lab, "--working-dir", "examples/mpi", "--", "python", "in_actors.py")
    assert output.count("got the right 2048 embeddings") == 8
    script = """
        import os, time
        from raybootstrap.job import WorkerFailed, WorkerGroup

        class Member:
            def total(self, dies=None):
                from mpi4py import MPI
                if MPI.COMM_WORLD.rank == dies:
                    os.kill(os.getpid(), 9)
                return MPI.COMM_WORLD.allreduce(int(os.environ["RANK"]) + 1)

        three = WorkerGroup(Member, hosts=["gpu01", "gpu02", "gpu03"], mpi=True)
        two = WorkerGroup(Member, hosts=["gpu02"], workers_per_host=2, mpi=True)
        print(three.call("total"), two.call("total"))
        try:
            three.call("total", dies=2)
        except WorkerFailed as failure:
            print("blamed", failure.rank, failure.host)
        three.shutdown()
        print("still", two.call("total"))
    """
    output = lab.submit(script).stdout
    assert all(words in output for words in ("[6, 6, 6] [3, 3]", "blamed 2 gpu03", "still [3, 3]")), output
    eventually(lambda: not lab.processes("prte") and not lab.processes("mpi_relay"))
