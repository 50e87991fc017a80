import pytest

from raybootstrap.checks import gpus
from raybootstrap.checks.cluster import usable_gpus
from raybootstrap.model.inventory import Host
from raybootstrap.model.nvidia_smi import CommandResult, GpuReport
from tests.unit.clusters import blamed, facts, plan_of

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


def test_a_gpu_is_in_use_if_it_has_a_process_or_much_memory_taken():
    text = H100.format(0) + H100.format(1) + H100.format(2).replace(", 0, ", ", 40000, ")
    busy = report(text, apps=CommandResult(status=0, stdout="GPU-1aaaa, 42, python, the trainer\n"))
    assert gpus.occupants(busy, {"GPU-0aaaa", "GPU-1aaaa", "GPU-2aaaa"}) == [
        "GPU 1 (python, the trainer (pid 42))",
        "GPU 2 (40000 MiB in use)",
    ]
    assert gpus.occupants(busy, {"GPU-0aaaa"}) == []
