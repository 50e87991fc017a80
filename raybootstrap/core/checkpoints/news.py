"""What a candidate adds to the job's newest snapshot."""

from __future__ import annotations

from typing import Iterator, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


def is_urgent(candidate: Candidate, current: Manifest | None) -> bool:
    """Whether it has more than small files, which can wait."""
    is_revised = current is not None and _standings(current) != _standings(candidate)
    return is_revised or any(_new_state(candidate, current))


def has_further_work(candidate: Candidate, files: Sequence[SavedFile], current: Manifest) -> bool:
    """Whether it counts as a later save. `files` are those of it that could be kept."""
    has_new_weights = any(not names.TUNES_STATE.search(file.name) for file in _new_state(candidate, current))
    if not has_new_weights and any(map(is_state, candidate.files)):
        return False
    known = {file.id for file in current.files}
    return bool(candidate.writes) or any(_is_work(file) for file in files if file.id not in known)


def is_state(file: SavedFile) -> bool:
    return file.role == "save" and names.is_state(file.name, file.size)


def _new_state(candidate: Candidate, current: Manifest | None) -> Iterator[SavedFile]:
    known = {file.id: file for file in (current.files if current else ())}
    # Judging a name is slow, so files that have not changed are passed over first.
    changed = (file for file in candidate.files if not _is_same_part(file, known.get(file.id)))
    return (file for file in changed if is_state(file) and not (file.id in known and is_state(known[file.id])))


def _standings(saved: Candidate | Manifest) -> set[tuple[str, str]]:
    apart = ((key, record.standing) for key, record in saved.trials.items() if record.has_its_own_pace)
    return {("", saved.standing), *apart}


def _is_work(file: SavedFile) -> bool:
    """A table or a text may only say how training goes, so its copy does not make the run look safe."""
    is_of_work = file.name.endswith((".jsonl", ".ndjson")) or names.is_named_as_done(file.name)
    return not file.has_its_own_pace or is_of_work


def _is_same_part(file: SavedFile, other: SavedFile | None) -> bool:
    return other is not None and (file.role, file.name, file.size) == (other.role, other.name, other.size)
