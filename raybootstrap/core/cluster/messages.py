"""What is asked of the head service and of each host's service. A request's type names the type of its reply.

Any request can be sent twice with no harm, so a caller that gets no answer simply asks again. The annotations are
evaluated, on Python 3.8 too.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, Generic, List, Literal, Optional, Tuple, TypeVar, get_args

from raybootstrap.core.health.records import Cordon, HealthEvent
from raybootstrap.core.jobs.records import HostTrouble, JobRecord, JobSpec, JobState, StopRequest
from raybootstrap.core.jobs.states import State
from raybootstrap.core.progress.samples import HostSample
from raybootstrap.core.records import ProcessIdentity

R = TypeVar("R", covariant=True)
NotifyEvent = Literal["restarted", "waiting", "hung", "failed", "succeeded", "cordoned", "head-lost", "unsafe", "slow"]


class Request(Generic[R]):
    @classmethod
    def reply_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


# From each host to the head.


@dataclass(frozen=True)
class Heartbeat(Request[Optional[float]]):
    """The reply says how long ago the head last heard from a quorum, if it ever has."""

    host: str
    address: str
    # Seconds until the next one.
    interval: float
    is_ray_dead: bool = False
    # The host's sure faults: those that it shows now, and those that were over as they came, like an Xid.
    lasting_faults: List[HealthEvent] = field(default_factory=list)
    passing_faults: List[HealthEvent] = field(default_factory=list)
    # Whether its container has lost the right to its GPUs. The host is then unusable for now, and not to blame.
    lacks_its_gpus: bool = False


@dataclass(frozen=True)
class IsInRay(Request[bool]):
    host: str


# From commands to the head.


@dataclass(frozen=True)
class Accept(Request[JobRecord]):
    """Hands the head a new job, or one that an earlier head had."""

    record: JobRecord
    # The state of the job that it runs after, as the head's disk has it.
    awaited: Optional[State] = None


@dataclass(frozen=True)
class Stop(Request[None]):
    job: str
    stop: StopRequest


@dataclass(frozen=True)
class Describe(Request[List[JobRecord]]):
    """Asks for one job, or for all that are live. A job that ended a while ago is only on the disk."""

    job: Optional[str] = None


@dataclass(frozen=True)
class MergeCordons(Request[None]):
    cordons: List[Cordon]


@dataclass(frozen=True)
class ApplyFence(Request[None]):
    """Returns once Ray holds the cordoned hosts, apart from those that a process has borrowed for a test."""

    borrower: ProcessIdentity
    borrowed: List[str] = field(default_factory=list)
    # False where the head may as well do it in its own time.
    waits: bool = True


@dataclass(frozen=True)
class StopCopying(Request[None]):
    """These ended jobs are about to be deleted. A host that still has one must not give it back to the others."""

    jobs: List[str]


@dataclass(frozen=True)
class ReloadMembers(Request[None]):
    pass


# From a job's controller to the head. Each request that has a state also reports it.


@dataclass(frozen=True)
class ClusterView:
    """All that a controller needs to know of the cluster."""

    # False once the job has another controller, or has ended.
    is_current: bool = True
    stop: Optional[StopRequest] = None
    members: List[str] = field(default_factory=list)
    # Hosts whose heartbeat is overdue, and of them those that have been silent for longer than the job allows.
    silent: List[str] = field(default_factory=list)
    lost: List[str] = field(default_factory=list)
    # Hosts that wait for a new container.
    without_gpus: List[str] = field(default_factory=list)
    has_quorum: bool = True
    cordons: Dict[str, Cordon] = field(default_factory=dict)
    # The hosts that the job must leave to earlier ones.
    promised: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Watch(Request[ClusterView]):
    """Waits until the view is no longer the one that the controller knows."""

    job: str
    state: JobState
    known: Optional[ClusterView] = None


@dataclass(frozen=True)
class Commit(Request[bool]):
    """Waits until the state is stored so safely that the controller may act on it. False if it never will be."""

    job: str
    state: JobState


@dataclass(frozen=True)
class HostAfterAttempt:
    is_ray_dead: bool = False
    # If the job's lease has run out there: how long ago, and after how long a silence.
    expired_ago: Optional[float] = None
    silent_for: float = 0


@dataclass(frozen=True)
class AttemptEnd:
    # The hosts that did not answer are left out.
    hosts: Dict[str, HostAfterAttempt]
    lost: List[str]
    has_quorum: bool
    # If the head service has just stood still, or been away: for how long.
    head_paused: float = 0


@dataclass(frozen=True)
class EndAttempt(Request[AttemptEnd]):
    """Waits until none of the job's processes can still be running on these hosts."""

    job: str
    state: JobState
    hosts: List[str]


@dataclass(frozen=True)
class Notify(Request[None]):
    job: str
    event: NotifyEvent
    text: str


# From a job's controller to a host.


@dataclass(frozen=True)
class SampleJob(Request[HostSample]):
    """Watches the job's processes for so many seconds, with a look at each about once an interval."""

    job: str
    attempt: int
    seconds: float
    interval: float


@dataclass(frozen=True)
class FindTroubles(Request[List[HostTrouble]]):
    job: str
    attempt: int


@dataclass(frozen=True)
class StartHelper(Request[None]):
    """Starts a process that runs operations for the caller. It takes over the connection after the reply."""

    # The job whose code it runs. With none, it runs the service's code, and can import Ray.
    job: Optional[str]
    # It ends once the caller's host has been silent for this long.
    silence_seconds: float


# From the head to a host. Anyone may ask the first.


@dataclass(frozen=True)
class HasQuorum(Request[bool]):
    """Asks whether the host is in touch with a head that has a quorum."""


@dataclass(frozen=True)
class Stored:
    """What a host has that the head's copy of a job lacked."""

    state: Optional[JobState] = None
    stop: Optional[StopRequest] = None


@dataclass(frozen=True)
class StoreJob(Request[Stored]):
    job: str
    state: JobState
    stop: Optional[StopRequest] = None
    # Left out for a host that has it.
    spec: Optional[JobSpec] = None


@dataclass(frozen=True)
class StoreCordons(Request[None]):
    cordons: List[Cordon]


@dataclass(frozen=True)
class EndProcesses(Request[HostAfterAttempt]):
    job: str
    # Tells one round of ending from the next.
    round: Tuple[int, ...]


@dataclass(frozen=True)
class ArchivedJob:
    version: Tuple[int, ...]
    order: Tuple[float, ...]
    is_final: bool
    # The size of each part of its log, by the offset at which the part starts.
    log_parts: Dict[str, int]


@dataclass(frozen=True)
class ListArchive(Request[Optional[Dict[str, ArchivedJob]]]):
    """Lists all jobs, or these and the live ones. None from another host whose home is the head's own."""

    everything: bool
    jobs: List[str]


@dataclass(frozen=True)
class ReadJob(Request[Optional[JobRecord]]):
    job: str


@dataclass(frozen=True)
class LogChunk:
    job: str
    part: int
    offset: int
    # In base64.
    data: str
    # Of the bytes just before the offset, so that two different logs are never joined.
    checksum: int


@dataclass(frozen=True)
class ReadLog(Request[LogChunk]):
    job: str
    part: int
    offset: int


@dataclass(frozen=True)
class AppendLog(Request[Optional[int]]):
    """The reply is the part's size now, or None if the host has another log under that name."""

    chunk: LogChunk


REQUESTS = {kind.__name__: kind for kind in Request.__subclasses__()}
