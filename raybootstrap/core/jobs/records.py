"""What is stored of a job.

A stored key is never renamed, and a new one has a default. The annotations are evaluated, on Python 3.8 too.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Dict, List, Literal, Optional, Tuple, TypedDict

from raybootstrap.core.jobs import states
from raybootstrap.core.jobs.states import State
from raybootstrap.core.jobs.waits import Wait, WaitKind

Launcher = Literal["ray", "torch", "node", "mpi"]
# Between SIGTERM and the kill, so that a checkpoint can be written.
GRACE_SECONDS = 100
# Under --recover, a host that is silent for this long is lost. Other jobs can't replace it for free, and wait longer.
LOST_AFTER_SECONDS, LOST_WITHOUT_RECOVERY_SECONDS = 20, 60
# Under --recover, an attempt with no sign of progress for this long is restarted.
HANG_SECONDS = 1800
# `jobs` shows the live ones, and so many of the latest.
RECENT = 20
JOB_FOLDER = re.compile(r"/\.raybootstrap/clusters/[^/]+/jobs/[^/]+/work/?$")
Cause = Literal["program", "hardware", "hang", "unknown"]
FailureKind = Literal[
    # One of the job's processes exited, or a signal killed it.
    "exit",
    "out-of-memory",
    "hang",
    "host-lost",
    # A host lost touch with the head, and ended its own ranks.
    "lease-expired",
    "head-lost",
    # One of raybootstrap's or Ray's own processes ended, or could not start.
    "helper-ended",
    # The resumed script read a note that did not belong with its save.
    "stale-note",
    # It looked for one that would have followed its first save, so its saves since then do not count.
    "cut-first-save",
    "bug",
    # The record is older than these kinds.
    "unknown",
]


class SlotRecord(TypedDict):
    """What a job takes on one host."""

    host: str
    address: str
    processes: int
    gpus: int


@dataclass(frozen=True)
class JobOptions:
    """The options of `submit` that the hosts act on. Both the request and the stored spec inherit them."""

    command: Tuple[str, ...] = ()
    launcher: Launcher = "ray"
    nproc_per_node: Optional[int] = None
    exclude: Tuple[str, ...] = ()
    cwd: Optional[str] = None
    max_restarts: int = 0
    timeout: Optional[float] = None
    # Both are seconds, and 0 is never.
    diagnose_after: float = 300
    hang_timeout: Optional[float] = None
    recover: bool = False
    lost_after: float = LOST_AFTER_SECONDS
    notify: Optional[str] = None
    name: Optional[str] = None
    # A job that must succeed first.
    after: Optional[str] = None
    # The only file or folder that its snapshots hold. Without it they hold all that it writes in its folder.
    checkpoints: Optional[str] = None
    # The job whose snapshots it goes on from, after `resubmit --in-place`.
    continues: Optional[str] = None
    # From a runtime env: the variables in whose values each host fills in ${NAME}, and as JSON what only Ray acts on.
    expanded: Tuple[str, ...] = ()
    ray_runtime_env: Optional[str] = None
    grace: float = GRACE_SECONDS
    # False for a check, which ends as `busy` where it would have to wait for GPUs.
    may_wait: bool = True
    # For a check, which may run on cordoned hosts.
    tests_cordoned: bool = False

    @property
    def is_driver(self) -> bool:
        return self.launcher == "ray"

    @property
    def may_restart(self) -> bool:
        return self.recover or self.max_restarts > 0

    @property
    def has_snapshots(self) -> bool:
        return self.may_restart or self.checkpoints is not None

    @property
    def is_restored(self) -> bool:
        """Whether a restore comes first. In an earlier job's folder, that gives every host the last save."""
        return self.has_snapshots or bool(self.continues and not self.borrows_its_folder)

    @property
    def borrows_its_folder(self) -> bool:
        """Whether its snapshots cover a folder of the user's. `resubmit --in-place` names an earlier job's."""
        return bool(self.cwd and not self.checkpoints and not JOB_FOLDER.search(self.cwd))

    @property
    def hang_seconds(self) -> float:
        """For how long an attempt may make no progress. 0 is for ever."""
        return HANG_SECONDS * self.recover if self.hang_timeout is None else self.hang_timeout

    @property
    def silence_limit(self) -> float:
        """For how many seconds one of its hosts may be silent before it counts as lost."""
        return self.lost_after if self.recover else LOST_WITHOUT_RECOVERY_SECONDS


