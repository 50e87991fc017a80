"""Says by its name which of a driver's trials a file may belong to, and what it is called within that trial.

A trial's key is its folder, like `runs/seed_43`. One that is told by a word in its files' names, like
`ckpt/model_seed43.pt`, has that folder, a mark and that word. The empty key stands for the rest of the job.
"""

from __future__ import annotations

import functools
import re
from typing import Container, Sequence

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.kinds import Kinds
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.snapshots import Manifest, Shape

# Stands for the trial in the name of its file. No real name has it.
MARK = "\0"
CACHED_FOLDERS = 1 << 14
NAMED = re.compile(r"(?<![a-z])(seed|fold|trial|run|lr|wd|bs|exp|split|member|agent)[-_=]?\d")
OF_RAY_TUNE = re.compile(names.TUNES_TRIAL)
# Like `ckpt/1200`. It may as well be the number of a trial, or of a Slurm job.
BARE_STEP = re.compile(r"(^|/|(save|model|snapshot|weights|state|ckpt)[-_=]?)0*[1-9]\d{2,6}$")
NO_STEP = re.compile(rf"{NAMED.pattern}[\d.]*(e-?\d+)?|20\d\d-?\d\d-?\d\d([-_/t]\d\d[-:]?\d\d[-:]?\d\d)?")
# A rate of learning in a file's name may change from save to save.
IN_A_FILES_NAME = re.compile(r"(?<![a-z])(seed|fold|trial)[-_=]?\d+")
WITHIN_A_TRIAL = re.compile(r"(checkpoint|ckpt|weight|model|save|snapshot)s?|(.*[-_])?(best|last|latest|final|ema).*")
# A script may swap its whole folder for a new one.
OF_A_SWAP = re.compile(r"[-_.](te?mp|bak|old|prev|backup)$")


def key_of(name: str) -> str:
    """Returns the key of the trial that a checkpoint of this name would be of."""
    folder, _, base = name.rpartition("/")
    key, has_a_step = _of_folder(folder)
    word = None if has_a_step or is_named(key) else IN_A_FILES_NAME.search(base)
    return f"{name[: -len(base)]}{MARK}{word[0]}" if word else key


@functools.lru_cache(CACHED_FOLDERS)
def is_named(key: str) -> bool:
    """Whether its name alone says that it is one trial of several."""
    last = names.base_name(key).lower()
    return bool(NAMED.search(last) or OF_RAY_TUNE.search(last))


def may_be_a_step(key: str) -> bool:
    """Whether it could be one save or a part of one, like `run1_40` or `episode_400/agent_2`."""
    if OF_RAY_TUNE.search(key):
        return False
    return bool(re.search(r"\d", NO_STEP.sub("", key.lower())) if is_named(key) else BARE_STEP.search(key))


def are_siblings(key: str, other: str) -> bool:
    """Whether they lie side by side, and are named as trials or differ only in their numbers."""
    if names.folder_name(key) != names.folder_name(other) or (MARK in key) != (MARK in other):
        return False
    return (is_named(key) and is_named(other)) or re.sub(r"\d+", "", key) == re.sub(r"\d+", "", other)


def owner(name: str, keys: Container[str]) -> str:
    key = key_of(name)
    while key and key not in keys:
        key = names.folder_name(key)
    return key


def within(key: str, name: str) -> str:
    """Takes the trial's own numbers out of a name, since they count no steps. All trials' saves then look alike."""
    if MARK not in key:
        return _stand_in(key) + name[len(key) :] if key else name
    folder, _, word = key.partition(MARK)
    return folder + name[len(folder) :].replace(word, MARK, 1)


def in_full(key: str, text: str) -> str:
    """Undoes `within`, in a name or in a sentence that has one."""
    return text.replace(MARK, key.partition(MARK)[2]) if MARK in key else text.replace(_stand_in(key), key)


def kind_of(key: str, name: str, kinds: Kinds) -> Kind:
    """Returns the kind of a trial's file, with a pattern of its full name. No number of the trial's is a step."""
    kind = kinds.of(within(key, name))
    return kind._replace(pattern=re.sub(r"\d+(\.\d+)?", "*", in_full(key, kind.pattern))) if key else kind


def judge_of(manifest: Manifest, name: str) -> str:
    """Returns the key of the trial as whose file a snapshot has taken it."""
    key = owner(name, manifest.trials) if manifest.trials else ""
    return key if key and manifest.trials[key].has_its_own_pace else ""


def with_habits(manifest: Manifest, name: str) -> tuple[str, Sequence[Shape]]:
    """Returns the habits by which a snapshot's file was judged, after the name that it has in them."""
    key = judge_of(manifest, name)
    return within(key, name), manifest.trials[key].habits if key else manifest.habits


@functools.lru_cache(CACHED_FOLDERS)
def _stand_in(key: str) -> str:
    if OF_RAY_TUNE.search(names.base_name(key)):
        return names.TUNES_STAND_IN
    return f"{MARK}checkpoints" if streams.SAVE_FOLDER.search(key) else MARK


@functools.lru_cache(CACHED_FOLDERS)
def _of_folder(folder: str) -> tuple[str, bool]:
    parts = folder.split("/")
    steps = [depth for depth, part in enumerate(parts) if _is_of_a_step(part)]
    parts = parts[: min(steps, default=len(parts))]
    if named := [depth for depth, part in enumerate(parts, 1) if is_named(part)]:
        parts = parts[: named[-1]]
    while parts and not named and WITHIN_A_TRIAL.fullmatch(OF_A_SWAP.sub("", parts[-1].lower())):
        parts.pop()
    return OF_A_SWAP.sub("", "/".join(parts)), bool(steps)


def _is_of_a_step(part: str) -> bool:
    return not OF_RAY_TUNE.search(part) and bool(names.run_and_step(f"{part}/")[1])
