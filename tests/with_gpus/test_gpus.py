"""Reserving and showing GPUs. Nothing here runs CUDA."""

import json

import pytest

from tests.bed.site import blame, eventually, printed

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
HOLD = f"{SHOW}; import time; time.sleep(600)"


def columns(ranks, *names):
    return [tuple(rank.get(name) for name in names) for rank in ranks]


def test_a_failed_check_leaves_the_cluster_up(lab):
    assert blame(lab.up_report) == {"torch-without-cuda": ["gpu02", "gpu03"]}
    assert [(host["state"], len(host["gpus"])) for host in lab.json("status")["hosts"]] == [
        ("alive", 0),
        ("alive", 4),
        ("alive", 2),
    ]


def test_gloo_runs_one_rank_per_gpu_and_does_not_verify_nccl(lab):
    report = lab.json("check-nccl", "--backend", "gloo", "--hosts", "gpu03", "--max-bytes", "4096")
    assert (report["world_size"], report["passed"], report["nccl_verified"]) == (2, True, False)


def test_gpus_that_a_stranger_uses_are_not_disturbed(lab):
    lab.hosts[2].give_gpus(2, apps=[{"gpu": 1, "pid": 77, "process_name": "python", "used_gpu_memory": "9000 MiB"}])
    try:
        assert blame(lab.json("check-nccl", "--backend", "gloo", expect=1)) == {"gpus-in-use": ["gpu03"]}
        skipped = lab.json("up", "--backend", "gloo")
    finally:
        lab.hosts[2].give_gpus(2)
    assert blame(skipped) == {"check-skipped": ["gpu03"]}
    assert "GPU 1 (python, pid 77, 9000 MiB)" in skipped["findings"][0]["message"]


def test_each_rank_sees_all_the_jobs_gpus_on_its_host(lab):
    ranks = printed(lab.submit(SHOW, "--launcher", "torch").stdout)
    assert columns(ranks, "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR") == [
        *(("6", str(local), "4", "0,1,2,3", "10.78.0.2") for local in range(4)),
        *(("6", str(local), "2", "0,1", "10.78.0.2") for local in range(2)),
    ]


def test_node_runs_once_per_host_with_all_its_gpus(lab):
    ranks = printed(lab.submit(SHOW, "--launcher", "node", "--env", "OMP_NUM_THREADS=9").stdout)
    names = ("NODE_RANK", "NNODES", "NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES", "RANK", "OMP_NUM_THREADS")
    assert columns(ranks, *names) == [("0", "2", "4", "0,1,2,3", None, "9"), ("1", "2", "2", "0,1", None, "9")]


def test_a_job_that_can_never_fit_is_refused_with_the_numbers(lab):
    [finding] = lab.json("submit", "--launcher", "torch", "--nproc-per-node", "3", "--", "true", expect=1)["findings"]
    assert finding["message"] == "The job needs 2 hosts with 3 GPUs each, and 1 can take it; gpu03 has only 2 GPUs."


def test_jobs_share_neither_gpus_nor_ports_and_one_that_waits_says_why(lab):
    first = lab.detach(HOLD, "--launcher", "torch", "--nodes", "1", "--nproc-per-node", "2")
    lab.await_log(first, "MASTER_PORT", 2)
    second = lab.detach(HOLD, "--launcher", "mpi", "--nodes", "1", "--nproc-per-node", "2")
    lab.await_log(second, "MASTER_PORT", 2)
    one, other = (printed(lab.cli("logs", job).stdout)[0] for job in (first, second))
    assert one["MASTER_ADDR"] == other["MASTER_ADDR"] and one["MASTER_PORT"] != other["MASTER_PORT"]
    assert sorted(f"{one['CUDA_VISIBLE_DEVICES']},{other['CUDA_VISIBLE_DEVICES']}".split(",")) == ["0", "1", "2", "3"]

    third = lab.detach(SHOW, "--launcher", "torch", "--nproc-per-node", "2")
    lab.await_log(third, "waiting for GPUs that other work holds in Ray: 2 on gpu02 (0 free)")
    assert not printed(lab.cli("logs", third).stdout)
    assert "gpus-in-use" in blame(lab.json("check-nccl", "--backend", "gloo", expect=1))

    lab.cli("stop", second)
    assert len(printed(lab.cli("logs", "-f", third).stdout)) == 4
    lab.cli("stop", first)
    eventually(lambda: not lab.processes("job.py"))


@pytest.mark.long
def test_two_worker_groups_side_by_side(lab):
    script = """
        import json, os, time
        from raybootstrap.job import NeverFits, WorkerFailed, WorkerGroup, all_gather

        class Model:
            def __init__(self, role):
                self.env = {**os.environ, "role": role}

            def describe(self):
                import ray
                return {**self.env, "own": ",".join(map(str, ray.get_gpu_ids())), "peers": all_gather(self.env["role"])}

            def rank(self):
                return int(self.env["RANK"])

            def stumble(self):
                print("stumbling")
                1 / (self.rank() - 2) and time.sleep(600)

        policy = WorkerGroup(Model, ["policy"], workers_per_host=2)
        twin = WorkerGroup(Model, ["twin"], share_gpus_with=policy)
        critic = WorkerGroup(Model, kwargs={"role": "critic"}, hosts=["gpu02"], workers_per_host=2)
        seen = {"policy": policy.call("describe"), "critic": critic.call("describe"), "twin": twin.call("describe")}
        policy.shutdown()
        seen["one"] = twin.call_rank(3, "rank")
        try:
            WorkerGroup(Model, ["giant"], workers_per_host=3)
        except NeverFits as refusal:
            seen["refusal"] = str(refusal)
        try:
            twin.call("stumble")
        except WorkerFailed as failure:
            seen["failure"] = str(failure)
        time.sleep(1)
        print(json.dumps(seen))
    """
    output = lab.submit(script).stdout
    seen = json.loads(next(line for line in output.splitlines() if line.startswith("{")))

    policy, critic = seen["policy"], seen["critic"]
    assert columns(
        policy, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "RAYBOOTSTRAP_HOST"
    ) == [(str(rank), str(rank % 2), "4", "2", "10.78.0.2", f"gpu0{2 + rank // 2}") for rank in range(4)]
    for rank in policy + critic:
        assert rank["CUDA_VISIBLE_DEVICES"].split(",")[int(rank["LOCAL_RANK"])] == rank["own"]
        assert rank["peers"] == [rank["role"]] * int(rank["WORLD_SIZE"])
    assert {rank["own"] for rank in policy[:2] + critic} == {"0", "1", "2", "3"}
    place = ("RAYBOOTSTRAP_HOST", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK")
    assert columns(seen["twin"], *place) == columns(policy, *place)
    assert len({seen[role][0]["MASTER_PORT"] for role in ("policy", "critic", "twin")}) == 3 and seen["one"] == 3
    assert "gpu03 has 2 GPUs of the 3 needed" in seen["refusal"]
    assert seen["failure"] == "rank 2 on gpu03 failed in stumble(): ZeroDivisionError: division by zero"
    assert "Model rank 2 gpu03" in output
