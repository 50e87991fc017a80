"""What nvidia-smi prints, and what the PCI bus holds."""

from __future__ import annotations

from functools import partial

from raybootstrap.onhost import bounded
from raybootstrap.onhost.files import list_dir, read_text
from raybootstrap.onhost.probe.pythons import which
from raybootstrap.onhost.session import Json

# Eight GPUs without persistence mode take several seconds to answer.
SECONDS = 15
# One unknown field fails a whole query, so these are ones that every driver since 450 knows.
GPU_FIELDS = "index,uuid,name,pci.bus_id,driver_version,memory.total,memory.used,mig.mode.current"
APP_FIELDS = "gpu_uuid,pid,process_name"
UNANSWERED = {"gpus": {"status": None, "stdout": "", "stderr": ""}}
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


def query(env: dict[str, str]) -> Json:
    report: Json = {"pci_devices": _pci_devices()}
    program = which("nvidia-smi", env)
    if program:
        queries = [f"--query-gpu={GPU_FIELDS}", f"--query-compute-apps={APP_FIELDS}"]
        commands = [[program, query, "--format=csv,noheader,nounits"] for query in queries]
        tasks = [partial(bounded.run, command, env, SECONDS) for command in commands]
        gpus, report["apps"] = bounded.in_parallel([*tasks], SECONDS + 1)
        report["gpus"] = gpus or UNANSWERED["gpus"]
    return report


def _pci_devices() -> list[str]:
    bus = "/sys/bus/pci/devices"
    return [
        device
        for device in list_dir(bus)
        if read_text(f"{bus}/{device}/vendor") == NVIDIA_VENDOR
        and read_text(f"{bus}/{device}/class").startswith(DISPLAY_CLASS)
    ]
