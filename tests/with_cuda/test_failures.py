"""Faulty GPUs, and real failures of the real NCCL library."""

import json
import re

import pytest

from tests.bed.cuda import layer
from tests.bed.site import blame, eventually

HARMLESS = ("lib wrapper", "GDRCopy", "CUDA_LAUNCH_BLOCKING", "TORCH_USE_CUDA_DSA", "asynchronously", "can't be told")
ALL_REDUCE = """
    import os, time, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    while True:
        dist.all_reduce(torch.ones(1, device="cuda"))
        print("connected", os.getpid())
        time.sleep(600)
"""
ONE_A_HOST = ("--launcher", "torch", "--nproc-per-node", "1", "--hosts", "gpu01,gpu03")


def failed_check(lab, hosts, *options):
    """Its findings in order, and how many rounds of trials it ran."""
    report = lab.json("check-nccl", "--hosts", hosts, *options, expect=1)
    findings = [one for one in report["findings"] if one["code"] not in ("interface-override", "host-cordoned")]
    text = "\n".join(one["message"] for one in findings)
    print(*(f"{one['hosts']} {one['message']}\n  {one['remedy']} [{one['code']}]" for one in findings), sep="\n")
    assert not report["nccl_verified"] and not any(words in text for words in HARMLESS)
    assert len(set(text.splitlines())) == len(text.splitlines())
    rounds = set(re.findall(r"Trial (\d+),", lab.cli("logs", report["job"]).stdout))
    return findings, len(rounds)


def test_a_gpu_that_returns_wrong_values_is_named_whatever_its_place_in_the_mask(lab):
    lab.hosts[1].change_gpus(faults={1: "wrong-values"})
    (gpu, symptom), _ = failed_check(lab, "gpu01,gpu02")
    assert (gpu["code"], gpu["hosts"]) == ("bad-gpu", ["gpu02"]) and gpu["message"].startswith("GPU 1 (GPU-")
    assert (symptom["code"], symptom["hosts"]) == ("collective-wrong-values", ["gpu02"])


def test_an_ecc_error_names_its_gpu_with_no_search(lab):
    lab.hosts[1].change_gpus(faults={0: "ecc"})
    (gpu, _), rounds = failed_check(lab, "gpu02")
    assert (gpu["code"], gpu["hosts"], rounds) == ("bad-gpu", ["gpu02"], 1) and gpu["message"].startswith("GPU 0 (")
    assert gpu["message"].endswith("\n  torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered")
    assert lab.cordons() == {"gpu02": gpu["message"].partition("\n")[0]}


@pytest.mark.long
def test_a_host_that_fails_until_p2p_is_turned_off(lab):
    lab.hosts[2].change_gpus(faults={0: "p2p"})
    (host, _, setting), _ = failed_check(lab, "gpu03")
    assert (host["code"], host["hosts"]) == ("bad-host", ["gpu03"]) and "illegal memory access" in host["message"]
    assert setting["message"].startswith("With P2P off, the trial on gpu03 passes")


def test_a_tiny_dev_shm(lab):
    lab.hosts[3].sh("mount -t tmpfs -o size=1m tiny /dev/shm")
    try:
        [finding], rounds = failed_check(lab, "gpu04")
    finally:
        lab.hosts[3].sh("umount --lazy /dev/shm")
    assert (finding["hosts"], rounds) == (["gpu04"], 1) and finding["message"].startswith("/dev/shm is too small.")


def test_a_wrong_interface(lab):
    findings, rounds = failed_check(lab, "gpu01,gpu04", "--env", "NCCL_SOCKET_IFNAME=docker0")
    assert (findings[0]["message"], rounds) == ("NCCL used docker0, and the plan is ens5.", 1)


@pytest.mark.long
def test_two_versions_of_nccl(lab):
    lab.hosts[3].lay_over_packages(layer.older_nccl())
    try:
        findings, rounds = failed_check(lab, "gpu01,gpu04")
    finally:
        lab.hosts[3].remove_top_layer()
    assert (findings[0]["code"], findings[0]["hosts"], rounds) == ("nccl-version-mismatch", ["gpu04"], 1)
    assert f"{layer.OLDER_NCCL}  gpu04" in findings[0]["message"]


@pytest.mark.long
def test_blocked_ports_are_named_by_the_check_and_explained_in_a_job(lab):
    lab.hosts[2].refuse("iifname enp65s0f0 tcp flags == syn tcp dport >= 32768")
    assert blame(lab.json("check-nccl", expect=1)) == {"bad-host": ["gpu03"]}
    # With no files to fetch, only NCCL needs those ports. It says nothing for as long as it tries again.
    options = [*ONE_A_HOST, "--cwd", "/tmp", "--hang-timeout", "20", "--env", "NCCL_SOCKET_RETRY_CNT=1000"]
    [finding] = lab.json("submit", *options, "--", "python", "-c", f"if 1:{ALL_REDUCE}", expect=124)["findings"]
    assert finding["hosts"] == ["gpu03"] and "dialling gpu03 at 10.78.0.3 from gpu01 was refused" in finding["message"]


@pytest.mark.long
def test_diagnose_asks_each_jobs_own_ras_service(lab):
    jobs = [lab.detach(ALL_REDUCE, *ONE_A_HOST) for _ in range(2)]
    try:
        for job in jobs:
            lab.await_log(job, "connected", 2)
        [pid] = re.findall(r"gpu03\] connected (\d+)", lab.cli("logs", jobs[0]).stdout)
        lab.hosts[2].sh(f"kill -STOP {pid}")
        report = lab.json("diagnose", jobs[0], expect=1)
        assert blame(report) == {"rank-stopped": ["gpu03"], "nccl-rank-missing": ["gpu03"]}
        assert f"rank 1 (pid {pid}) on gpu03 does not answer" in report["findings"][1]["message"]
        assert not blame(lab.json("diagnose", jobs[1]))
    finally:
        for job in jobs:
            lab.cli("stop", job, "--grace", "0")


@pytest.mark.long
def test_the_head_alone_finds_the_bad_gpu_among_those_that_a_job_holds(lab):
    script = """
        import json, os, pathlib, time
        from raybootstrap.job.placement import reserve_hosts
        from raybootstrap.onhost.controller.inspection import inspect
        from raybootstrap.onhost.controller.remote_executors import RemoteExecutors
        from raybootstrap.onhost.store import node_state

        job = os.environ["RAYBOOTSTRAP_JOB"]
        held = RemoteExecutors(job, reserve_hosts(None, True, None, ["gpu01", "gpu02"], None))
        while not pathlib.Path("/tmp/alone").exists():
            time.sleep(0.1)
        verdict = inspect(node_state.current(), job, held, print)
        print("verdict", json.dumps([str(finding) for finding in verdict.findings]))
    """
    lab.hosts[1].change_gpus(faults={0: "wrong-values"})
    job = lab.detach(script)
    for host in lab.hosts:
        host.drop("iifname eno1")
    lab.hosts[0].sh("touch /tmp/alone")
    lab.await_log(job, "verdict")
    for host in lab.hosts:
        host.restore_links()
    culprit, _ = json.loads(lab.cli("logs", "-f", job).stdout.rpartition("verdict ")[2])
    assert culprit.startswith("gpu02: GPU 0 (GPU-") and culprit.endswith("[bad-gpu]")
    eventually(lambda: not lab.processes("trial_"))
