from pathlib import Path

import pytest

from raybootstrap.checks.cluster import usable_gpus
from raybootstrap.core.gpu.occupancy import occupancy
from raybootstrap.core.jobs.placement import in_mask_order
from raybootstrap.model.inventory import Host
from raybootstrap.model.nvidia_smi import CommandResult, GpuReport
from tests.unit.clusters import blamed, eight_gpus, facts, plan_of

H100 = "{0}, GPU-{0}aaaa, NVIDIA H100 80GB HBM3, 00000000:1{0}:00.0, 590.48.01, 81559, 0, Disabled\n"


def report(stdout, status=0, **more):
    return GpuReport(gpus=CommandResult(status=status, stdout=stdout), **more)


def test_values_that_a_gpu_does_not_report():
    text = (
        "0, GPU-a, NVIDIA L40S, 00000000:01:00.0, 595.80, 46068, 3, [N/A]\n"
        "1, GPU-b, NVIDIA GB10, 0000000F:01:00.0, 580.95.05, [N/A], [N/A], [N/A]\n"
        "2, GPU-c, NVIDIA H100 80GB HBM3, 00000000:00:09.0, 590.48.01, 81559, [Insufficient Permissions], Enabled\n"
    )
    cards, strange = report(text).parse()
    assert [(gpu.name, gpu.memory_mib, gpu.mig) for gpu in cards] == [
        ("NVIDIA L40S", 46068, False),
        ("NVIDIA GB10", None, False),
        ("NVIDIA H100 80GB HBM3", 81559, True),
    ]
    assert not strange


@pytest.mark.parametrize(
    ("broken", "remedy"),
    [
        (report("Failed to initialize NVML: Driver/library version mismatch\n", 18), "Reboot"),
        (report("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9), "modprobe"),
        (report("No devices were found\n", 6), "dmesg"),
        (report(H100.format(0) + "Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error"), "bus"),
        (report("", None), "stuck"),
        (report(""), "Run nvidia-smi"),
        (GpuReport(pci_paths={"0000:1a:00.0": ()}), "Install"),
    ],
)
def test_a_broken_driver_is_never_no_gpus(broken, remedy):
    [finding] = plan_of([facts(1, gpu_report=broken)], host_keys={"gpus": 2}).findings
    assert (finding.severity, finding.code) == ("error", "gpu-driver-broken") and remedy in finding.remedy
    assert not plan_of([facts(1, gpu_report=broken)], host_keys={"gpus": 0}).findings


@pytest.mark.parametrize(("mask", "indices"), [("2,0", [2, 0]), ("", []), ("0,7,1", [0]), ("GPU-1aa", [1])])
def test_a_mask_in_the_login_shell_is_obeyed_and_reported(mask, indices):
    host = facts(1, gpu_report=report("".join(map(H100.format, range(3)))), env={"CUDA_VISIBLE_DEVICES": mask})
    result = plan_of([host])
    assert [gpu.index for gpu in usable_gpus(Host(name="a", hostname="a"), host)] == indices
    assert f"--num-gpus={len(indices)}" in result.plan.head.command and list(blamed(result)) == ["gpus-hidden"]


@pytest.mark.parametrize(
    ("used_mib", "answers", "is_busy"),
    [
        (0, {}, False),
        (40000, {}, True),
        (3000, {"modes": "0, Enabled, Enabled", "use": "0, 3"}, False),
        (3000, {"modes": "0, Enabled, Enabled", "use": "0, 99"}, True),
        (0, {"apps": "GPU-0aaaa, 42, python, the trainer"}, True),
        (30, {"apps": "GPU-0aaaa, 42, kwin", "app_memory": "GPU-0aaaa, 42, 25", "use": "0, 4"}, False),
        (600, {"apps": "GPU-0aaaa, 42, python", "app_memory": "GPU-0aaaa, 42, 590", "use": "0, 80"}, True),
        (9000, {"apps": "GPU-0aaaa, 42, python", "app_memory": "GPU-0aaaa, 42, 8990", "use": "0, 0"}, True),
        (9000, {"apps": "GPU-0aaaa, 42, python", "app_memory": "GPU-0aaaa, 42, [N/A]", "use": "0, 0"}, True),
        (
            30,
            {"apps": "GPU-0aaaa, 42, a", "app_memory": "GPU-0aaaa, 42, 25", "health": "0, Exclusive_Process, 0"},
            True,
        ),
    ],
)
def test_only_work_makes_a_gpu_busy(used_mib, answers, is_busy):
    seen = eight_gpus(gpus=H100.format(0).replace(", 0, ", f", {used_mib}, "), **answers).read()
    assert bool(occupancy(seen, seen.gpus).busy) == is_busy


def test_nvlink_counts_only_where_it_joins_every_two_gpus():
    def has_nvlink(*rows):
        seen = eight_gpus(len(rows), topology="\n".join(f"GPU{n}\t{row}\t0-15\t0" for n, row in enumerate(rows))).read()
        return seen.has_nvlink(seen.gpus)

    assert has_nvlink(" X \tNV18", "NV18\t X ") is True
    assert has_nvlink(" X \tNV12\tSYS", "NV12\t X \tSYS", "SYS\tSYS\t X ") is False
    real = eight_gpus(1, topology=Path(__file__).with_name("h100").joinpath("topology.txt").read_text()).read()
    assert real.has_nvlink(real.gpus) is None


def test_local_ranks_follow_the_masks_order():
    assert in_mask_order(["10", "2", "0"], None) == ["0", "2", "10"]
    assert in_mask_order(["0", " 5", "7"], "7, 5,3,0") == ["7", "5", "0"]


def test_a_slow_nvidia_smi_is_a_warning_only_without_persistence_mode():
    def findings(mode):
        return plan_of([facts(1, gpu_report=eight_gpus(1, seconds=25, modes=f"0, Disabled, {mode}"))]).findings

    [slow] = findings("Disabled")
    assert (slow.severity, slow.remedy) == ("warning", "Run: sudo nvidia-smi -pm 1") and not findings("Enabled")
