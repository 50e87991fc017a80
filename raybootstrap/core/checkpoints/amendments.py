"""Applies to a snapshot what a user has deleted or replaced on some hosts, so that every host gets the same files."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import names, resuming
from raybootstrap.core.checkpoints.contents import steps_of, with_roles
from raybootstrap.core.checkpoints.kinds import Kinds
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


class Amendment:
    """Call `delete`, then `replace` with the files that `belonging` has named, and then take `result`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._kind_of = manifest, Kinds(len(manifest.hosts), manifest.habits).of
        self._files = manifest.files
        self.deleted: list[SavedFile] = []
        self.written: list[SavedFile] = []
        # By host: a file of the newest save that was deleted only there, and so comes back.
        self.put_back: dict[str, str] = {}
        main = resuming.main_file(manifest)
        self._newest = [file for file in manifest.saved_files if main and file.save == main.save]
        writers = {file.writer for file in self._newest if _is_weights(file)}
        # The host on which a deletion of the newest save counts. Another may only have been short of room.
        self.lead = next((host for host in manifest.hosts if host in writers), "")

    @property
    def changes_the_weights(self) -> bool:
        """Whether earlier snapshots are void, since a restart must not go back to what the user has done away with."""
        has_needed_files = any(file.role != "log" for file in self._files)
        return not has_needed_files or any(file.is_needed for file in self.deleted + self.written if _is_weights(file))

    def delete(self, deleted: Mapping[str, Collection[str]], written: Mapping[str, Collection[str]]) -> None:
        """Both have, by host, the names of files and folders."""
        by_lead, led = deleted.get(self.lead, ()), [file.name for file in self._newest if file.writer == self.lead]
        is_rollback = any(_is_within(name, by_lead) for name in led)
        if not is_rollback and set(led).isdisjoint(written.get(self.lead, ())):
            weights = [file.name for file in self._newest if names.is_checkpoint(file.name, file.size)]
            hits = ((host, name) for host in deleted for name in weights if _is_within(name, deleted[host]))
            self.put_back = {host: name for host, name in hits if host != self.lead}
        counted = {host: gone for host, gone in deleted.items() if host not in self.put_back}
        going = {file for file in self._files if _is_within(file.name, counted.get(file.writer, ()))}
        if is_rollback:
            going.update(self._along_with([file for file in going if file.writer == self.lead], by_lead))
        self.deleted = [file for file in self._files if file in going and file.role != "log"]
        self._files = [file for file in self._files if file not in going]

    def _along_with(self, files: Collection[SavedFile], deleted: Collection[str]) -> list[SavedFile]:
        """Takes what the lead has deleted of its own. Other hosts' files go with their folder, namesake or save."""
        places = {place for file in files for place in _with_parents(file.name) if place in deleted}
        staying = (file for file in self._files if file.writer == self.lead and not _is_within(file.name, places))
        saves = set(map(self._save_of, files)).difference([None], map(self._save_of, staying))
        return [file for file in self._files if _is_within(file.name, places) or self._save_of(file) in saves]

    def belonging(self, written: Collection[str]) -> list[str]:
        """Picks those that replace a file of the snapshot, or are of a later save like the job's own.

        Any other is the user's own business, and stays on its host.
        """
        known = {file.name for file in self._manifest.files if file.role != "log"}
        weights = (file for file in self._manifest.files if _is_weights(file))
        highest: dict[tuple[str, str], list[float]] = {self._series(file.name): [] for file in weights}
        for file in filter(_is_weights, self._files):
            series = self._series(file.name)
            highest[series] = max(highest[series], self._steps(file.name))
        later = (name for name in written if (series := self._series(name)) in highest)
        chosen = {name for name in later if self._steps(name) >= highest[self._series(name)]}
        chosen.update(known.intersection(written))
        folders = {names.step_folder(name) for name in [*chosen, *(file.name for file in self.deleted)]} - {None}
        return [name for name in written if name in chosen or names.step_folder(name) in folders]

    def replace(self, written: Sequence[SavedFile]) -> None:
        """Takes in files that the user has written, each under the host that has it."""
        by_name: dict[str, list[SavedFile]] = {}
        for file in self._files:
            by_name.setdefault(file.name, []).append(file)
        saves = self._save_numbers(file.name for file in written if file.name not in by_name)
        replaced: set[SavedFile] = set()
        for new in written:
            earlier = by_name.get(new.name, [])
            # Hosts may each have their own file of one name.
            own = next((file for file in earlier if file.writer == new.writer), None)
            replaced.update(file for file in earlier if not own or file is own or _are_replicas(file, own))
            old = own or next(iter(earlier), None)
            self.written.append(
                new._replace(save=old.save, role=old.role) if old else new._replace(save=saves[new.name])
            )
        self._files = [*(file for file in self._files if file not in replaced), *self.written]

    def hosts_in_doubt(self, answering: Collection[str]) -> list[str]:
        """Lists absent hosts whose shards the user may have replaced too. To restore their old ones would mix saves."""
        away: set[str] = set()
        for series in {self._series(file.name) for file in self.written if _is_weights(file)}:
            old = [file for file in self._newest if self._series(file.name) == series]
            new = [file for file in self.written if self._series(file.name) == series]
            if _count_distinct(new) < _count_distinct(old):
                away.update(file.writer for file in old)
        return sorted(away.difference(answering))

    def result(self, order: tuple[int, ...]) -> Manifest:
        saved = with_roles([file for file in self._files if not file.has_its_own_pace], self._kind_of)
        amended = replace(
            self._manifest, order=order, files=[*saved, *(file for file in self._files if file.has_its_own_pace)]
        )
        if not self.changes_the_weights:
            return amended
        weights = [file for file in saved if self._save_of(file)] or saved
        latest = max((file.mtime_ns / 1e9 for file in weights), default=amended.saved)
        has_new_weights = any(map(_is_weights, self.written))
        return replace(amended, saved=latest if has_new_weights else min(latest, amended.saved), standing="whole")

    def _save_numbers(self, added: Iterable[str]) -> dict[str, int]:
        """A file that is added to the folder of a save is of that save. Any other is of a later one."""
        of_folder = {names.step_folder(file.name): file.save for file in self._files if _is_weights(file)}
        of_folder.pop(None, None)
        steps = {name: tuple(self._steps(f"{names.step_folder(name) or name}/")) for name in added}
        first = max((file.save for file in self._files), default=0) + 1
        later = {found: number for number, found in enumerate(sorted(set(steps.values())), first)}
        return {name: of_folder.get(names.step_folder(name), later[found]) for name, found in steps.items()}

    def _save_of(self, file: SavedFile) -> tuple[int, bool] | None:
        """A file like `last.ckpt` is a save by itself, beside the numbered one."""
        is_of_a_save = _is_weights(file) and not names.is_best(file.name)
        return (file.save, bool(self._kind_of(file.name).steps)) if is_of_a_save else None

    def _series(self, name: str) -> tuple[str, str]:
        """The folder counts too, since `run2/step-100` has the pattern of `run1/step-100`."""
        return names.folder_name(names.step_folder(name) or name), self._kind_of(name).pattern

    def _steps(self, name: str) -> list[float]:
        return steps_of(self._kind_of(name))


def _is_weights(file: SavedFile) -> bool:
    return not file.has_its_own_pace and names.is_state(file.name, file.size)


def _are_replicas(file: SavedFile, other: SavedFile) -> bool:
    return bool(file.sha256) and file.sha256 == other.sha256


def _with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _is_within(name: str, places: Collection[str]) -> bool:
    return bool(places) and any(place in places for place in _with_parents(name))


def _count_distinct(files: Iterable[SavedFile]) -> int:
    return len({(file.name, file.sha256) for file in files})
