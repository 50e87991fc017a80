"""What differs for a Ray driver, whose tasks and actors save on whichever hosts they land."""

from __future__ import annotations

import re
from typing import Collection

from raybootstrap.core.checkpoints import names, namesakes
from raybootstrap.core.checkpoints.result_names import RESULT
from raybootstrap.core.checkpoints.snapshots import SavedFile

# The folder of one of several runs, whose number counts no steps.
TRIAL = re.compile(
    r"(.*/)?([^/]*[-_=,.])?(seed|fold|trial|run|lr|wd|bs|exp|split|member|worker|agent)[-_=]?\d[^/]*/", re.I
)
STEP_WORD = re.compile(r"step|epoch|iter")
# What Ray tells a driver, whether or not it then retries the task or restarts the actor.
WORKER_DIED = re.compile(r"A worker died or was killed .*Worker IP address: (\S+) .*Worker PID: (\d+)")


def is_resumed_from(name: str, size: int) -> bool:
    """Whether a task would load it to go on. It would only skip the work of a result, like `part-7.npy`."""
    if not names.is_state(name, size):
        return False
    base = names.base_name(name).lower()
    is_one_of_many = any(map(str.isdigit, base)) and not (names.is_named_as_save(name) or STEP_WORD.search(base))
    return not is_one_of_many and not RESULT.match(base)


def to_restore(files: Collection[SavedFile]) -> list[SavedFile]:
    """Marks each trial's newest save as needed, since it may go on on any host."""
    files = namesakes.without_outdated(files)
    series = {file: key for file in files if not file.has_its_own_pace and (key := _series_in_a_trial(file.name))}
    newest: dict[str, int] = {}
    for file, key in series.items():
        newest[key] = max(newest.get(key, 0), file.save)
    return [
        file._replace(role="save") if file in series and file.save == newest[series[file]] else file for file in files
    ]


def _series_in_a_trial(name: str) -> str:
    trial = TRIAL.match(name)
    return trial[0] + re.sub(r"\d+", "#", name[trial.end() :]) if trial else ""


def ambiguous_shard(files: Collection[SavedFile], hosts: Collection[str]) -> SavedFile | None:
    """Finds an absent host's version of a checkpoint that others have too. Nothing says which actor would need it."""
    saved = [file for file in files if file.role == "save" and is_resumed_from(file.name, file.size)]
    present = {(file.name, file.save): file.sha256 for file in saved if file.writer in hosts}
    absent = (file for file in saved if file.writer not in hosts and "rng" not in file.name)
    return next((file for file in absent if present.get((file.name, file.save), file.sha256) != file.sha256), None)
