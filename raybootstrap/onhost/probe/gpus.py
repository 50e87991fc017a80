"""What nvidia-smi prints, and what the PCI bus holds."""

from __future__ import annotations

from functools import partial

from raybootstrap.onhost.probe.pythons import which
from raybootstrap.onhost.probe.rdma import pci_path
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.files import list_dir, read_text

# Eight GPUs without persistence mode take several seconds to answer.
SECONDS = 15
# One unknown field fails a whole query, so those that an older driver may lack are asked for apart.
QUERIES = {
    "gpus": "--query-gpu=index,uuid,name,pci.bus_id,driver_version,memory.total,memory.used,mig.mode.current",
    "health": "--query-gpu=index,compute_mode,ecc.errors.uncorrected.volatile.total",
    "fabric": "--query-gpu=index,fabric.state,fabric.status",
    "apps": "--query-compute-apps=gpu_uuid,pid,process_name",
}
USE = "--query-gpu=index,utilization.gpu"
UNANSWERED = {"gpus": {"status": None, "stdout": "", "stderr": ""}}
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


def query(env: dict[str, str], root: str = "", in_use: bool = False) -> Json:
    paths = _pci_paths(root)
    report: Json = {"pci_paths": paths, "fabric_manager_runs": _fabric_manager_runs()}
    program = which("nvidia-smi", env)
    if program:
        queries = {"gpus": QUERIES["gpus"], "use": USE} if in_use else QUERIES
        commands = [[program, query, "--format=csv,noheader,nounits"] for query in queries.values()]
        tasks = [partial(timeouts.run, command, env, SECONDS) for command in commands]
        report.update(zip(queries, timeouts.in_parallel([*tasks], SECONDS + 1)))
        report["gpus"] = report["gpus"] or UNANSWERED["gpus"]
    return report


def _pci_paths(root: str) -> dict[str, list[str]]:
    bus = f"{root}/sys/bus/pci/devices"
    return {
        device: pci_path(f"{bus}/{device}")
        for device in list_dir(bus)
        if read_text(f"{bus}/{device}/vendor") == NVIDIA_VENDOR
        and read_text(f"{bus}/{device}/class").startswith(DISPLAY_CLASS)
    }


def _fabric_manager_runs() -> bool | None:
    """None where none is needed, or where the host's processes can't be seen, as in a container."""
    if not list_dir("/proc/driver/nvidia-nvswitch/devices") or read_text("/proc/1/comm") != "systemd":
        return None
    return any(process.name.startswith("nv-fabricmanage") for process in processes.all_processes())
