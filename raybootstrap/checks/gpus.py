"""GPUs and their driver."""

from collections.abc import Iterator

from raybootstrap.checks.cluster import usable_gpus
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.gpu import rules
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host


def driver_works(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if host.gpus != 0:
        yield from rules.driver_works(host.name, facts.gpu_report.read())


def count_is_expected(host: Host, facts: HostFacts) -> Iterator[Finding]:
    found = len(facts.gpu_report.parse()[0])
    usable = len(usable_gpus(host, facts))
    # Without its setup, nvidia-smi may not be on PATH.
    if facts.shell.setup_failure:
        return
    if (
        host.gpus
        and host.gpus not in (found, usable)
        and not any(rules.driver_works(host.name, facts.gpu_report.read()))
    ):
        message = f"It has {found} GPUs; the inventory expects {host.gpus}."
        remedy = "Compare `nvidia-smi -L` with `lspci | grep NVIDIA` there, or give the host its own `gpus:`."
        yield error("gpu-count-mismatch", [host.name], message, remedy)
    elif host.gpus != 0 and usable < found and "CUDA_VISIBLE_DEVICES" not in host.env and host.gpus != usable:
        message = f"CUDA_VISIBLE_DEVICES in its login shell leaves {usable} of its {found} GPUs."
        remedy = "Unset it there, or set it in the inventory's `env` if that is meant."
        yield (error if host.gpus else warning)("gpus-hidden", [host.name], message, remedy)
