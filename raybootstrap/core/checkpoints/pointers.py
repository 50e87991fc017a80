"""Keeps a file like `latest` in agreement with the snapshot that has it.

After an async save, a script may move it only as it begins the next. Until then it resumes from the save before.
"""

from __future__ import annotations

import re
from typing import Callable, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.contents import Contents
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Sample
from raybootstrap.core.checkpoints.snapshots import SavedFile

# A longer file is no pointer.
MOST_BYTES = 256


def texts_in(samples: Mapping[str, Sample]) -> dict[Place, str]:
    """One within a save's own folder points to no other save."""
    texts = {(host, name): text for host in samples for name, text in samples[host].pointers.items()}
    return {place: text for place, text in texts.items() if not names.step_folder(place[1])}


def in_agreement_with_all(
    files: list[SavedFile], contents: Contents, texts: Mapping[Place, str], kind_of: Callable[[str], Kind]
) -> list[SavedFile]:
    for file in (file for file in contents if (file.writer, file.name) in texts):
        files = in_agreement(files, contents, file, texts[file.writer, file.name], kind_of)
    return files


def named_files(files: Iterable[SavedFile], pointer: str, text: str, kind_of: Callable[[str], Kind]) -> set[SavedFile]:
    """Finds the save that `text` names, below the pointer's own folder. Returns nothing unless it has weights."""
    parts = text.strip().rstrip("/").split("/")
    # It may name a file in the save's folder.
    target = next((part for part in reversed(parts) if names.run_and_step(f"{part}/")[1]), parts[-1])
    if not re.search(r"\d", target):
        return set()
    # Megatron writes `500` for `iter_0000500`.
    form = rf"[^/\d]*0*{int(target)}(/|\.\D|$)" if target.isdecimal() else rf"(.*/)?{re.escape(target)}(?!\d)"
    matches = re.compile(re.escape(_prefix(pointer)) + form).match
    found = {file for file in files if not file.has_its_own_pace and matches(file.name)}
    # The number in `last_epoch.txt` does not name `rank5.pt`.
    return found if any(_is_weights(file) and kind_of(file.name).steps for file in found) else set()


def with_named_as_newest(files: Sequence[SavedFile], pointer: str, named: set[SavedFile]) -> list[SavedFile] | None:
    """Makes a restart need the named files, so that every host gets them. None if it does, or their run is over."""
    is_of_this_run = any(
        _is_weights(file) and file.is_needed and file.name.startswith(_prefix(pointer)) for file in files
    )
    if not is_of_this_run or all(file.is_needed for file in named):
        return None
    newest = max(file.save for file in files) + 1
    return [file._replace(save=newest, role="save") if file in named else file for file in files]


def in_agreement(
    files: list[SavedFile], now: Iterable[SavedFile], pointer: SavedFile, text: str, kind_of: Callable[[str], Kind]
) -> list[SavedFile]:
    """Returns a snapshot's files, with the pointer as it is now if that has since moved to their newest save.

    `now` has the job's files as they are.
    """
    if not (named := named_files(files, pointer.name, text, kind_of)):
        return files
    if any(file.id == pointer.id for file in files):
        return with_named_as_newest(files, pointer.name, named) or files
    # Otherwise it names a save that is being written, in a slot or over one from before a rollback.
    is_newest = max(file.save for file in named) >= max(file.save for file in files if _is_weights(file))
    if not is_newest or _ids(named_files(now, pointer.name, text, kind_of)) != _ids(named):
        return files
    others = (file for file in files if (file.writer, file.name) != (pointer.writer, pointer.name))
    return [*others, pointer._replace(save=max(file.save for file in named))]


def _ids(files: Iterable[SavedFile]) -> set[str]:
    return {file.id for file in files}


def _prefix(pointer: str) -> str:
    return pointer[: -len(names.base_name(pointer))]


def _is_weights(file: SavedFile) -> bool:
    return names.is_state(file.name, file.size) and not names.is_pointer(file.name)
