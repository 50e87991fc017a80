"""What differs for a Ray driver, whose tasks and actors save on whichever hosts they land."""

from __future__ import annotations

import re
from typing import Collection, Iterable

from raybootstrap.core.checkpoints import names, namesakes, trial_names
from raybootstrap.core.checkpoints.result_names import RESULT
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile

# Hosts that write one name within this time have saved together.
TOGETHER_SECONDS = 5
STEP_WORD = re.compile(r"step|epoch|iter")
# What Ray tells a driver, whether or not it then retries the task or restarts the actor.
WORKER_DIED = re.compile(r"A worker died or was killed .*Worker IP address: (\S+) .*Worker PID: (\d+)")
# What Ray Train and Ray Tune say as they copy a checkpoint to their `storage_path`.
CHECKPOINT_STORED = "Checkpoint successfully created at"


def is_resumed_from(name: str, size: int) -> bool:
    """Whether a task would load it to go on. It would only skip the work of a result, like `part-7.npy`."""
    if not names.is_state(name, size):
        return False
    base = names.base_name(name).lower()
    if RESULT.match(base):
        return False
    is_named_so = names.SURE_SAVE_WORD.search(base) or names.WEIGHTS_SUFFIX.search(base) or STEP_WORD.search(base)
    return bool(is_named_so or names.step_folder(name)) or not any(map(str.isdigit, base))


def savers(files: Iterable[SavedFile]) -> set[str]:
    """Names the hosts that have written a checkpoint."""
    return {file.writer for file in files if file.role == "save" and is_resumed_from(file.name, file.size)}


def to_restore(files: Collection[SavedFile], manifest: Manifest) -> list[SavedFile]:
    """Marks each trial's newest save as needed, since it may go on on any host."""
    files = namesakes.without_outdated(files, manifest)
    series = {file: key for file in files if not file.has_its_own_pace and (key := _series_in_a_trial(file.name))}
    newest: dict[str, int] = {}
    for file, key in series.items():
        newest[key] = max(newest.get(key, 0), file.save)
    return [
        file._replace(role="save") if file in series and file.save == newest[series[file]] else file for file in files
    ]


def _series_in_a_trial(name: str) -> str:
    key = trial_names.key_of(name)
    is_a_trial = trial_names.is_named(key) and not trial_names.may_be_a_step(key)
    return key + re.sub(r"\d+", "#", name) if is_a_trial else ""


def ambiguous_shard(files: Collection[SavedFile], hosts: Collection[str]) -> SavedFile | None:
    """Finds an absent host's version of a checkpoint that others have too. Nothing says which actor would need it."""
    saved = [file for file in files if file.role == "save" and is_resumed_from(file.name, file.size)]
    present = {(file.name, file.save): file for file in saved if file.writer in hosts}
    absent = (file for file in saved if file.writer not in hosts and "rng" not in file.name)
    return next((file for file in absent if _are_shards(file, present.get((file.name, file.save), file))), None)


def _are_shards(one: SavedFile, other: SavedFile) -> bool:
    """Otherwise they may be two versions of a checkpoint that moves from host to host."""
    came_together = abs(one.mtime_ns - other.mtime_ns) < TOGETHER_SECONDS * 1e9
    return one.sha256 != other.sha256 and (came_together or bool(re.search("shard|rank", one.name)))
