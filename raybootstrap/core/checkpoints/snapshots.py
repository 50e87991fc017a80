"""A snapshot: a job's protected files on all of its hosts, as they were between two saves."""

from __future__ import annotations

import hashlib
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List, Literal, NamedTuple, Sequence

from raybootstrap.core.codec import WrongShape

# `save` is what a restart needs. `older` belongs to a save that a later one has superseded. `log` is no part of a save.
# `report` has a pace of its own, like a note of progress or a list of finished work, and yet a restart needs it.
Role = Literal["save", "older", "log", "report"]
# `first` is a first save, which no other has shown to be whole. `part` is one that the job went on to add files to.
Standing = Literal["whole", "first", "part"]
# How one save went: its bursts of writes in order, each with how many files of each kind it wrote.
Shape = List[Dict[str, int]]


class SavedFile(NamedTuple):
    # From the job's folder. Under `--checkpoints` it may be absolute, or begin with `~`.
    name: str
    size: int
    mtime_ns: int
    mode: int
    # Where a link leads. It is empty for a file.
    target: str
    # The host that wrote it, or the one that took that host's ranks.
    writer: str
    # Names its copies. A file that has not changed has the same id in every snapshot.
    id: str
    # Rises with each save of the job.
    save: int = 0
    role: Role = "save"
    # Empty for a file that was left where it lay, unread.
    sha256: str = ""

    @property
    def is_needed(self) -> bool:
        return self.role in ("save", "report")

    @property
    def has_its_own_pace(self) -> bool:
        return self.role in ("log", "report")


class Hazards(NamedTuple):
    """What the job has been seen to do to its earlier saves."""

    # The patterns of files whose names come again, and of those that then are new files, which spares a link.
    rewritten: Sequence[str] = ()
    replaced: Sequence[str] = ()
    deletes_early: bool = False


class TrialRecord(NamedTuple):
    """What is known of the saves in one folder of a driver's, as the manifest's own fields say it of the whole job."""

    habits: Sequence[Shape] = ()
    standing: Standing = "whole"
    step_patterns: Sequence[str] = ()
    # Whether its saves are judged apart from the rest.
    has_its_own_pace: bool = False
    # When it saved last, on a clock that only the other records share.
    saves: Sequence[float] = ()

    @property
    def patterns(self) -> set[str]:
        return {pattern for shape in self.habits for burst in shape for pattern in burst}


class NoteRecord(NamedTuple):
    """Of a note or a log that keeps pace with the saves."""

    # Whether the job writes it after each save's weights, and before them.
    follows: bool
    precedes: bool
    # Whether the snapshot lacks the version that belongs with its save.
    is_due: bool
    # From one save to the next, or 0 if that is not known.
    steps: int
    seconds: float


@dataclass(frozen=True)
class Manifest:
    # Of two snapshots the later has the greater order: the job's own `order`, the attempt, and a counter.
    order: tuple[int, ...]
    # By the head's clock.
    saved: float
    # The attempt's hosts, by rank.
    hosts: list[str]
    files: list[SavedFile]
    # The job's latest saves, by which the next attempt knows a cut one.
    habits: list[Shape] = field(default_factory=list)
    standing: Standing = "whole"
    hazards: Hazards = field(default_factory=Hazards)
    # Those whose bare numbers have turned out to be steps.
    step_patterns: list[str] = field(default_factory=list)
    # By the keys of `trial_names`. That of the rest of the job says only when it saved.
    trials: dict[str, TrialRecord] = field(default_factory=dict)
    # Checkpoints that several hosts have ever saved together under one name, so that each has its own.
    own_names: list[str] = field(default_factory=list)
    # In the manifest that a job leaves as it succeeds: the hosts where it has written nothing but logs.
    idle_hosts: list[str] = field(default_factory=list)
    # The other hosts have not met rank 0's since it wrote its markers and results of this time or later. 0 for none.
    unmet_since_ns: int = 0
    # Whether its ranks have made any of torch's.
    has_collectives: bool = False
    notes: dict[str, NoteRecord] = field(default_factory=dict)
    # Whether it is the job's first save, and training was not seen to go on after it.
    may_lack_a_note: bool = False

    @property
    def id(self) -> str:
        return "-".join(map(str, self.order))

    @property
    def needed(self) -> list[SavedFile]:
        return [file for file in self.files if file.is_needed]

    @property
    def saved_files(self) -> list[SavedFile]:
        return [file for file in self.files if file.role == "save"]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.needed)

    @property
    def digest(self) -> str:
        """Is equal for two snapshots of the same saves, whichever hosts have them. Empty for one of logs alone."""
        files = sorted({(file.name, file.sha256 or f"{file.size} {file.mtime_ns}") for file in self.saved_files})
        return hashlib.sha256(ascii(files).encode()).hexdigest()[:16] if files else ""

    def to_json(self) -> dict[str, Any]:
        """Files stay rows, since there may be very many."""
        return dict(vars(self))

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Manifest:
        try:
            manifest = cls(tuple(value["order"]), value["saved"], value["hosts"], [], value["habits"])
            files = [_file_of(*row) for row in value["files"]]
            rewritten, replaced, deletes_early, *_ = value.get("hazards", Hazards())
            hazards = Hazards(tuple(rewritten), tuple(replaced), deletes_early)
            standing, step_patterns = value.get("standing", "whole"), value.get("step_patterns", [])
            trials = {key: TrialRecord(*row[:5]) for key, row in value.get("trials", {}).items()}
            manifest = replace(manifest, files=files, standing=standing, hazards=hazards)
            manifest = replace(manifest, idle_hosts=value.get("idle_hosts", []))
            manifest = replace(manifest, unmet_since_ns=value.get("unmet_since_ns", 0))
            manifest = replace(manifest, has_collectives=value.get("has_collectives", False))
            notes = {name: NoteRecord(*row[:5]) for name, row in value.get("notes", {}).items()}
            manifest = replace(manifest, notes=notes, may_lack_a_note=value.get("may_lack_a_note", False))
            return replace(manifest, step_patterns=step_patterns, trials=trials, own_names=value.get("own_names", []))
        except (KeyError, TypeError) as error:
            raise WrongShape(f"a manifest lacks {error}") from None


def _file_of(
    name: str,
    size: int,
    mtime_ns: int,
    mode: int,
    target: str,
    writer: str,
    identity: str,
    save: int,
    role: Any,
    sha256: str,
    *_: object,
) -> SavedFile:
    """All files share the few words that they have in common. A later release may have added to the row."""
    shared_role: Any = sys.intern(role)
    return SavedFile(name, size, mtime_ns, mode, target, sys.intern(writer), identity, save, shared_role, sha256)


def without(shape: Shape, is_left_out: Callable[[str], bool]) -> Shape:
    bursts = ({pattern: count for pattern, count in burst.items() if not is_left_out(pattern)} for burst in shape)
    return [burst for burst in bursts if burst]


def renamed(shape: Shape, old: str, new: str) -> Shape:
    return [{new if pattern == old else pattern: count for pattern, count in burst.items()} for burst in shape]


def order_of(snapshot: str) -> tuple[int, ...]:
    return tuple(int(number) for number in snapshot.split("-"))


def file_id(writer: str, name: str, size: int, mtime_ns: int) -> str:
    return hashlib.sha256(ascii((writer, name, size, mtime_ns)).encode()).hexdigest()[:24]
