"""What a host reports of a job's protected files and its processes."""

from __future__ import annotations

import math
from bisect import bisect
from collections import Counter
from functools import reduce
from operator import or_
from typing import Any, Collection, Dict, Mapping, NamedTuple, Sequence, Tuple

FOLDER_SIZE = -1
# A script that replays a CUDA graph makes up to so many steps as it records it, and none that can be seen after that.
WARM_UP_STEPS = 12
# The clock of files is coarse, so the step that follows a write may seem to have come before it.
TIED_STEPS = 1
# A host, and a file's name there.
Place = Tuple[str, str]
# When an optimizer stepped, in nanoseconds by its host's clock, and how often its process then had.
Step = Tuple[int, int]


class Stamp(NamedTuple):
    """Changes whenever its file does."""

    size: int
    mtime_ns: int = 0
    mode: int = 0
    # Where a link leads.
    target: str = ""

    @property
    def is_folder(self) -> bool:
        return self.size == FOLDER_SIZE


Listing = Dict[str, Stamp]


def listing_of(rows: Mapping[str, Sequence[Any]]) -> Listing:
    return {name: Stamp(*row) for name, row in rows.items()}


class Sample(NamedTuple):
    # All that the job has written or was given. It is the same object for as long as nothing changes.
    listing: Listing
    # The host's own time, to compare with the files' times.
    now_ns: int = 0
    being_written: Collection[str] = ()
    # Seen to be only added to.
    growing: Collection[str] = ()
    # Some formats say where they end, so a file of theirs is known to be cut short, or known to be whole.
    torn: Collection[str] = ()
    whole: Collection[str] = ()
    # New notes that say nothing yet, like a table with only its heading.
    blank: Collection[str] = ()
    # How often each file of weights was written to its end since the last sample.
    times_written: Mapping[str, int] = {}
    # Whether some of those counts were lost, with a reply or with the host's helper.
    has_gap: bool = False
    # In order: the last step before each file that has changed, and the latest.
    steps: Sequence[Step] = ()
    # What each file like `latest` says.
    pointers: Mapping[str, str] = {}

    def step_at(self, time_ns: float) -> int:
        """Returns how many steps the job had made by then, or 0 if that is not known."""
        _, steps = step_before(self.steps, time_ns)
        return steps if steps > WARM_UP_STEPS else 0


class ProcessSigns(NamedTuple):
    # Its host, a space and its rank. Processes of one rank have the same.
    rank: str
    # How many collectives it has begun. It is 0 where torch does not say.
    collectives: int
    # Rises whenever its main thread runs.
    work: int
    # Whether one of its threads is in a function that saves.
    is_saving: bool = False
    # How often its optimizers have stepped.
    steps: int = 0
    # Whether a thread is at work in the script's own code, or saves, beside the one that trains.
    # A fork that has saved counts as such a thread.
    has_a_second_thread: bool = False
    # Whether it has a library whose collectives are not counted, and has made none of torch's.
    may_meet_unseen: bool = False

    @property
    def host(self) -> str:
        return self.rank.partition(" ")[0]


class Write(NamedTuple):
    place: Place
    stamp: Stamp
    # On the clock of whoever takes the samples.
    at: float
    was_there: bool
    # Whether it had been written to its end before, so that this is no further step of one write.
    was_finished: bool
    # How many steps the job's optimizer had made, or 0 if that is not known.
    step: int


def step_before(steps: Sequence[Step], time_ns: float) -> Step:
    place = bisect(steps, (time_ns, math.inf))
    return steps[place - 1] if place else (0, 0)


def writes_between(host: str, old: Sample, new: Sample, now: float, seconds: float) -> list[Write]:
    """Lists what a host wrote between two samples that were taken so many seconds apart."""
    writes = []
    for name, stamp in new.listing.items() if new.listing is not old.listing else ():
        before = old.listing.get(name)
        if stamp != before and not stamp.is_folder:
            # A file's own time orders the writes between two samples, unless it can't be true.
            age = (new.now_ns - stamp.mtime_ns) / 1e9
            is_fresh = 0 <= age <= seconds + 1
            at = now - age if is_fresh else now
            # A backup that has only been renamed has the time of an earlier save.
            step = new.step_at(stamp.mtime_ns) if is_fresh else 0
            had_content = bool(before and (before.size or before.target))
            was_finished = had_content and name not in old.being_written and name not in old.torn
            writes.append(Write((host, name), stamp, at, before is not None, was_finished, step))
    return writes


def merged(samples: Sequence[Sample]) -> Sample:
    """Joins the samples of hosts that share the folder. A file that they see differently is still being written."""
    first = samples[0]
    if len(samples) == 1:
        return first
    listing, unsettled = first.listing, {name for sample in samples for name in sample.being_written}
    for other in (sample.listing for sample in samples[1:] if sample.listing != first.listing):
        differing = {name for name, _ in other.items() ^ first.listing.items()}
        unsettled |= differing
        listing = {**{name: other[name] for name in differing if name in other}, **listing}
    times_written = reduce(or_, (Counter(sample.times_written) for sample in samples))
    has_gap = any(sample.has_gap for sample in samples)
    steps = sorted(step for sample in samples for step in sample.steps)
    return first._replace(
        listing=listing, being_written=unsettled, times_written=times_written, has_gap=has_gap, steps=steps
    )
