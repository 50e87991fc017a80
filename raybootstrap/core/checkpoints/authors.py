"""Tells a job's files from those of other jobs that run in the same folder. The annotations are evaluated, on 3.8 too.

Linux does not say who wrote a file. It does say who has one open, and how many bytes each process has written.
A file that stays in doubt is copied with the job's own. A restore leaves it alone, or fails if it would matter.
"""

import posixpath
import re
from collections import defaultdict
from typing import Collection, DefaultDict, Dict, Iterable, List, Literal, NamedTuple, Optional, Set, TypedDict

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Listing, Stamp
from raybootstrap.core.checkpoints.snapshots import SavedFile

# `both` is weights that each side was seen to write. `likely` is a small file in doubt that goes with the job's saves.
Author = Literal["own", "other", "both", "likely", "unsure"]
# A small file goes with a save if it lies beside the weights, or is written this close to them.
SAME_SAVE_NS = 5 * 10**9
# Only numbers that say what they are. Any other may be all that tells two runs apart.
STEP = re.compile(r"(?:(?<=step)|(?<=steps)|(?<=epoch)|(?<=iter)|(?<=iteration))[-_=]?\d+|(?<==)\d+\.\d+")
ROUND_STEP = re.compile(r"(?:(?<=ckpt)|(?<=checkpoint))[-_=]?\d+00(?!\d)")
NUMBER = re.compile(r"\d+")


class AuthorsRecord(TypedDict):
    """`authors/HOST.json`. Only a folder that another job has run in has one."""

    # The last one that was seen, and whether it was still there at the last look.
    other_job: str
    is_there: bool
    known: Dict[str, Author]
    # Files that proved to be another job's after a snapshot may have taken them.
    disowned: List[str]
    # When weights were last written that may be the job's.
    saved_ns: int


class Activity(NamedTuple):
    """What one side's processes did while some files changed."""

    open_files: Collection[str]
    most_bytes: float


class Authors:
    def __init__(self, record: Optional[AuthorsRecord] = None) -> None:
        self.record = record or AuthorsRecord(other_job="", is_there=False, known={}, disowned=[], saved_ns=0)
        # Who has been seen to write weights in each series of saves, and in each folder that holds saves.
        self._series: DefaultDict[str, Set[Author]] = defaultdict(set)
        self._folders: DefaultDict[str, Set[Author]] = defaultdict(set)
        self._learn_series()

    def see(self, other_job: Optional[str]) -> None:
        is_first = other_job and not self.record["other_job"]
        self.record["other_job"], self.record["is_there"] = other_job or self.record["other_job"], bool(other_job)
        # A job that has its folder to itself is spared this work.
        if is_first:
            self._learn_series()

    def claim(self, files: Iterable[str]) -> None:
        """Takes the files that have no author yet for the job's."""
        for name in files:
            if name not in self.record["known"]:
                self._set(name, "own")

    def disclaim(self, files: Iterable[str]) -> None:
        """Takes in files that were written while the job did not run. Its own stay its own."""
        for name in files:
            if self.record["known"].get(name, "unsure") in ("unsure", "likely"):
                self._set(name, "other")

    def note(self, old: Listing, now: Listing, own: Activity, others: Optional[Activity]) -> None:
        """Takes in what has changed between two samples. `others` is None if the job was alone meanwhile."""
        changed = {name: stamp for name, stamp in now.items() if old.get(name) != stamp and not stamp.is_folder}
        gone, known = old.keys() - now.keys(), self.record["known"]
        open_files = {*own.open_files, *(others.open_files if others else ())}
        drafts = {name: known.get(name, "unsure") for name in gone if names.is_temporary(name) or name in open_files}
        renamed = {old[name]: known[name] for name in gone if name in known}
        # A hard link takes no bytes to write, and has its file's stamp.
        own_stamps = {stamp for name, stamp in old.items() if known.get(name) == "own"}
        for name, stamp in changed.items():
            is_state = names.is_state(name, stamp.size)
            # Counts say nothing of a file that has only grown, or of one that was begun under another name.
            size = stamp.size if (name not in old or is_state) and not drafts else 0
            author = renamed.get(stamp) or (None if name in open_files else _author_of_draft(name, drafts))
            if others:
                self._note_write(name, author or _seen(name, size, own, others), is_state)
            elif author == "own" or stamp in own_stamps or name in own.open_files or own.most_bytes >= size:
                self._set(name, "own")
            else:
                # Another job's restore puts files in place while that job has no process here.
                is_in_theirs = self._folders.get(_saves_folder(name)) == {"other"}
                self._note_write(name, "other" if is_in_theirs else "unsure", is_state)
            if is_state and self.of(name, stamp) != "other":
                self.record["saved_ns"] = max(self.record["saved_ns"], stamp.mtime_ns)
        for name in gone:
            known.pop(name, None)
        for name, stamp in now.items() if self.record["other_job"] else ():
            is_small = not names.is_state(name, stamp.size) and not names.is_log(name)
            if is_small and self.of(name, stamp) == "unsure" and self._goes_with_a_save(name, stamp):
                known[name] = "likely"

    def of(self, name: str, stamp: Stamp) -> Author:
        if not self.record["other_job"] or stamp.is_folder:
            return "own"
        author = self.record["known"].get(name, "unsure" if self.record["is_there"] else "own")
        if author == "unsure" and stamp.target:
            target = posixpath.normpath(posixpath.join(names.folder_name(name), stamp.target))
            return self.of_series(f"{target}/" if names.step_folder(f"{target}/") else target)
        return self.of_series(name) if author == "unsure" else "own" if author == "likely" else author

    def others_weights(self) -> List[str]:
        """Names those that no snapshot has taken from this host, and that none may therefore replace."""
        theirs = (name for name, author in self.record["known"].items() if author == "other" and names.is_state(name))
        return sorted(set(theirs).difference(self.record["disowned"]))

    def is_own(self, name: str) -> bool:
        """Whether the job was seen to write it."""
        return self.record["known"].get(name) == "own"

    def of_series(self, name: str) -> Author:
        """Returns whose the series of saves is that has this name, if only one side has been seen to write it."""
        seen = self._series.get(series_of(name), set())
        return next(iter(seen)) if len(seen) == 1 else "unsure"

    def without_others(self, listing: Listing) -> Listing:
        if not self.record["other_job"]:
            return listing
        return {name: stamp for name, stamp in listing.items() if self.of(name, stamp) != "other"}

    def doubtful_weights(self, listing: Listing) -> Dict[str, Optional[Stamp]]:
        """Maps each to its stamp, or to None if both sides have written it, so that no version can be trusted."""
        weights = {name: self.of(name, stamp) for name, stamp in listing.items() if names.is_state(name, stamp.size)}
        doubtful = (name for name, author in weights.items() if author in ("both", "unsure"))
        return {name: None if weights[name] == "both" else listing[name] for name in doubtful}

    def warning(self, listing: Listing) -> str:
        """Says if the latest weights are in doubt, or any have been written by both sides."""
        since = self.record["saved_ns"] - SAME_SAVE_NS
        latest = [name for name, stamp in self.doubtful_weights(listing).items() if not stamp or stamp.mtime_ns > since]
        return in_words(min(latest), self.record["other_job"]) if latest else ""

    def must_stay(self, name: str, stamp: Optional[Stamp]) -> bool:
        """Whether a restore must leave this name as it is, although the snapshot has a file for it."""
        is_in_doubt = stamp is not None and name in self.record["known"] and self.of(name, stamp) == "unsure"
        is_others = stamp is not None and self.record["known"].get(name) == "other"
        return is_in_doubt or is_others or name in self.record["disowned"]

    def _goes_with_a_save(self, name: str, stamp: Stamp) -> bool:
        beside = self._folders.get(names.folder_name(name), set())
        is_at_one_time = abs(stamp.mtime_ns - self.record["saved_ns"]) < SAME_SAVE_NS
        return beside == {"own"} or (is_at_one_time and beside != {"other"})

    def _note_write(self, name: str, seen: Author, is_state: bool) -> None:
        known = self.record["known"].get(name, "unsure")
        if is_state and "unsure" not in (known, seen) and known != seen:
            seen = "both"
        self._set(name, known if seen == "unsure" else seen)

    def _set(self, name: str, author: Author) -> None:
        before, disowned = self.record["known"].get(name), self.record["disowned"]
        if before == author:
            return
        self.record["known"][name] = author
        if author == "other" and before:
            disowned.append(name)
        elif name in disowned:
            disowned.remove(name)
        if self.record["other_job"]:
            self._add_to_series(name, author)

    def _learn_series(self) -> None:
        for name, author in self.record["known"].items():
            self._add_to_series(name, author)

    def _add_to_series(self, name: str, author: Author) -> None:
        if author in ("own", "other") and names.is_state(name):
            self._series[series_of(name)].add(author)
            self._folders[_saves_folder(name)].add(author)


