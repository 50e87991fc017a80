"""Jobs: what is asked for, and what became of it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import (
    LOST_AFTER_SECONDS,
    Cause,
    FailureKind,
    FailureRecord,
    HostTrouble,
    JobOptions,
)
from raybootstrap.core.jobs.records import Launcher as Launcher
from raybootstrap.core.jobs.states import State
from raybootstrap.core.jobs.waits import WaitKind
from raybootstrap.model.base import Frozen


class JobRequest(Frozen, JobOptions):
    """A job to submit: JobOptions with validated ranges, and the options that only the control machine uses."""

    nproc_per_node: PositiveInt | None = None
    max_restarts: NonNegativeInt = 0
    timeout: PositiveFloat | None = None
    diagnose_after: NonNegativeFloat = JobOptions.diagnose_after
    hang_timeout: NonNegativeFloat | None = None
    lost_after: float = Field(LOST_AFTER_SECONDS, ge=5)

    nodes: PositiveInt | None = None
    hosts: tuple[str, ...] = ()
    # The folder to ship. With neither this nor `cwd`, the job gets an empty folder.
    working_dir: Path | None = None
    env: dict[str, str] = {}
    # The files that `env` was read from, which are not shipped.
    env_files: tuple[Path, ...] = Field((), exclude=True)
    # Patterns, as in .rayignore, and modules from elsewhere that are shipped too.
    unshipped: tuple[str, ...] = Field((), exclude=True)
    modules: tuple[Path, ...] = Field((), exclude=True)
    # For this job alone: requirements as pip takes them, and files of them.
    packages: tuple[str, ...] = ()
    requirements: tuple[Path, ...] = ()
    # False for a shell that needs only a job's folder.
    takes_gpus: bool = True


class JobFailure(Frozen):
    summary: str
    kind: FailureKind = "unknown"
    host: str | None
    rank: int | None = None
    exit_status: int
    signal: str | None = None
    last_lines: tuple[str, ...]
    # What was wrong with its hosts at that moment.
    troubles: tuple[HostTrouble, ...] = ()

    def as_record(self) -> FailureRecord:
        return FailureRecord(**dict(self))


class Attempt(Frozen):
    number: int
    hosts: tuple[str, ...]
    started: float
    ended: float | None = None
    # None unless it failed.
    cause: Cause | None = None
    failure: JobFailure | None = None
    evidence: str = ""
    # When the snapshot that it started from was saved.
    resumed_from: float | None = None
    # How much of its time a later attempt had to do again.
    seconds_lost: float = 0
    # For a driver with snapshots: the hosts that were there for its tasks and actors.
    worker_hosts: tuple[str, ...] = ()
    # Whether it went on from a restore, and took no snapshots.
    is_unprotected: bool = False


class Checkpoint(Frozen):
    """The newest snapshot that would outlive the loss of a host."""

    saved: float
    bytes: int
    hosts: tuple[str, ...]
    # Its folder, or its largest file.
    name: str = ""


class Progress(Frozen):
    # Of a typical rank. None where the ranks have no flight recorder.
    collectives_per_second: float | None
    # When it last showed a sign of progress of any kind.
    last_advanced: float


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
    # Whether `failure` is why it ended, and not just an earlier attempt's.
    ended_by_failure: bool = Field(False, exclude=True)
    recover: bool = False
    lost_after: float = LOST_AFTER_SECONDS
    attempts: tuple[Attempt, ...] = ()
    checkpoint: Checkpoint | None = None
    # None unless an attempt is running, and has been sampled.
    progress: Progress | None = None
    # Why its work is not safe.
    warnings: tuple[str, ...] = ()
    # The job whose folder and snapshots it goes on from.
    continues: str | None = None
    name: str | None = None
    owner: str | None = None
    after: str | None = None
    # Its position in the queue, from 1. None unless it is queued.
    position: int | None = None
    # The GPUs that it holds, held or waits for. For a Ray driver, those that its actors hold now.
    gpus: int = 0
    # What a Ray driver has asked Ray for, and not got yet.
    unplaced: tuple[str, ...] = ()
    # `ray` is `ray job submit`, and `shell` a driver that called ray.init() by itself.
    started_by: Literal["raybootstrap", "ray", "shell"] = "raybootstrap"
    # Of a driver that we did not start: Ray's number for it, and its process.
    ray_id: str | None = Field(None, exclude=True)
    pid: int | None = Field(None, exclude=True)
    exclude: tuple[str, ...] = Field((), exclude=True)
    waits_for: WaitKind | None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _count_gpus(cls, view: Any) -> Any:
        if not isinstance(view, dict) or "slots" not in view:
            return view
        slots = [slot for slot in view["slots"] if slot["host"] in view["hosts"]] or view["slots"][: view["nodes"]]
        return {**view, "gpus": sum(slot["gpus"] for slot in slots)}

    @property
    def hosts_at_work(self) -> tuple[str, ...]:
        """The hosts where it may have processes and files. A driver's actors may be on any."""
        return tuple(self.folders) if self.launcher == "ray" else self.hosts

    @property
    def ray_number(self) -> str | None:
        """What marks the processes of a job that we did not start. Empty while it has no driver, and None for ours."""
        return None if self.started_by == "raybootstrap" else self.ray_id or ""

    def advice(self) -> str:
        """Returns the cause and remedy that a failed job's last lines point to, or an empty string."""
        return root_cause.advice(self.failure.as_record()) if self.failure and self.state == "failed" else ""

    def seconds_run(self, now: float) -> float:
        """Returns the total time of its attempts. Release 1 stored none, so all of such a job's time counts."""
        end = self.ended or now
        if not self.attempts and self.owner is None:
            return max(0, end - self.submitted) if self.hosts else 0
        return sum(max(0, (attempt.ended or end) - attempt.started) for attempt in self.attempts)

    def seconds_trained(self, now: float) -> float:
        """Counts its attempts' time, less the work that a restart lost."""
        return max(0, self.seconds_run(now) - sum(attempt.seconds_lost for attempt in self.attempts))


class LogLine(Frozen):
    time: float
    source: str
    rank: int | None = None
    host: str | None = None
    text: str
