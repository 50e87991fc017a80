"""What Slurm says of an allocation, and the file by which the login node finds its cluster."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from raybootstrap.core import host_ranges
from raybootstrap.core.findings import Failure, UsageFailure, bad_usage, error
from raybootstrap.model.inventory import Allocation, Host, Inventory
from raybootstrap.model.inventory_file import HostEntry, InventoryFile
from raybootstrap.onhost.system.files import state_root, write_private
from raybootstrap.sources.load import folder_of, read_file
from raybootstrap.sources.mistakes import Mistakes
from raybootstrap.sources.resolve import resolve
from raybootstrap.sources.slurm_env import NodeShare

SECONDS = 60
SUFFIX = ".allocation"
# Ray's own share, which it would take of the whole node's memory.
OBJECT_STORE_SHARE, SMALLEST_OBJECT_STORE = 0.3, 80_000_000


class SlurmJob(NamedTuple):
    id: str
    # By node, in Slurm's order.
    addresses: dict[str, str]
    # The nodes whose GPUs Slurm hands out.
    with_gpu_gres: set[str]
    # Seconds from its SIGTERM to its SIGKILL.
    kill_wait: int
    # The memory that was asked for, by node or by CPU; or 0.
    node_mib: int = 0
    cpu_mib: int = 0
    # Set if GPUs were asked for by the task or in all. A step of one task a node would then get only some of them.
    gpus_by_node: Mapping[str, int] = {}

    @property
    def cluster_name(self) -> str:
        return f"slurm-{self.id}"

    @property
    def steps(self) -> list[list[str]]:
        """The nodes of each. Slurm spreads a step's `--gpus` unevenly, so a step that must ask so has one node."""
        return [[name] for name in self.addresses] if self.gpus_by_node else [list(self.addresses)]


def read_job() -> SlurmJob:
    job, nodes = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_JOB_NODELIST")
    if not job.isdigit() or not nodes:
        raise _unusable("This is not inside a Slurm allocation.", "Run it in a batch script, or under salloc.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise _unusable("srun has started it once for each task.", "Leave srun out: it starts its own step.")
    if int(os.environ.get("SLURM_HET_SIZE", 1)) > 1:
        raise _unusable("This is a heterogeneous job.", "Ask for all nodes in one component.")
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in _scontrol("--oneliner", "show", "nodes", nodes)]
    by_name = {row["NodeName"]: row for row in rows if "NodeName" in row}
    names = _scontrol("show", "hostnames", nodes)
    kill_wait = re.search(r"(?m)^KillWait\s*= (\d+)", "\n".join(_scontrol("show", "config")))
    return SlurmJob(
        id=job,
        addresses={name: by_name.get(name, {}).get("NodeAddr", name) for name in names},
        with_gpu_gres={name for name, row in by_name.items() if "gpu" in row.get("Gres", "")},
        kill_wait=int(kill_wait[1]) if kill_wait else 30,
        node_mib=int(os.environ.get("SLURM_MEM_PER_NODE") or 0),
        cpu_mib=int(os.environ.get("SLURM_MEM_PER_CPU") or 0),
        gpus_by_node=gpus_by_node("\n".join(_scontrol("--details", "show", "job", job))),
    )


def gpus_by_node(details: str) -> dict[str, int]:
    """From `scontrol --details show job`."""
    if not re.search(r"TresPer(Task|Job)=\S*gpu", details):
        return {}
    return {
        name: sum(map(int, re.findall(r"gpu(?::[^,(]+)?:(\d+)\(", granted)))
        for nodes, granted in re.findall(r"(?m)^ *Nodes=(\S+) .*GRES=(\S*)", details)
        for word in host_ranges.split_list(nodes)
        for name in host_ranges.expand(word)
    }


def configured(job: SlurmJob, settings: Path | None) -> Inventory:
    """The allocation's nodes, with the settings of an inventory whose own hosts do not count."""
    written, mistakes = read_file(settings, None) if settings else (InventoryFile.model_validate({}), Mistakes("Slurm"))
    hosts = tuple(HostEntry.model_validate({"host": address, "name": name}) for name, address in job.addresses.items())
    ours = {"name": job.cluster_name, "hosts": hosts, "head": next(iter(job.addresses)), "ec2": None, "hyperpod": None}
    return resolve(written.model_copy(update=ours), folder_of(settings or Path()), mistakes)


def within_shares(inventory: Inventory, job: SlurmJob, shares: Mapping[str, NodeShare], key: str) -> Inventory:
    def narrowed(host: Host) -> Host:
        share = shares[host.name]
        # Where Slurm has GPUs to give and gave none, nvidia-smi may still show other people's.
        has_none = host.name in job.with_gpu_gres and not share.gpus
        mask = "" if has_none else share.gpus
        env = host.env | ({} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
        return host.model_copy(update={"cpus": share.cpus, "gpus": 0 if has_none else host.gpus, "env": env})

    memory = job.node_mib or job.cpu_mib * min(share.cpus for share in shares.values())
    room = min(OBJECT_STORE_SHARE * (memory << 20), *(share.shm_bytes / 2 for share in shares.values()))
    store = inventory.ray.object_store_memory or (max(SMALLEST_OBJECT_STORE, int(room)) if memory else None)
    changes = {
        "hosts": tuple(map(narrowed, inventory.hosts)),
        "ray": inventory.ray.model_copy(update={"object_store_memory": store}),
        "allocation": Allocation(job=job.id, key=key, ports={name: share.port for name, share in shares.items()}),
    }
    return inventory.model_copy(update=changes)


def publish(inventory: Inventory) -> Path:
    """It holds the key to the nodes, so only its owner may read it."""
    path = state_root() / "slurm" / f"{inventory.name}{SUFFIX}"
    write_private(path, inventory.model_dump_json(indent=1, exclude_none=True))
    return path


def as_ended(inventory: Inventory) -> Inventory:
    assert inventory.allocation
    ended = Allocation(job=inventory.allocation.job, has_ended=True)
    return inventory.model_copy(update={"allocation": ended, "hosts": tuple(host.way_in for host in inventory.hosts)})


def load(path: Path) -> Inventory:
    try:
        inventory = Inventory.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise bad_usage(f"{path} can't be read.", "Name a file that `raybootstrap slurm` wrote.") from None
    allocation = inventory.allocation
    # The file is not brought up to date if Slurm kills its writer.
    return as_ended(inventory) if allocation and not allocation.has_ended and _is_over(allocation.job) else inventory


def _is_over(job: str) -> bool:
    if not shutil.which("squeue"):
        return False
    done = _run("squeue", "--noheader", "--format=%T", f"--jobs={job}")
    return "Invalid job id" in done.stderr if done.returncode else not done.stdout.strip()


def _scontrol(*words: str) -> list[str]:
    done = _run("scontrol", *words)
    if done.returncode:
        message = f"`scontrol {' '.join(words)}` failed: {(done.stderr or done.stdout).strip()}"
        raise Failure(error("slurm-error", [], message, "Check that Slurm's commands work here."))
    return done.stdout.splitlines()


def _run(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as problem:
        return subprocess.CompletedProcess(argv, 1, "", str(problem))


def _unusable(message: str, remedy: str) -> UsageFailure:
    return UsageFailure(error("slurm-error", [], message, remedy))
