"""Slurm's variables: what they say of a node, and which of them must not go further."""

import re
import shutil
from collections.abc import Mapping

from raybootstrap.core.names import CPUS_VARIABLE, SHIELD_VARIABLE
from raybootstrap.model.base import Frozen

# These describe the job. The rest describe a step's tasks, and Lightning, JAX and MPI would take them for a rank's.
OF_THE_JOB = re.compile(
    r"SLURM_(JOB_(ID|NAME|ACCOUNT|PARTITION|QOS|USER|START_TIME|END_TIME)|ARRAY_\w+|SUBMIT_\w+|RESTART_COUNT"
    r"|CLUSTER_NAME|CONF\w*|JWT|TMPDIR)"
)
OF_A_STEP = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX|HYDRA|I_MPI_HYDRA)_\w+|\w+_MCA_plm_slurm_args|ROCR_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
# Each node's own come from Slurm.
OF_ONE_NODE = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class NodeShare(Frozen):
    """What the allocation has of one node."""

    name: str
    # Where the helper listens.
    port: int
    cpus: int
    # As in CUDA_VISIBLE_DEVICES. None if Slurm gave none.
    gpus: str | None
    # Free in /dev/shm.
    shm_bytes: int


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """srun would read the batch script's shape of tasks as its own options, and get only a task's share."""
    return {name: value for name, value in _without_steps(env).items() if name not in OF_ONE_NODE}


def for_jobs(env: Mapping[str, str]) -> dict[str, str]:
    return _without_steps(env) | {SHIELD_VARIABLE: "1", CPUS_VARIABLE: env["SLURM_CPUS_ON_NODE"]}


def share_of_node(env: Mapping[str, str], port: int) -> NodeShare:
    cpus, mask = int(env["SLURM_CPUS_ON_NODE"]), env.get("CUDA_VISIBLE_DEVICES")
    return NodeShare(
        name=env["SLURMD_NODENAME"],
        port=port,
        cpus=cpus,
        gpus=mask if mask not in ("", "NoDevFiles") else None,
        shm_bytes=shutil.disk_usage("/dev/shm").free,
    )


def _without_steps(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if OF_THE_JOB.fullmatch(name) or not OF_A_STEP.fullmatch(name)}
