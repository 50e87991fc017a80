"""GPUs and their driver."""

from collections.abc import Iterator

from raybootstrap.checks.cluster import usable_gpus
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host
from raybootstrap.model.nvidia_smi import GpuReport

# In a container, nvidia-smi lists no processes. An idle GPU holds less than this.
IDLE_MIB = 1024
WITHOUT_GPUS = "To run there without GPUs, set `gpus: 0`."
REMEDIES = {
    "version mismatch": "The driver was upgraded under a running kernel module. Reboot the host.",
    "couldn't communicate": "The driver is not loaded. Run `sudo modprobe nvidia`, or reinstall it for this kernel.",
    "device handle": "A GPU fell off the bus. Look for Xid in `dmesg`, and power-cycle the host.",
    "No devices": "The driver sees no GPU. Look in `dmesg`; in a container, start it with --gpus all.",
}


def driver_works(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if host.gpus != 0:
        yield from driver_findings(host.name, facts.gpu_report)


def driver_findings(name: str, report: GpuReport) -> Iterator[Finding]:
    gpus, strange = report.parse()
    lost = [line for line in strange if not line.startswith("WARNING")]
    if not report.gpus:
        if report.pci_paths:
            message = f"It has {len(report.pci_paths)} NVIDIA GPUs on its PCI bus, but no nvidia-smi on PATH."
            yield error("gpu-driver-broken", [name], message, f"Install NVIDIA's driver. {WITHOUT_GPUS}")
    elif report.gpus.status is None:
        remedy = "A GPU or its driver is stuck. Look for Xid in `dmesg`, and reboot the host."
        yield error("gpu-driver-broken", [name], "nvidia-smi hangs.", remedy)
    elif report.gpus.status or lost or not gpus:
        said = "; ".join([*strange, *report.gpus.stderr.strip().splitlines()][:4]) or "nothing"
        remedy = next((text for sign, text in REMEDIES.items() if sign in said), "Run nvidia-smi there.")
        message = f"nvidia-smi exited with status {report.gpus.status}, and said: {said.rstrip('.')}."
        yield error("gpu-driver-broken", [name], message, f"{remedy} {WITHOUT_GPUS}")


def count_is_expected(host: Host, facts: HostFacts) -> Iterator[Finding]:
    found = len(facts.gpu_report.parse()[0])
    usable = len(usable_gpus(host, facts))
    # Without its setup, nvidia-smi may not be on PATH.
    if facts.shell.setup_failure:
        return
    if host.gpus and host.gpus not in (found, usable) and not any(driver_findings(host.name, facts.gpu_report)):
        message = f"It has {found} GPUs; the inventory expects {host.gpus}."
        remedy = "Compare `nvidia-smi -L` with `lspci | grep NVIDIA` there, or give the host its own `gpus:`."
        yield error("gpu-count-mismatch", [host.name], message, remedy)
    elif host.gpus != 0 and usable < found and "CUDA_VISIBLE_DEVICES" not in host.env and host.gpus != usable:
        message = f"CUDA_VISIBLE_DEVICES in its login shell leaves {usable} of its {found} GPUs."
        remedy = "Unset it there, or set it in the inventory's `env` if that is meant."
        yield (error if host.gpus else warning)("gpus-hidden", [host.name], message, remedy)


def mig_is_off(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if split := [str(gpu.index) for gpu in usable_gpus(host, facts) if gpu.mig]:
        message = f"MIG is on for GPU {', '.join(split)}, and NCCL does not run across MIG slices."
        yield warning("gpu-mig-enabled", [host.name], message, f"Run: sudo nvidia-smi -i {','.join(split)} -mig 0")


def occupants(report: GpuReport, uuids: set[str]) -> list[str]:
    """Who is using these GPUs."""
    users = report.users()
    return [
        f"GPU {gpu.index} ({', '.join(users.get(gpu.uuid, [f'{gpu.used_mib} MiB in use']))})"
        for gpu in report.parse()[0]
        if gpu.uuid in uuids and (gpu.uuid in users or (gpu.used_mib or 0) > IDLE_MIB)
    ]
