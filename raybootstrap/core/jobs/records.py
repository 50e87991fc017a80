"""What is stored of a job.

A running job keeps the code of the release that submitted it, so keys are never renamed or removed, and a new key
has a default. The annotations are evaluated, to check what is read, and so are written as Python 3.8 needs them.
"""

from typing import Any, Dict, List, Literal, Optional, Tuple, TypedDict

from raybootstrap.core.jobs.states import State

Launcher = Literal["ray", "torch", "node", "mpi"]
# Between SIGTERM and the kill, so that a checkpoint can be written.
GRACE_SECONDS = 100
# Under --recover, a host that is silent for this long is lost.
LOST_AFTER_SECONDS = 20
# `jobs` shows the live ones, and so many of the latest.
RECENT = 20
Cause = Literal["program", "hardware", "hang", "unknown"]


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
    recover: bool
    lost_after: float
    notify: Optional[str]
    checkpoints: Optional[str]
    name: Optional[str]
    # The user who submitted it, on the control machine.
    owner: Optional[str]
    # The id of a job that must succeed first.
    after: Optional[str]
    # Names the folder of its own packages.
    packages: Optional[str]
    # As `model.jobs.JobRequest`, less the variables' values. Only the control machine reads it.
    request: Dict[str, Any]
    # The job takes the first `nodes` of these that are free.
    slots: List[SlotRecord]
    nodes: int
    folders: Dict[str, str]
    # The head fills these two in.
    submitted: float
    instance: str


SPEC_DEFAULTS: Dict[str, Any] = {
    "tests_cordoned": False,
    "recover": False,
    "lost_after": LOST_AFTER_SECONDS,
    "notify": None,
    "checkpoints": None,
    "name": None,
    "owner": None,
    "after": None,
    "packages": None,
    "request": {},
}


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
        recover=False,
        lost_after=LOST_AFTER_SECONDS,
        notify=None,
        checkpoints=None,
        name=None,
        owner=None,
        after=None,
        packages=None,
        request={},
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


class AttemptRecord(TypedDict):
    number: int
    hosts: List[str]
    started: float
    ended: Optional[float]
    # None unless it failed.
    cause: Optional[Cause]
    failure: Optional[FailureRecord]
    # Why that is taken for the cause.
    evidence: str
    # Whether it was one of raybootstrap's or Ray's own processes that ended.
    is_ours: bool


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
    attempts: List[AttemptRecord]
    # Which of two copies is newer: how many controllers it has had before, and how often this one has saved.
    term: int
    saves: int
    # The term in which its log began. A new head that does not share the old one's home begins another.
    log_term: int


def new_state() -> JobState:
    return JobState(
        state="pending",
        at=0,
        ended=None,
        exit_status=None,
        attempt=0,
        hosts=[],
        exited=[],
        message="",
        failure=None,
        attempts=[],
        term=0,
        saves=0,
        log_term=0,
    )


class JobView(JobSpec, JobState):
    """Both together, as the head tells of a job."""

    # In the line, from 1.
    position: Optional[int]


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
    packages: Optional[str]
    # Of the job's hosts, in order.
    subnets: Dict[str, str]


class JobCopy(TypedDict):
    """`recover/JOB@HOST.json` in every host's home: all that another head needs to go on with a job."""

    spec: JobSpec
    state: JobState
    # Emptied when the job ends.
    env: Dict[str, str]
    subnets: Dict[str, str]


def age_of(state: JobState) -> Tuple[int, int]:
    return state["term"], state["saves"]


class LogRecord(TypedDict):
    """One line of `log.jsonl`."""

    time: float
    # rank, driver, raybootstrap, or a helper's name.
    source: str
    rank: Optional[int]
    host: Optional[str]
    text: str