@dataclass(frozen=True)
class JobSpec(JobOptions):
    """`job.json`: what was submitted."""

    id: str = ""
    # The user who submitted it, on the control machine.
    owner: Optional[str] = None
    # Names the folder of its own packages.
    packages: Optional[str] = None
    # As `model.jobs.JobRequest`, less the variables' values. Only the control machine reads it.
    request: Dict[str, Any] = field(default_factory=dict)
    # The job takes the first `nodes` of these that are free.
    slots: List[SlotRecord] = field(default_factory=list)
    nodes: int = 0
    folders: Dict[str, str] = field(default_factory=dict)
    # The head that accepted it fills these in: its epoch, and the time by its clock.
    submitted_in_epoch: int = 0
    submitted: float = 0
    # The run of the cluster that it was submitted to.
    instance: str = ""

    @property
    def order(self) -> Tuple[int, float]:
        """Sorts jobs by submission, without comparing the clocks of two heads."""
        return self.submitted_in_epoch, self.submitted


@dataclass(frozen=True)
class HostTrouble:
    """What was wrong with a host when an attempt failed."""

    # Those with `other` are disks and mounts that the job is not known to use.
    kind: Literal["disk", "mount", "other-disk", "other-mount", "limit", "memory-killer"]
    host: str
    message: str
    remedy: str


@dataclass(frozen=True)
class FailureRecord:
    summary: str
    kind: FailureKind = "unknown"
    host: Optional[str] = None
    rank: Optional[int] = None
    exit_status: int = 1
    signal: Optional[str] = None
    last_lines: Tuple[str, ...] = ()
    troubles: Tuple[HostTrouble, ...] = ()
    # From then on these are part of the job's saves.
    notes_read: Tuple[str, ...] = ()


@dataclass(frozen=True)
class AttemptRecord:
    number: int
    hosts: List[str]
    started: float
    ended: Optional[float] = None
    # None unless it failed.
    cause: Optional[Cause] = None
    failure: Optional[FailureRecord] = None
    # Why that is taken for the cause.
    evidence: str = ""
    # Whether it was one of raybootstrap's or Ray's own processes that ended.
    is_ours: bool = False
    # Of the head that ran it.
    epoch: int = 0
    # When the snapshot that it started from was saved.
    resumed_from: Optional[float] = None
    # How much of its time a later attempt had to do again.
    seconds_lost: float = 0
    # Whether it went on saving weights, and no snapshot could be taken of them.
    has_missed_saves: bool = False
    # How far it got: a digest of its newest snapshot, the most collectives of one rank, and the steps that it printed.
    saved: str = ""
    collectives: int = 0
    reached: Dict[str, int] = field(default_factory=dict)
    # The host that its error points at. The job then prefers any other.
    suspect: Optional[str] = None
    # For a driver with snapshots: the hosts that were there for its tasks and actors.
    worker_hosts: List[str] = field(default_factory=list)
    # Whether it went on from a restore and took no snapshots, so that all earlier ones are out of date.
    is_unprotected: bool = False

    @property
    def notes_read(self) -> Tuple[str, ...]:
        """Is empty unless the attempt was ended over its restore, and so says nothing of the job."""
        return self.failure.notes_read if self.failure else ()


@dataclass(frozen=True)
class Progress:
    # Of a typical rank. None where the ranks have no flight recorder.
    collectives_per_second: Optional[float]
    # When it last showed a sign of progress of any kind.
    last_advanced: float


@dataclass(frozen=True)
class SafeSnapshot:
    """The newest snapshot that would outlive the loss of a host. Its hosts have its manifest."""

    id: str
    saved: float
    bytes: int
    hosts: List[str]
    # Its largest file or its folder, for a person.
    name: str = ""


