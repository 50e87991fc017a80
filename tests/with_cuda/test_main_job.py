"""up, check-nccl and submit, with the real NCCL library connecting the ranks."""

import json
import re

import pytest

from tests.bed.site import OF_THE_MACHINES_SPEED, blame

NICS = ["ens5", "ens5", "enp65s0f0", "ens5"]


def test_up_verifies_nccl_up_to_16_mib(lab):
    check = lab.up_report["check"]
    assert (check["backend"], check["world_size"], check["nccl_verified"]) == ("nccl", 8, True)
    assert check["tested_bytes"] == check["results"][-1]["bytes"] == 16 << 20
    assert blame(lab.up_report).keys() <= OF_THE_MACHINES_SPEED


def test_ups_check_runs_on_the_torch_that_was_imported_while_ray_started(lab):
    job = lab.up_report["check"]["job"]
    for host in lab.hosts:
        (trials,) = host.root.glob(f"tmp/rb-*/jobs/{job}/trials")
        director, forker = (json.loads((trials / name).read_text()) for name in ("director", "forker"))
        assert director["early_forker"]["pid"] == forker["pid"]
    assert lab.cli("logs", job).stdout.count('"event": "done"') == 8


def test_check_nccl_passes_on_each_hosts_own_nic(lab):
    report = lab.json("check-nccl")
    assert report["nccl_verified"] and blame(report).keys() <= OF_THE_MACHINES_SPEED and len(report["pairs"]) == 6
    assert [host["nccl_interfaces"] for host in report["hosts"]] == [[nic] for nic in NICS]
    assert all(sorted(host["nccl_transports"]) == ["NET/Socket", "SHM"] for host in report["hosts"])


def test_the_ddp_example_learns(lab):
    done = lab.cli("submit", "--launcher", "torch", "--", "python", "examples/ddp/train.py")
    losses = [float(loss) for loss in re.findall(r"^\[rank 0 gpu01\] step \d+ loss (\S+)", done.stdout, re.MULTILINE)]
    assert "8 ranks on nccl" in done.stdout and losses[-1] < losses[0] / 10


@pytest.mark.long
def test_an_idle_desktop_is_no_obstacle_nor_is_work_that_is_ignored(lab):
    desktop = {"gpu": 0, "pid": 2165, "process_name": "/usr/bin/kwin_wayland", "used_gpu_memory": "25 MiB"}
    lab.hosts[0].change_gpus(apps=[desktop], nvlink=True)
    lab.hosts[1].change_gpus(apps=[{**desktop, "process_name": "python", "used_gpu_memory": "40000 MiB"}])
    options = ["--hosts", "gpu01,gpu02", "--max-bytes", "4096"]
    assert blame(lab.json("check-nccl", *options, expect=1)) == {"gpus-in-use": ["gpu02"]}

    report = lab.json("check-nccl", "-i", lab.inventory(ignore=["gpus-in-use"], ray={}), *options)
    assert report["nccl_verified"] and (report["world_size"], report["results"][-1]["bytes"]) == (4, 16 << 20)
    assert {"gpus-idle-holder", "gpus-in-use"} <= {one["code"] for one in report["findings"]}
    # NCCL finds no P2P between stand-in GPUs.
    assert blame(report)["nccl-without-nvlink"] == ["gpu01"]


@pytest.mark.long
def test_a_worker_group_forms_its_group_on_nccl(lab):
    script = """
        import json, os
        from raybootstrap.job import WorkerGroup

        class Model:
            def total(self):
                import torch, torch.distributed as dist
                device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
                torch.cuda.set_device(device)
                dist.init_process_group("nccl")
                value = torch.tensor([dist.get_rank() + 1.0], device=device)
                dist.all_reduce(value)
                return dist.get_backend(), value.item(), os.environ["NCCL_RAS_ADDR"]

        with WorkerGroup(Model, hosts=["gpu02", "gpu03"]) as group:
            print(json.dumps(group.call("total")))
    """
    seen = json.loads(next(line for line in lab.submit(script).stdout.splitlines() if line.startswith("[[")))
    assert seen == [["nccl", 10, seen[0][2]]] * 4 and seen[0][2].startswith("127.")
