"""What nvidia-smi prints, and what the PCI bus holds."""

from __future__ import annotations

import time
from functools import partial
from typing import Collection

from raybootstrap.core.gpu.report import APP_QUERIES, GPU_QUERIES, PATIENCE_SECONDS, GpuAnswers
from raybootstrap.core.records import CommandOutcome
from raybootstrap.onhost.probe.pythons import which
from raybootstrap.onhost.probe.rdma import pci_path
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.files import list_visible, read_text

SECONDS = PATIENCE_SECONDS
CSV = "--format=csv,noheader,nounits"
ARGUMENTS = {
    **{name: [f"--query-gpu={fields}", CSV] for name, fields in GPU_QUERIES.items()},
    **{name: [f"--query-compute-apps={fields}", CSV] for name, fields in APP_QUERIES.items()},
    "topology": ["topo", "-m"],
}
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


def query(
    env: dict[str, str], root: str = "", session: Session | None = None, only: Collection[str] = ARGUMENTS
) -> GpuAnswers:
    answers = GpuAnswers(outcomes={}, seconds=0, pci_paths=pci_paths(root), fabric_manager_runs=_fabric_manager_runs())
    if not (program := which("nvidia-smi", env)):
        return answers
    if session:
        session.waiting_for = f"nvidia-smi, for up to {SECONDS} s"
    start = time.monotonic()
    # Side by side, so that GPUs without persistence mode are woken only once.
    calls = [partial(timeouts.run, [program, *ARGUMENTS[name]], env, SECONDS) for name in only]
    for name, outcome in zip(only, timeouts.in_parallel(calls, SECONDS + 1)):
        answers["outcomes"][name] = outcome or CommandOutcome(status=None, stdout="", stderr="")
    answers["seconds"] = round(time.monotonic() - start, 1)
    if session:
        session.waiting_for = ""
    return answers


def pci_paths(root: str) -> dict[str, list[str]]:
    bus = f"{root}/sys/bus/pci/devices"
    return {
        device: pci_path(f"{bus}/{device}")
        for device in list_visible(bus)
        if read_text(f"{bus}/{device}/vendor") == NVIDIA_VENDOR
        and read_text(f"{bus}/{device}/class").startswith(DISPLAY_CLASS)
    }


def _fabric_manager_runs() -> bool | None:
    """None where none is needed, or where the host's processes can't be seen, as in a container."""
    if not list_visible("/proc/driver/nvidia-nvswitch/devices") or read_text("/proc/1/comm") != "systemd":
        return None
    return any(process.name.startswith("nv-fabricmanage") for process in processes.all_processes())
