"""tests/gpu/run, on the stand-in, so that it still works on the day that there is a real GPU."""

import sys

import pytest

from tests.bed.machine import CHECKOUT, HOME, SYSTEM_PATH


@pytest.mark.long
def test_it_refuses_a_machine_without_gpus_and_passes_on_the_stand_in(site):
    host = site.add_host(sees_checkout=True, sshd=False)
    env = {"PYTHON": sys.executable, "PATH": f"{HOME}/bin:{SYSTEM_PATH}", "LD_LIBRARY_PATH": f"{HOME}/nvml"}
    refused = host.run([CHECKOUT / "tests/gpu/run"], env=env)
    assert refused.returncode == 1 and "no working GPU" in refused.stderr

    host.give_cuda(2)
    host.give_nvml()
    done = host.run([CHECKOUT / "tests/gpu/run", f"{HOME}/out"], env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "NCCL version" in (host.home / "out/every_gpu_passes/a/1-0.nccl").read_text() and not host.processes()