def series_of(name: str) -> str:
    """Returns what a file shares with those of later saves: its step's folder or else its name, without the step."""
    name = names.without_temporary_mark(name)
    folder = names.step_folder(name)
    return f"{folder.rstrip('0123456789')}/" if folder else ROUND_STEP.sub("#", STEP.sub("#", name))


def first_obstacle(
    doubtful: Dict[str, Optional[Stamp]], others: Collection[str], snapshot: Collection[SavedFile]
) -> Optional[str]:
    """Names weights that the job might load with the snapshot's files, which can't be made as it has them."""
    if not doubtful and not others:
        return None
    saved = {(file.name, file.size, file.mtime_ns, file.mode, file.target) for file in snapshot}
    # A script may take any number for the step.
    shapes = {NUMBER.sub("#", series_of(file.name)) for file in snapshot}
    changed = (name for name, stamp in doubtful.items() if not stamp or (name, *stamp) not in saved)
    obstacles = [name for name in changed if not snapshot or NUMBER.sub("#", series_of(name)) in shapes]
    return min([*obstacles, *{file.name for file in snapshot}.intersection(others)], default=None)


def in_words(name: str, other_job: str) -> str:
    doubt = f"{other_job} has run in the same folder, and {name} may be either job's"
    return f"{doubt}. Name where this one saves with --checkpoints"


def _saves_folder(name: str) -> str:
    return names.folder_name(names.step_folder(name) or name)


def _author_of_draft(name: str, drafts: Dict[str, Author]) -> Optional[Author]:
    """Returns who wrote the draft that has become this file. `drafts` are those that have just gone."""
    named = [author for draft, author in drafts.items() if names.without_temporary_mark(draft) == name]
    folder = names.folder_name(name)
    beside = (
        author
        for draft, author in drafts.items()
        if draft.startswith(name) or (names.folder_name(draft) == folder and not names.is_state(draft))
    )
    authors = set(named or beside)
    return authors.pop() if authors in ({"own"}, {"other"}) else None


def _seen(name: str, size: int, own: Activity, others: Activity) -> Author:
    if (name in own.open_files) != (name in others.open_files):
        return "own" if name in own.open_files else "other"
    if (own.most_bytes >= size) != (others.most_bytes >= size):
        return "own" if own.most_bytes >= size else "other"
    return "unsure"
