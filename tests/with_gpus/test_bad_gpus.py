"""The search inside a host, and under NCCL's settings. gloo stands in for the GPUs' side of NCCL."""

import importlib.util
from pathlib import Path

from tests.bed.site import blame

ON_CPUS = """
import os, time
from raybootstrap.onhost import collective
real_init, real_test = collective.Tester.__init__, collective.Tester.test
collective.Tester.__init__ = lambda self, backend, *rest: real_init(self, "gloo", *rest)
def test(self, *what):
    if os.environ["LOCAL_RANK"] == "2" and self.size > 1 and not os.environ.get("NCCL_P2P_DISABLE"):
        raise RuntimeError("NCCL error: Cuda failure 'an illegal memory access was encountered'")
    return real_test(self, *what)
collective.Tester.test = test
"""


def test_a_bad_gpu_is_named_with_the_setting_that_helps(lab):
    host = lab.hosts[1]
    folder = host.write("cuda/sitecustomize.py", ON_CPUS).rpartition("/")[0]
    version = Path(importlib.util.find_spec("torch").origin).with_name("version.py")
    cuda_build = host.write("cuda/version.py", f"{version.read_text()}\ncuda = '13.0'\n")
    host.sh(f"mount --bind {cuda_build} {version}")
    try:
        report = lab.json("check-nccl", "--hosts", "gpu02", "--env", f"PYTHONPATH={folder}", expect=1)
    finally:
        host.sh(f"umount {version}")

    assert blame(report) == {"collective-failed": ["gpu02"], "bad-gpu": ["gpu02"]} and not report["nccl_verified"]
    symptom, gpu, setting = (finding["message"] for finding in report["findings"])
    assert "means that a GPU or its driver failed" in symptom and gpu.startswith("GPU 2 (GPU-")
    assert setting.startswith("With P2P off, the trial on gpu02 passes")
