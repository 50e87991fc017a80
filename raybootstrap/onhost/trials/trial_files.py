"""The files by which the mailbox, the forker and a test's ranks talk. Annotations are evaluated, on Python 3.8 too."""

from pathlib import Path
from typing import Dict, List, Literal, Optional, TypedDict, Union

from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.store import job_files
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_record, write_record

POLL_SECONDS = 0.05


class TrialOrder(TypedDict):
    """`LOCAL.order`: to the forker."""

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


class Director(TypedDict):
    """`director`: from the agent or helper that drives the test, to all."""

    process: ProcessIdentity
    # A forker that it started before the job.
    early_forker: Optional[ProcessIdentity]
    # What the ranks exit with. None until the test is over.
    status: Optional[int]


class Rank(TypedDict):
    """`LOCAL.rank`: from a rank, whose trials get its variables and folder."""

    process: ProcessIdentity
    env: Dict[str, str]
    cwd: str
    # Whether the forker has imported torch.
    is_ready: bool


class TrialProcess(TypedDict):
    """`LOCAL.trial`: from the forker, of a rank's latest trial."""

    process: ProcessIdentity
    number: int
    status: Optional[int]


class TrialFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_job(cls, node: NodeRecord, job: str) -> "TrialFiles":
        return cls(job_files.private_dir(node, job) / "trials")

    def write(self, name: str, record: object) -> None:
        write_record(self.folder / name, record, sync=False)

    def director(self) -> Optional[Director]:
        return read_record(self.folder / "director", Director)

    def forker(self) -> Optional[ProcessIdentity]:
        """The forker writes this once it has imported torch."""
        return read_record(self.folder / "forker", ProcessIdentity)

    def early_forker(self) -> Optional[processes.Process]:
        director = self.director()
        return processes.recognise(director["early_forker"]) if director else None

    def rank(self, local: int) -> Optional[Rank]:
        return read_record(self.folder / f"{local}.rank", Rank)

    def trial(self, local: int) -> Optional[TrialProcess]:
        return read_record(self.folder / f"{local}.trial", TrialProcess)


def process_of(record: Union[Director, Rank, TrialProcess, None]) -> Optional[processes.Process]:
    """Returns the process that a record names, if it still runs."""
    return processes.recognise(record["process"]) if record else None
