"""What somebody other than the job has done to its files."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple


class Changes(NamedTuple):
    """The names of the files and folders that a user has changed on one host."""

    deleted: Collection[str] = ()
    written: Collection[str] = ()
    # Those of them that the job had written after its snapshot, in a save that was never proven whole.
    unproven: Collection[str] = ()
    # The times that they had before.
    earlier_times: Mapping[str, int] = {}
    # False if the host could not record what the job had left.
    has_seen_the_end: bool = True
    # Whether they came between two attempts of one job.
    is_restart: bool = False
