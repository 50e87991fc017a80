"""Files that have one name on several hosts."""

from __future__ import annotations

import itertools
from typing import Collection, Iterable, Sequence

from raybootstrap.core.checkpoints import names, trial_names
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, Shape

# Actors that each keep a part under one name save it together. A save that is so much later has taken its place.
LATER_SAVES, LATER_SECONDS, IN_A_TRIAL_SECONDS = 2, 120, 30
# Of a snapshot with more files, only the likeliest namesakes are remembered.
MOST_REMEMBERED = 5000


def without_outdated(files: Collection[SavedFile], manifest: Manifest) -> list[SavedFile]:
    """For a driver, whose tasks may save the same checkpoint on whichever host they land. Keeps only its latest."""
    saved = [file for file in files if file.role == "save"]
    newest = {file.name: file for file in sorted(saved, key=lambda file: file.save)}
    moves = {
        (trial_names.judge_of(manifest, file.name), file.writer, newest[file.name].writer)
        for file in saved
        if _has_moved(file, newest[file.name], manifest)
    }
    # The rest of the old save goes too, or its notes would come back with the new weights.
    versions: dict[str, list[SavedFile]] = {}
    for file in (file for file in files if moves and file.is_needed):
        versions.setdefault(file.name, []).append(file)
    outdated = {
        old
        for name, alike in versions.items()
        for old, new in itertools.permutations(alike, 2)
        if new.save > old.save and (trial_names.judge_of(manifest, name), old.writer, new.writer) in moves
    }
    return [file for file in files if file not in outdated]


def _has_moved(file: SavedFile, newest: SavedFile, manifest: Manifest) -> bool:
    if file.save == newest.save or not may_move(file.name) or file.name in manifest.own_names:
        return False
    seconds, (name, habits) = (newest.mtime_ns - file.mtime_ns) / 1e9, trial_names.with_habits(manifest, file.name)
    if name != file.name:
        # Actors that each keep their own would not share a trial's folder, unless they save together.
        return seconds > IN_A_TRIAL_SECONDS and not any(burst.get(name, 0) > 1 for shape in habits for burst in shape)
    return (newest.save - file.save >= LATER_SAVES or seconds > LATER_SECONDS) and _is_saved_alone(name, habits)


def saved_together(save: Shape, files: Iterable[SavedFile], known: Iterable[str]) -> list[str]:
    """Adds the names under which hosts have just saved different files at once. One may finish before the others."""
    together = {name for burst in save for name, count in burst.items() if count > 1}
    return sorted({*known, *_with_several_versions(file for file in files if file.name in together)})


def _is_saved_alone(name: str, habits: Sequence[Shape]) -> bool:
    """Whether one host has lately saved it twice in a row. Hosts that save it in turn may each have their own."""
    return len(habits) > 1 and any(sum(burst.get(name, 0) for burst in shape) == 1 for shape in habits[-2:])


def may_move(name: str) -> bool:
    """Hosts may finish their own shares of a result, like `hidden_states.npy`, at any time."""
    return names.is_state(name) and bool(names.SURE_SAVE_WORD.search(name.lower()))


def to_remember(files: Collection[SavedFile]) -> list[SavedFile]:
    """Picks those of a restored snapshot by which `OwnNames` can tell, once the snapshot is gone."""
    if len(files) <= MOST_REMEMBERED:
        return list(files)
    differing = _with_several_versions(files)
    return [file for file in files if file.name in differing or (file.role == "report" and names.is_log(file.name))]


class OwnNames:
    """Tells a host's own file from an old copy of another's, which a restart has put there."""

    def __init__(self, restored: Iterable[Collection[SavedFile]]) -> None:
        """`restored` has what `to_remember` picked at each restart."""
        # Those of which hosts had different versions.
        self.differing: set[str] = set()
        self._written: set[Place] = set()
        self._spread: set[str] = set()
        for files in restored:
            self.differing |= _with_several_versions(files)
            self._written.update((file.writer, file.name) for file in files)
            self._spread.update(file.name for file in files if file.is_needed)

    def is_own(self, host: str, name: str) -> bool:
        """Whether a restart has given it to the host as that of its own ranks."""
        return (host, name) in self._written

    def was_never_spread(self, name: str) -> bool:
        return names.is_log(name) and name not in self._spread


def _with_several_versions(files: Iterable[SavedFile]) -> set[str]:
    first: dict[str, str] = {}
    return {file.name for file in files if first.setdefault(file.name, file.sha256) != file.sha256}
