"""What is stored of a job.

A running job keeps the code of the release that submitted it, so keys are never renamed or removed, and a new key
has a default. The annotations are evaluated, to check what is read, and so are written as Python 3.8 needs them.
"""

from typing import Any, Dict, List, Literal, Optional, TypedDict

from raybootstrap.core.jobs.states import State

Launcher = Literal["ray", "torch", "node", "mpi"]
# Between SIGTERM and the kill, so that a checkpoint can be written.
GRACE_SECONDS = 100


class SlotRecord(TypedDict):
    """What a job takes on one host."""

    host: str
    address: str
    processes: int
    gpus: int


class JobSpec(TypedDict):
    """`job.json`: what was submitted. `model.jobs.JobRequest` explains the options."""

    id: str
    command: List[str]
    launcher: Launcher
    nproc_per_node: Optional[int]
    exclude: List[str]
    cwd: Optional[str]
    max_restarts: int
    timeout: Optional[float]
    diagnose_after: float
    hang_timeout: Optional[float]
    grace: float
    may_wait: bool
    tests_cordoned: bool
    # The job takes the first `nodes` of these that are free.
    slots: List[SlotRecord]
    nodes: int
    folders: Dict[str, str]
    # The head fills these two in.
    submitted: float
    instance: str


SPEC_DEFAULTS: Dict[str, Any] = {"tests_cordoned": False}


def unknown_spec(job: str, submitted: float) -> JobSpec:
    """Stands for one that can't be read. As a driver, the job may be using any host."""
    return JobSpec(
        id=job,
        command=[],
        launcher="ray",
        nproc_per_node=None,
        exclude=[],
        cwd=None,
        max_restarts=0,
        timeout=None,
        diagnose_after=0,
        hang_timeout=None,
        grace=GRACE_SECONDS,
        may_wait=True,
        tests_cordoned=False,
        slots=[],
        nodes=0,
        folders={},
        submitted=submitted,
        instance="",
    )


class FailureRecord(TypedDict):
    summary: str
    host: Optional[str]
    rank: Optional[int]
    exit_status: int
    signal: Optional[str]
    last_lines: List[str]


FAILURE_DEFAULTS: Dict[str, Any] = {"rank": None, "signal": None}


class JobState(TypedDict):
    """`state.json`: what has become of it."""

    state: State
    # When this was written.
    at: float
    ended: Optional[float]
    # None until it has ended.
    exit_status: Optional[int]
    attempt: int
    hosts: List[str]
    # The ranks of this attempt that have ended.
    exited: List[int]
    message: str
    failure: Optional[FailureRecord]


def new_state() -> JobState:
    return JobState(
        state="pending", at=0, ended=None, exit_status=None, attempt=0, hosts=[], exited=[], message="", failure=None
    )


class JobView(JobSpec, JobState):
    """Both together, as the head tells of a job."""


class StopRequest(TypedDict):
    """`stop.json`."""

    grace: float
    reason: str


class Staged(TypedDict):
    """`staged.json`, on each host: what the job's processes get there."""

    folder: str
    env: Dict[str, str]
    code: str
    python_path: List[str]
    # Of the job's hosts, in order.
    subnets: Dict[str, str]


class LogRecord(TypedDict):
    """One line of `log.jsonl`."""

    time: float
    # rank, driver, raybootstrap, or a helper's name.
    source: str
    rank: Optional[int]
    host: Optional[str]
    text: str
