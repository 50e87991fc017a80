"""Tells a job's files from those of other jobs that run in the same folder. The annotations are evaluated, on 3.8 too.

Linux does not say who wrote a file. It does say who has one open, and how many bytes each process has written.
"""

from collections import defaultdict
from typing import Collection, DefaultDict, Dict, Iterable, Literal, NamedTuple, Optional, Set, Tuple, TypedDict

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Listing, Stamp

# `both` is weights that each side was seen to write.
Author = Literal["own", "other", "both", "unsure"]
# Weights that the job's save this much later has not claimed are no part of its saves.
LATER_SAVE_NS = 30 * 10**9


class AuthorsRecord(TypedDict):
    """`authors/HOST.json`. Only a folder that another job has run in has one."""

    # The last one that was seen, and whether it was still there at the last look.
    other_job: str
    is_there: bool
    known: Dict[str, Author]
    # When the job last wrote weights.
    saved_ns: int


class Activity(NamedTuple):
    """What one side's processes did while some files changed."""

    open_files: Collection[str]
    most_bytes: float


class Authors:
    def __init__(self, record: Optional[AuthorsRecord] = None) -> None:
        self.record = record or AuthorsRecord(other_job="", is_there=False, known={}, saved_ns=0)
        # Who has written in each folder of saves, and under each pattern of names there.
        self._neighbours: DefaultDict[Tuple[str, str], Set[Author]] = defaultdict(set)
        for name, author in self.record["known"].items():
            self._note_neighbour(name, author)

    def see(self, other_job: Optional[str]) -> None:
        if other_job and not self.record["other_job"]:
            # A job that has its folder to itself is spared this work.
            for name, author in self.record["known"].items():
                self._note_neighbour(name, author)
        self.record["other_job"], self.record["is_there"] = other_job or self.record["other_job"], bool(other_job)

    def claim(self, files: Iterable[str], author: Author) -> None:
        """Gives the files that have no author yet this one."""
        for name in files:
            if name not in self.record["known"]:
                self._set(name, author)

    def note(self, old: Listing, now: Listing, own: Activity, others: Optional[Activity]) -> None:
        """Takes in what has changed between two samples. `others` is None if the job was alone meanwhile."""
        changed = {name: stamp for name, stamp in now.items() if old.get(name) != stamp}
        gone = old.keys() - now.keys()
        has_lost_a_draft = any(map(names.is_temporary, gone))
        renamed = {stamp: name for name, stamp in old.items() if name in gone}
        for name, stamp in ((name, stamp) for name, stamp in changed.items() if not stamp.is_folder):
            is_state = names.is_state(name, stamp.size)
            if not others:
                self._set(name, "own")
            elif earlier := self.record["known"].get(renamed.get(stamp, "")):
                self._set(name, earlier)
            else:
                # Counts say nothing of a file that has only grown, or of one that was begun under another name.
                size = stamp.size if (name not in old or is_state) and not has_lost_a_draft else 0
                self._set(name, self._author_of_change(name, stamp, size, own, others))
            if is_state and self.record["known"][name] == "own":
                self.record["saved_ns"] = max(self.record["saved_ns"], stamp.mtime_ns)
        for name in gone:
            self.record["known"].pop(name, None)

    def of(self, name: str, stamp: Stamp) -> Author:
        """Returns a file's author. Only weights are ever `unsure`: any other file in doubt is taken for the job's."""
        if not self.record["other_job"] or stamp.is_folder:
            return "own"
        author = self.record["known"].get(name, "unsure" if self.record["is_there"] else "own")
        if author != "unsure":
            return author
        is_state = names.is_state(name, stamp.size)
        for place in _places(name):
            if len(seen := self._neighbours.get(place, set())) == 1:
                return next(iter(seen))
        if is_state and self.record["saved_ns"] > stamp.mtime_ns + LATER_SAVE_NS:
            return "other"
        return "unsure" if is_state else "own"

    def without_others(self, listing: Listing) -> Listing:
        if not self.record["other_job"]:
            return listing
        return {name: stamp for name, stamp in listing.items() if self.of(name, stamp) != "other"}

    def contested(self, listing: Listing) -> Set[str]:
        """Names the weights that may be either side's."""
        return {name for name, stamp in listing.items() if self.of(name, stamp) in ("both", "unsure")}

    def in_words(self, contested: Collection[str]) -> str:
        if not contested:
            return ""
        doubt = f"{self.record['other_job']} has run in the same folder, and {min(contested)} may be either job's"
        return f"{doubt}. Name where this one saves with --checkpoints"

    def _author_of_change(self, name: str, stamp: Stamp, size: int, own: Activity, others: Activity) -> Author:
        known = self.record["known"].get(name, "unsure")
        if (name in own.open_files) != (name in others.open_files):
            seen: Author = "own" if name in own.open_files else "other"
        elif (own.most_bytes >= size) != (others.most_bytes >= size):
            seen = "own" if own.most_bytes >= size else "other"
        else:
            return known
        return "both" if known not in ("unsure", seen) and names.is_state(name, stamp.size) else seen

    def _set(self, name: str, author: Author) -> None:
        if self.record["other_job"] and self.record["known"].get(name) != author:
            self._note_neighbour(name, author)
        self.record["known"][name] = author

    def _note_neighbour(self, name: str, author: Author) -> None:
        for place in _places(name) if author in ("own", "other") else ():
            self._neighbours[place].add(author)


def _places(name: str) -> Tuple[Tuple[str, str], ...]:
    """Returns the folder that holds its series of saves, unless that is the top one, and its pattern there."""
    name = names.without_temporary_mark(name)
    home = names.folder_name(names.step_folder(name) or name)
    by_pattern = home, names.kind_of(name[len(home) :], 1).pattern
    return ((home, ""), by_pattern) if home else (by_pattern,)
