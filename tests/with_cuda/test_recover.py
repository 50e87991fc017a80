"""Each cause of a failure, under --recover."""

import re

import pytest

from tests.bed import steps

OUT_OF_MEMORY = 'raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 GiB")'


def test_a_gpus_fault_costs_a_spare_and_the_programs_own_ends_the_job_when_it_repeats(lab):
    options = ["--recover", "--launcher=torch", "--nproc-per-node=1", "--nodes=1", "--hosts=gpu04,gpu02,gpu03,gpu01"]
    job = lab.detach(steps.SCRIPT, *options)
    assert steps.await_attempt(lab, job, -1, 1) == (0, ["gpu04"])

    # Only the host's health says why.
    lab.hosts[3].raise_xid(0, 79)
    steps.make(lab, job, 0, "gpu04", "sys.exit(1)")
    assert steps.await_attempt(lab, job, 0, 1) == (1, ["gpu02"])

    # Only the collective test does.
    lab.hosts[1].change_gpus(faults=dict.fromkeys(range(2), "ecc"))
    steps.make(lab, job, 1, "gpu02", "os.abort()")
    assert steps.await_attempt(lab, job, 1, 1) == (2, ["gpu03"])

    steps.make(lab, job, 2, "gpu03", OUT_OF_MEMORY)
    steps.make(lab, job, 3, "gpu03", OUT_OF_MEMORY)
    details = lab.json("logs", "-f", job)["details"]
    assert [one["cause"] for one in details["attempts"]] == ["hardware", "hardware", "program", "program"]
    assert "Xid 79" in details["attempts"][0]["evidence"] and "ECC" in details["attempts"][1]["evidence"]
    assert details["state"] == "failed" and sorted(lab.cordons()) == ["gpu02", "gpu04"]


@pytest.mark.long
def test_the_host_of_a_drivers_failed_actor_is_tested_and_left_out_only_if_it_fails(lab):
    script = """
        import os, time
        from raybootstrap.job import WorkerGroup
        class Learner:
            def train(self):
                print("started")
                while not os.path.exists("/opt/shared/actor-fails"):
                    time.sleep(0.2)
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0":
            WorkerGroup(Learner, hosts=["gpu02"]).call("train")
    """
    job = lab.detach(script, "--recover")
    lab.await_log(job, "started", 2)
    lab.hosts[1].change_gpus(faults=dict.fromkeys(range(2), "ecc"))
    (lab.shared / "actor-fails").touch()
    details = lab.json("logs", "-f", job)["details"]
    assert [one["cause"] for one in details["attempts"]] == ["hardware", None] and list(lab.cordons()) == ["gpu02"]


@pytest.mark.long
def test_a_driver_goes_to_a_spare_when_its_error_points_at_a_host_that_passes_its_test(lab):
    script = """
        import os, time, ray
        @ray.remote(num_gpus=1)
        class Learner:
            def train(self):
                print("training on", os.environ["RAYBOOTSTRAP_HOST"])
                if os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0":
                    time.sleep(8)
                    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        # It prefers gpu02, and takes another host only if that has no free GPU.
        ray.init()
        [node] = [node["NodeID"] for node in ray.nodes() if node["NodeName"] == "gpu02" and node["Alive"]]
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, True, _spill_on_unavailable=True)
        ray.get(Learner.options(scheduling_strategy=place).remote().train.remote())
        time.sleep(2)
    """
    log = lab.submit(script, "--recover").stdout
    first, second = re.findall(r"training on (gpu\d+)", log)
    assert first == "gpu02" != second and "keeping its actors off gpu02" in log and not lab.cordons()
