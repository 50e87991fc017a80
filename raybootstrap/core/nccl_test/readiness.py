"""Whether the collective test can run now."""

from collections.abc import Iterator, Mapping, Sequence

from raybootstrap.checks import gpus
from raybootstrap.core.findings import Finding, error
from raybootstrap.model.facts import Software
from raybootstrap.model.plan import Member
from raybootstrap.model.results import Backend

# In `up`, these skip the check; the cluster itself is sound.
REASONS_TO_SKIP = ("torch-missing", "gpus-in-use")


def obstacles(backend: Backend, members: Sequence[Member], hosts: Mapping[str, Software]) -> Iterator[Finding]:
    for member in members:
        software = hosts[member.name]
        python = software.pythons[0] if software.pythons else None
        if not python or not python.torch:
            remedy = "Install torch there, then run `raybootstrap check-nccl`."
            yield error("torch-missing", [member.name], "The collective test needs torch, which is not there.", remedy)
        elif users := gpus.occupants(software.gpu_report, {gpu.uuid for gpu in member.gpus}):
            message = f"The collective test would disturb work on {', '.join(users)}."
            yield error("gpus-in-use", [member.name], message, "Run `raybootstrap check-nccl` once they are free.")
        elif backend == "nccl" and not python.torch_cuda:
            message = f"torch {python.torch} is a CPU build: it has no NCCL, and can't use the GPUs."
            remedy = "Install a CUDA build of torch. `--backend gloo` tests the network without it."
            yield error("torch-without-cuda", [member.name], message, remedy)
        if backend == "nccl":
            yield from gpus.driver_findings(member.name, software.gpu_report)
