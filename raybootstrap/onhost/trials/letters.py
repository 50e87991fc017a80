"""The files by which the mailbox and a test's ranks talk. Their annotations are evaluated, on Python 3.8 too."""

from pathlib import Path
from typing import Dict, List, Literal, Optional, TypedDict

from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import job_files


class TrialOrder(TypedDict):
    """`LOCAL.order`: to a rank."""

    local: int
    number: int
    title: str
    program: Literal["collective", "gpu_test"]
    flags: List[str]
    env: Dict[str, str]
    # Where the trial's ranks meet. With none, they meet by the job's own variables, as training does.
    place: Optional[str]
    rank: int
    world_size: int


class Ending(TypedDict):
    """`LOCAL.ready` and `NUMBER-LOCAL.status`: from a rank. `end`: to all ranks."""

    status: int


def folder_of(node: NodeRecord, job: str) -> Path:
    return job_files.private_dir(node, job) / "trials"
