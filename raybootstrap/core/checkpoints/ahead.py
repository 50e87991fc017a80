"""Finds the markers, notes and lists that a job wrote after work which a restore takes back.

A script may skip that work if they stay. Any others can stay, as a log does.
"""

from __future__ import annotations

import math
import re
from typing import Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.evaluations import SCORES
from raybootstrap.core.checkpoints.samples import Listing, Stamp
from raybootstrap.core.checkpoints.snapshots import SavedFile

# Two hosts' clocks may differ by so much, and some file systems keep only whole seconds.
SLACK_NS = 10**9
OF_STAGES = re.compile(rf"stage|phase|pipeline|result|{names.DONE.pattern}")
# A script that tests its own recovery leaves such a file, so that it fails only once.
OF_A_CRASH = re.compile(r"crash|fail|kill|fault|restart|attempt|(?<![a-z])(died?|once|first|ran|seen|tried)(?![a-z])")


def is_note(name: str, stamp: Stamp) -> bool:
    is_text = names.may_be_a_note(name, stamp.size) or names.may_be_a_list(name)
    return not stamp.is_folder and not stamp.target and (is_text or not (stamp.size or names.is_state(name)))


def is_work(name: str, stamp: Stamp, do_results_stay: bool) -> bool:
    if stamp.is_folder or stamp.target or names.is_text(name, stamp.size):
        return False
    return (names.is_checkpoint if do_results_stay else names.is_state)(name, stamp.size)


def notes_ahead(notes: Iterable[Listing], work: Iterable[Listing], restored: Iterable[SavedFile]) -> set[str]:
    """`notes` and `work` have what the job has written on each host."""
    notes, restored = list(notes), list(restored)
    scores = {file.name for file in restored if file.role == "save" and _is_of_scores(file)}
    written = [item for listing in work for item in listing.items()]
    # A final score that has replaced the last epoch's is work too.
    written += ((name, listing[name]) for listing in notes for name in scores.intersection(listing))
    saved: dict[str, int] = {}
    for file in restored if written else ():
        saved[file.name] = max(saved.get(file.name, 0), file.mtime_ns)
    newest = {_series(name): time for name, time in sorted(saved.items(), key=lambda item: item[1])}
    # A file that is older than the snapshot's others like it is of an earlier save.
    lost = (stamp for name, stamp in written if stamp.mtime_ns > saved.get(name, newest.get(_series(name), 0)))
    since = min((stamp.mtime_ns for stamp in lost), default=math.inf) - SLACK_NS
    return {name for listing in notes for name, stamp in listing.items() if stamp.mtime_ns >= since}


def _is_of_scores(file: SavedFile) -> bool:
    return names.is_text(file.name, file.size) and bool(SCORES.search(names.base_name(file.name).lower()))


def lists_stages(name: str) -> bool:
    return names.may_be_a_list(name) and bool(OF_STAGES.search(names.base_name(name).lower()))


def is_a_table_of_results(name: str) -> bool:
    """Whether it is like `results.csv`, to which ranks add a row at each evaluation. Other jobs may add theirs."""
    base = names.base_name(name).lower()
    return names.may_be_a_list(name) and set(OF_STAGES.findall(base)) == {"result"}


def may_stay(marker: str, is_ahead: bool) -> bool:
    """Judges an empty file that no snapshot has. The work that it vouches for may have been on a host that is lost."""
    if names.OF_FINISHED_WORK.search(marker.lower()):
        return False
    return not is_ahead or bool(OF_A_CRASH.search(marker.lower()))


def _series(name: str) -> str:
    return re.sub(r"\d+", "0", name)
