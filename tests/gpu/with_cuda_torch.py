"""The main job with torch's CUDA build and its own ProcessGroupNCCL, on test hosts with no GPU. Too large for CI.

    python -m venv /srv/cuda-venv && /srv/cuda-venv/bin/pip install . numpy torch==2.14.1
    sudo .venv/bin/python -m tests.gpu.with_cuda_torch /srv/cuda-venv

The CPU does the kernels' work, and gloo moves the data. Unlike the stand-in that CI uses, this one catches a tensor on
the wrong device.
"""

import sys
from pathlib import Path

from tests.bed.cuda import layer
from tests.bed.site import Site


def main(venv):
    [packages] = venv.glob("lib/python3*/site-packages")
    with Site() as site:
        standin = site.shared / "layer"
        standin.mkdir()
        layer.fill(standin, packages, "cuda")
        for _ in range(2):
            host = site.add_host(sees=[venv])
            host.give_gpus(2)
            host.lay_over_packages("/opt/shared/layer", packages=packages)
        for command in (
            ["up", site.inventory(python=f"{venv}/bin/python")],
            ["check-nccl", "--max-bytes", "4096"],
            ["submit", "--launcher", "torch", "--", "python", "examples/ddp/train.py", "--steps", "50"],
            ["down"],
        ):
            done = site.cli(*command)
            print(f"$ raybootstrap {' '.join(command)}\n{done.stderr}{done.stdout}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
