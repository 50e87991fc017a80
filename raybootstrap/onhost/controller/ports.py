"""All that a job's controller needs of the head's service, of Ray and of the disk.

`services.py` has the real ones, and `tests/simulation` stands in for Ray.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple, Protocol, Sequence, TypeVar

from raybootstrap.core.cluster.messages import ClusterView, Request
from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.jobs.placement import RayNode
from raybootstrap.core.jobs.records import FailureRecord, HostTrouble, JobState, LogRecord, SafeSnapshot, SlotRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.core.progress.samples import HostSample
from raybootstrap.onhost.controller.executors import Executors, IsLost

R = TypeVar("R")
# It is told what is waited for, or None while it is too soon to say. It may raise to give up.
OnWait = Callable[["Wait | None"], None]


class Log(Protocol):
    def write(self, records: list[LogRecord]) -> None: ...

    def show_bars(self, bars: list[LogRecord]) -> None: ...

    def note(self, text: str) -> None: ...

    def sync(self) -> None: ...


class Ray(Protocol):
    def alive_nodes(self) -> dict[str, RayNode]: ...

    def reserve(
        self,
        candidates: list[SlotRecord],
        count: int,
        on_wait: OnWait,
        cordoned: Callable[[], Collection[str]] = tuple,
        promised: Callable[[], Collection[str]] = tuple,
        is_lost: IsLost | None = None,
    ) -> Executors:
        """Takes the first `count` candidates that are free. Raises NeverFits if too few are alive."""

    def on_the_head(self, excluded: Collection[str]) -> Executors:
        """Readies the head for a driver, and keeps its actors off the excluded hosts."""

    def hold(self, hosts: Collection[str]) -> None:
        """Takes these hosts' CPUs and GPUs, and gives back those that the last call took."""

    def test(self, executors: Executors, *, each_gpu: bool = False) -> Verdict | None:
        """Runs the collective test between attempts. None if it can't be run, since there is no torch."""


class Monitor(Protocol):
    """Hosts that do not answer in time are left out."""

    def sample(self, hosts: Sequence[str], attempt: int, seconds: float, interval: float) -> dict[str, HostSample]:
        """Returns after so many seconds."""

    def troubles(self, hosts: Sequence[str], attempt: int) -> list[HostTrouble]: ...

    def host_at(self, address: str) -> str | None: ...


class Unresumable(Exception):
    """The job has saved, and no whole save is left."""


class Resumption(NamedTuple):
    # When the snapshot that the attempt starts from was saved.
    saved: float | None = None
    # What the job does in place of resuming from its newest save, and why.
    setback: str = ""
    # Whether the job is known to resume from its snapshots, and not from storage of its own.
    relies_on_snapshots: bool = False
    warnings: Sequence[str] = ()
    # As in an attempt's record.
    is_unprotected: bool = False


class Safety(NamedTuple):
    checkpoint: SafeSnapshot | None
    warnings: list[str]
    # These are as in an attempt's record, and in the job's state.
    has_missed_saves: bool = False
    joined: Mapping[str, str] = {}
    worker_hosts: Sequence[str] = ()


class Ending(NamedTuple):
    """How an attempt ended that did not succeed."""

    lost: Sequence[str] = ()
    # Whether its first failure was an exit, and no signal.
    has_exited: bool = False
    # Whether it was asked to stop, and each rank then ended by itself.
    was_stopped: bool = False


class Snapshots(Protocol):
    def begin(self, state: JobState, view: Callable[[], ClusterView], on_wait: OnWait) -> Resumption:
        """Restores a snapshot for the state's last attempt, and starts taking new ones.

        Raises NotReady and Unresumable.
        """

    def safety(self) -> Safety | None:
        """None while no snapshots are being taken."""

    def lost_save(self) -> FailureRecord | None:
        """Returns what has parted the job from its save, which only a restart brings back.

        That is the loss of a driver's host or worker that has saved, or the read of a note of another save.
        """

    def note_output(self, records: list[LogRecord]) -> None: ...

    def pause(self) -> None:
        """From now on, nothing that the ranks do proves a save."""

    def end(self, ending: Ending) -> None: ...

    def digest(self) -> str:
        """Names the content of the newest snapshot. It is empty if there is none."""

    def delete(self) -> None:
        """Deletes the copies, once the job's success is on record."""


class Services(Protocol):
    head_name: str
    log: Log
    ray: Ray
    barrier_address: str
    checkpoints: Snapshots | None
    monitor: Monitor | None

    def ask_head(self, request: Request[R], seconds: float) -> R:
        """Raises Unanswered."""

    def borrow(self, hosts: list[str]) -> None:
        """Has Ray's hold on these cordoned hosts lifted for a test. An empty list gives them back."""

    def in_background(self, work: Callable[[], Any]) -> None: ...

    def subnets(self) -> dict[str, str]: ...

    def diagnose(self) -> Diagnosis: ...
