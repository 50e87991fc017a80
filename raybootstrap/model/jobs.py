"""Jobs: what is asked for, and what became of it."""

from pathlib import Path
from typing import cast

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from raybootstrap.core.jobs.records import GRACE_SECONDS, LOST_AFTER_SECONDS, Cause, FailureRecord
from raybootstrap.core.jobs.records import Launcher as Launcher
from raybootstrap.core.jobs.states import State
from raybootstrap.model.base import Frozen


class JobRequest(Frozen):
    command: tuple[str, ...]
    launcher: Launcher = "ray"
    nproc_per_node: PositiveInt | None = None
    nodes: PositiveInt | None = None
    hosts: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # Shipped. With neither this nor `cwd`, the job gets an empty folder.
    working_dir: Path | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    max_restarts: NonNegativeInt = 0
    timeout: PositiveFloat | None = None
    # Seconds of silence. 0 is never.
    diagnose_after: NonNegativeFloat = 300
    hang_timeout: PositiveFloat | None = None
    recover: bool = False
    lost_after: float = Field(LOST_AFTER_SECONDS, ge=5)
    notify: str | None = None
    checkpoints: str | None = None
    # For this job alone: requirements as pip takes them, and files of them.
    packages: tuple[str, ...] = ()
    requirements: tuple[Path, ...] = ()
    grace: float = GRACE_SECONDS
    may_wait: bool = True
    # For a check, which may run on cordoned hosts.
    tests_cordoned: bool = False


class JobFailure(Frozen):
    summary: str
    host: str | None
    rank: int | None = None
    exit_status: int
    signal: str | None = None
    last_lines: tuple[str, ...]

    def as_record(self) -> FailureRecord:
        return cast(FailureRecord, self.model_dump(mode="json"))


class Attempt(Frozen):
    number: int
    hosts: tuple[str, ...]
    started: float
    ended: float | None = None
    # None unless it failed.
    cause: Cause | None = None
    failure: JobFailure | None = None
    evidence: str = ""


class Job(Frozen):
    id: str
    launcher: Launcher
    command: tuple[str, ...]
    state: State
    submitted: float
    ended: float | None = None
    # None until it has ended.
    exit_status: int | None = None
    attempt: int = 0
    hosts: tuple[str, ...] = ()
    # The ranks of this attempt that have ended.
    exited: tuple[int, ...] = ()
    folders: dict[str, str] = {}
    cwd: str | None = None
    message: str = ""
    failure: JobFailure | None = None
    recover: bool = False
    attempts: tuple[Attempt, ...] = ()


class LogLine(Frozen):
    time: float
    source: str
    rank: int | None = None
    host: str | None = None
    text: str
