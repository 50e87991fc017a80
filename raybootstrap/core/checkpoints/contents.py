"""The files that the next snapshot will hold, as the job writes and deletes them on each host."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Collection, Iterable, Iterator

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.kinds import may_be_pieces
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Stamp
from raybootstrap.core.checkpoints.snapshots import SavedFile, file_id


class Contents:
    def __init__(self, restored: Iterable[SavedFile]) -> None:
        # By writer, and then by name: hosts may each have their own file of one name.
        self._files: defaultdict[str, dict[str, SavedFile]] = defaultdict(dict)
        # A host that has taken another's ranks may have inherited two of one name. It was given the later.
        for file in sorted(restored, key=lambda file: -file.save):
            self._files[file.writer].setdefault(file.name, file)
        # Where a file lies on its host, by id, if that is not its name.
        self.sources: dict[str, str] = {}
        self.last_save = self.last_restored = max((file.save for file in self), default=0)

    def __iter__(self) -> Iterator[SavedFile]:
        return (file for files in self._files.values() for file in files.values())

    def write(self, host: str, name: str, stamp: Stamp, was_there: bool, save: int = 0) -> None:
        """`save` is the number of its save, if that may be an earlier one than the next to be proven."""
        if was_there:
            self.delete(host, name)
        identity = file_id(host, name + stamp.target, stamp.size, stamp.mtime_ns)
        self._files[host][name] = SavedFile(name, *stamp, host, identity, save or self.last_save + 1)

    def rename(self, host: str, name: str, new_name: str) -> None:
        if file := self._files[host].pop(name, None):
            self._files[host][new_name] = file._replace(name=new_name)
            self.sources[file.id] = name

    def delete(self, host: str, name: str) -> None:
        """Drops the host's own file of that name. If it wrote none, drops the restored ones, whoever wrote them."""
        if self._files[host].pop(name, None):
            return
        for files in self._files.values():
            if name in files and files[name].save <= self.last_restored:
                del files[name]

    def delete_folders(self, folders: Collection[str], spared: Collection[Place]) -> None:
        """Drops every host's files in these folders, since often only rank 0 deletes an old checkpoint."""
        prefixes = tuple(f"{folder}/" for folder in folders)
        for host, files in self._files.items():
            for name in [name for name in files if name.startswith(prefixes) and (host, name) not in spared]:
                del files[name]


def final_names(files: Collection[Place]) -> dict[Place, str]:
    """Names the files of a temporary folder that only another host has renamed, as shared storage would have."""
    temporary = [(host, name) for host, name in files if names.is_temporary(f"{names.folder_name(name)}/")]
    folders = {(host, names.folder_name(name)) for host, name in files} if temporary else set()
    renamed = {}
    for host, name in temporary:
        folder = names.without_temporary_mark(f"{names.folder_name(name)}/")[:-1]
        if (host, folder) not in folders and any(other == folder for _, other in folders):
            renamed[host, name] = f"{folder}/{names.base_name(name)}"
    return renamed


def with_roles(files: Collection[SavedFile], kind_of: Callable[[str], Kind]) -> list[SavedFile]:
    """Marks each as needed, or as older."""
    older = superseded(files, kind_of)
    return [_with_role(file, file.id in older) for file in files]


def _with_role(file: SavedFile, is_older: bool) -> SavedFile:
    """Sets a file's role. It returns the same object where it can, since there may be very many."""
    return file if (file.role == "older") == is_older else file._replace(role="older" if is_older else "save")


def superseded(files: Collection[SavedFile], kind_of: Callable[[str], Kind]) -> set[str]:
    """Finds the files of each numbered save whose largest file has a successor in a later save."""
    newest: dict[str, int] = {}
    # A script may write an old save again, to slim it, so the order of the writes alone does not tell.
    highest: dict[str, list[float]] = {}
    units: dict[str, list[SavedFile]] = {}
    unlabelled: dict[str, list[SavedFile]] = {}
    for file in files:
        pattern = kind_of(file.name).pattern
        if "#" in names.base_name(pattern) and not kind_of(file.name).is_labelled:
            unlabelled.setdefault(pattern, []).append(file)
        newest[pattern] = max(newest.get(pattern, 0), file.save)
        highest[pattern] = max(highest.get(pattern, []), steps_of(kind_of(file.name)))
        parts = file.name.split("/")
        for depth, part in enumerate(pattern.split("/"), 1):
            if "#" in part:
                units.setdefault("/".join(parts[:depth]), []).append(file)
    older: set[str] = set()
    in_doubt = {pattern for pattern, found in unlabelled.items() if may_be_pieces(found)}
    indexed = {names.folder_name(file.name) for file in files if file.name.endswith(names.RAY_TRAINS_INDEX)}
    for path, unit in units.items():
        if indexed and names.folder_name(names.step_folder(f"{path}/") or path) in indexed:
            continue
        largest = max(unit, key=lambda file: (names.is_state(file.name, file.size), file.size, file.save))
        pattern = kind_of(largest.name).pattern
        alike = [file for file in unit if kind_of(file.name).pattern == pattern]
        is_highest = any(steps_of(kind_of(file.name)) == highest[pattern] for file in alike)
        if not is_highest and pattern not in in_doubt and newest[pattern] > max(file.save for file in alike):
            older.update(file.id for file in unit)
    return older


def steps_of(kind: Kind) -> list[float]:
    return [float(step) for step in kind.steps]