@dataclass(frozen=True)
class JobState:
    """`state.json`: what has become of it."""

    state: State
    # When this was written.
    at: float = 0
    ended: Optional[float] = None
    # None until it has ended.
    exit_status: Optional[int] = None
    attempt: int = 0
    hosts: List[str] = field(default_factory=list)
    # The ranks of this attempt that have ended.
    exited: List[int] = field(default_factory=list)
    message: str = ""
    waits_for: Optional[WaitKind] = None
    failure: Optional[FailureRecord] = None
    attempts: List[AttemptRecord] = field(default_factory=list)
    checkpoint: Optional[SafeSnapshot] = None
    # Why its work is not safe, for as long as that holds.
    warnings: List[str] = field(default_factory=list)
    # Of the attempt that runs.
    progress: Optional[Progress] = None
    # The ranks that have been noted as slow.
    slow_ranks: List[int] = field(default_factory=list)
    # Whether `failure` is why it ended. None in the records of releases that did not store it.
    ended_by_failure: Optional[bool] = None
    # The job's folder on each host that joined while its driver ran.
    joined: Dict[str, str] = field(default_factory=dict)
    # Since its first attempt began, for `--timeout`.
    seconds_used: float = 0
    # The epoch of the head that wrote this, how many controllers the job has had, and how often it has changed.
    epoch: int = 0
    term: int = 0
    saves: int = 0
    # An ending that too few hosts have stored yet. Nobody is told of it, since another head may never see it.
    is_tentative: bool = False

    @property
    def has_ended(self) -> bool:
        return self.exit_status is not None

    @property
    def outdates_snapshots(self) -> bool:
        """Whether the files that it has left are later than every snapshot of its folder."""
        return self.state == "succeeded" or any(attempt.is_unprotected for attempt in self.attempts)

    @property
    def is_final(self) -> bool:
        return self.has_ended and not self.is_tentative

    @property
    def version(self) -> Tuple[bool, int, bool, int, int]:
        """Of two copies, the one with the greater version counts. `lost` only says that the ending was not seen."""
        return self.is_final and self.state != "lost", self.epoch, self.has_ended, self.term, self.saves

    def changed(self, now: float, **changes: Any) -> "JobState":
        if "state" in changes:
            states.check_transition(self.state, changes["state"])
        return replace(self, at=now, saves=self.saves + 1, **changes)

    def waiting(self, now: float, wait: Wait) -> "JobState":
        return self.changed(now, state="waiting", waits_for=wait.kind, message=str(wait))

    def ending(self, now: float, state: State, message: str, exit_status: Optional[int] = None) -> "JobState":
        status = states.EXIT_STATUS[state] if exit_status is None else exit_status
        # The last sign of an attempt that nobody saw end is this state's own time.
        attempts = [replace(attempt, ended=self.at) if attempt.ended is None else attempt for attempt in self.attempts]
        ending = {"state": state, "message": message, "waits_for": None, "ended": now, "exit_status": status}
        return self.changed(now, attempts=attempts, **ending)


@dataclass(frozen=True)
class StopRequest:
    """`stop.json`."""

    grace: float
    reason: str
    # Whether too few hosts are known to have it for every later head to see it.
    is_tentative: bool = False


@dataclass(frozen=True)
class JobRecord:
    spec: JobSpec
    state: JobState
    stop: Optional[StopRequest] = None

    def merged(self, other: Optional["JobRecord"]) -> "JobRecord":
        """Joins two copies of one job's record. It has the newer state, and a stop that either has."""
        if other is None:
            return self
        state = other.state if other.state.version > self.state.version else self.state
        stop = self.stop or other.stop
        if stop and stop.is_tentative and other.stop and not other.stop.is_tentative:
            stop = replace(stop, is_tentative=False)
        return JobRecord(self.spec, state, stop)


@dataclass(frozen=True)
class Staged:
    """`staged.json`, on each host: what the job's processes get there."""

    folder: str
    env: Dict[str, str]
    code: str
    python_path: List[str]
    # Of the job's hosts, in order.
    subnets: Dict[str, str]
    packages: Optional[str] = None
    expanded: Tuple[str, ...] = ()


@dataclass(frozen=True)
class Restaging:
    """`restaging.json` in every host's home, until a job that recovers ends: what staging it again takes."""

    env: Dict[str, str]
    subnets: Dict[str, str]


class LogRecord(TypedDict):
    """One line of `log.jsonl`."""

    time: float
    # rank, driver, raybootstrap, or a helper's name.
    source: str
    rank: Optional[int]
    host: Optional[str]
    text: str
