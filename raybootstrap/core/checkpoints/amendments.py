"""Applies to a snapshot what a user has deleted or replaced on some hosts, so that every host gets the same files."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Collection, Iterable, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names, pointers, resuming
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.save_names import SaveNames
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


class Changes(NamedTuple):
    """The names of the files and folders that a user has changed on one host."""

    deleted: Collection[str] = ()
    written: Collection[str] = ()
    # Those of them that the job had written after its snapshot, in a save that was never proven whole.
    unproven: Collection[str] = ()


class Amendment:
    """It applies the deletions at once. Pass `replace` the files that `wanted` names, and then take `result`."""

    def __init__(self, manifest: Manifest, changes: Mapping[str, Changes], is_borrowed: bool) -> None:
        self._manifest, self._changes, self._names = manifest, changes, SaveNames(manifest, is_borrowed)
        self._files = manifest.files
        self._newest = self._newest_save()
        writers = {file.writer for file in self._newest if _is_weights(file)}
        # The host on which a deletion of the newest save counts. Another may only have been short of room.
        self.lead = next((host for host in manifest.hosts if host in writers), "")
        self.deleted: list[SavedFile] = []
        self.written: list[SavedFile] = []
        # By host: a file of the newest save that was deleted there, and comes back.
        self.put_back: dict[str, str] = {}
        # Changed files that stay a part of an unproven save, and are set aside with it.
        self.disregarded: set[Place] = set()
        # A shard that was replaced, and one of the same save that was not.
        self.mixed_shards: tuple[SavedFile, SavedFile] | None = None
        self._is_repointed = False
        self._delete()

    @property
    def changes_the_weights(self) -> bool:
        """Whether earlier snapshots are void, since a restart must not go back to what the user has done away with."""
        has_files = any(file.role != "log" for file in self._files)
        changed = (file for file in self.deleted + self.written if _is_weights(file))
        return not has_files or self._is_repointed or any(file.is_needed for file in changed)

    def has_files_in(self, folder: str) -> bool:
        return any(file.name.startswith(f"{folder}/") for file in self._newest)

    def wanted(self, host: str) -> list[str]:
        """Names the host's new files that replace one of the snapshot, or are of a later save like the job's own.

        Any other is the user's own business, and stays on its host.
        """
        written, of, kind_of = self._changes[host].written, self._names.of, self._names.kind_of
        series = {of(file.name).series for file in self._manifest.files if _is_binary_weights(file)}
        highest = {of(file.name).series: of(file.name).steps for file in self._by_steps(self._files)}
        later = (name for name in written if of(name).series in series)
        chosen = {name for name in later if of(name).steps >= highest.get(of(name).series, ())}
        beside = {(names.folder_name(name), kind_of(name).steps) for name in chosen if of(name).steps}
        alike = filter(self._names.is_like_the_jobs, written)
        chosen.update(name for name in alike if (names.folder_name(name), kind_of(name).steps) in beside)
        chosen.update({file.name for file in self._manifest.files if file.role != "log"}.intersection(written))
        folders = {of(name).folder for name in [*chosen, *(file.name for file in self.deleted)]} - {""}
        return sorted(name for name in written if name in chosen or _is_within(name, folders))

    def replace(self, written: Sequence[SavedFile], torn: Collection[str], texts: Iterable[str]) -> None:
        """Takes in files that the user has written, each under the host that has it.

        `torn` names those that are cut short. `texts` has what any like `latest` now say.
        """
        by_name: dict[str, list[SavedFile]] = {}
        for file in self._files:
            by_name.setdefault(file.name, []).append(file)
        fresh = [new for new in written if not any(_are_replicas(new, old) for old in by_name.get(new.name, ()))]
        written = self._without_unproven(written, fresh, torn)
        saves = self._save_numbers([file.name for file in written if file.name not in by_name])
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
        staying = [file for file in self._files if file not in replaced]
        self._look_for_mixed_shards(set(fresh).intersection(written), staying)
        self._files = [*staying, *self.written]
        for pointer in texts:
            self._follow(pointer)

    def result(self, order: tuple[int, ...]) -> Manifest:
        saved = with_roles([file for file in self._files if not file.has_its_own_pace], self._names.kind_of)
        others = (file for file in self._files if file.has_its_own_pace)
        amended = replace(self._manifest, order=order, files=[*saved, *others])
        if not self.changes_the_weights:
            return amended
        main = resuming.main_file(amended)
        written_at = main.mtime_ns / 1e9 if main else amended.saved
        has_new_weights = any(map(_is_weights, self.written))
        return replace(
            amended, saved=written_at if has_new_weights else min(written_at, amended.saved), standing="whole"
        )

    def _newest_save(self) -> list[SavedFile]:
        if not (main := resuming.main_file(self._manifest)):
            return []
        save = self._names.of(main.name).save
        files = self._manifest.saved_files
        return [file for file in files if file.save == main.save or self._names.of(file.name).save == save]

    def _delete(self) -> None:
        lead = self._changes.get(self.lead, Changes())
        led = [file.name for file in self._newest if file.writer == self.lead]
        # To delete what a cut save has left of a file is not to give up its last whole version.
        is_rollback = any(_is_within(name, lead.deleted) and name not in lead.unproven for name in led)
        has_lead_acted = is_rollback or not set(led).isdisjoint(lead.written)
        weights = [file for file in self._newest if names.is_checkpoint(file.name, file.size)]
        for host, changes in self._changes.items() if not has_lead_acted else ():
            if lost := [file for file in weights if _is_within(file.name, changes.deleted)]:
                self.put_back[host] = max(lost, key=lambda file: file.writer == host).name
        counted = {host: changes.deleted for host, changes in self._changes.items() if host not in self.put_back}
        going = {file for file in self._files if _is_within(file.name, counted.get(file.writer, ()))}
        if is_rollback:
            going.update(self._along_with([file for file in going if file.writer == self.lead], lead.deleted))
            going.update(self._partial_saves([file for file in self._files if file not in going]))
        self.deleted = [file for file in self._files if file in going and file.role != "log"]
        self._files = [file for file in self._files if file not in going]

    def _along_with(self, files: Collection[SavedFile], deleted: Collection[str]) -> list[SavedFile]:
        """Takes what the lead has deleted of its own. Other hosts' files go with their folder, namesake or save."""
        places = {place for file in files for place in _with_parents(file.name) if place in deleted}
        staying = (file for file in self._files if file.writer == self.lead and not _is_within(file.name, places))
        saves = set(map(self._save_of, files)).difference([None], map(self._save_of, staying))
        return [file for file in self._files if _is_within(file.name, places) or self._save_of(file) in saves]

    def _partial_saves(self, left: Sequence[SavedFile]) -> list[SavedFile]:
        """A rollback passes over saves of which some hosts' files were deleted earlier, if one before them is whole."""
        of = self._names.of
        by_save: dict[str | float | None, list[SavedFile]] = {}
        for file in sorted(left, key=lambda file: -file.save):
            if (save := of(file.name).save) is not None and not file.has_its_own_pace:
                by_save.setdefault(save, []).append(file)
        newest = [file for file in self._newest if of(file.name).steps]
        partial: list[SavedFile] = []
        for files in by_save.values() if by_save.keys().isdisjoint(of(file.name).save for file in newest) else ():
            if self._has_all_of(files, newest):
                return partial
            is_alike = self._count(files).keys() & self._count(newest).keys()
            partial += files if is_alike else []
        return []

    def _without_unproven(
        self, written: Sequence[SavedFile], fresh: Sequence[SavedFile], torn: Collection[str]
    ) -> list[SavedFile]:
        """An edit or a `touch` makes no unproven save whole. Only new weights of each kind that a save has do."""
        is_in_place = not any(self._names.of(file.name).steps for file in self._newest)
        unproven = {
            (host, name)
            for host, changes in self._changes.items()
            for name in set(changes.unproven).intersection(changes.written)
            # Beside numbered saves, a file like `latest` is the user's to correct.
            if self._names.is_like_the_jobs(name)
            and (is_in_place or names.is_state(name) or self._names.of(name).steps)
        }
        saves = {self._names.of(name).save for _, name in unproven}
        for save in saves:
            new, old = (
                [file for file in files if self._names.of(file.name).save == save] for files in (fresh, self._newest)
            )
            like = old if save is None else [file for file in self._newest if self._names.of(file.name).steps]
            if not new or not self._has_all_of(new, like) or any(file.name in torn for file in new):
                self.disregarded.update(place for place in unproven if self._names.of(place[1]).save == save)
        return [file for file in written if (file.writer, file.name) not in self.disregarded]

    def _look_for_mixed_shards(self, new: Collection[SavedFile], staying: Collection[SavedFile]) -> None:
        """A random generator's state is no shard of the weights, and may be from another save."""
        of = self._names.of
        shards = (file for file in new if _is_weights(file) and "rng" not in file.name)
        replaced = {(of(file.name).series, of(file.name).steps): file for file in shards}
        new_names = {file.name for file in new}
        for file in (file for file in staying if file.is_needed and file.name not in new_names):
            if other := replaced.get((of(file.name).series, of(file.name).steps)):
                self.mixed_shards = other, file

    def _follow(self, pointer: str) -> None:
        """Makes the save that it names the newest, so that every host gets that one."""
        named = pointers.files_of_step(self._files, pointers.step_named_by(pointer), self._names.kind_of)
        if any(file.role == "older" for file in named):
            self._files, self._is_repointed = pointers.as_the_newest(self._files, named), True

    def _save_numbers(self, added: Collection[str]) -> dict[str, int]:
        """A file that is added to one of the job's saves is of that save. Any other is of a later one."""
        of = self._names.of
        numbers = {of(file.name).save: file.save for file in self._files if _is_weights(file)}
        first = max((file.save for file in self._files), default=0) + 1
        for number, name in enumerate(sorted(added, key=lambda name: (not of(name).steps, of(name).steps)), first):
            numbers.setdefault(self._save_with(name, numbers), number)
        return {name: numbers[self._save_with(name, numbers)] for name in added}

    def _save_with(self, name: str, saves: Collection[str | float | None]) -> str | float | None:
        return next((folder for folder in _with_parents(name) if folder in saves), self._names.of(name).save)

    def _save_of(self, file: SavedFile) -> tuple[int, bool] | None:
        """A file like `last.ckpt` is a save by itself, beside the numbered one."""
        is_of_a_save = _is_weights(file) and not names.is_best(file.name)
        return (file.save, bool(self._names.kind_of(file.name).steps)) if is_of_a_save else None

    def _by_steps(self, files: Iterable[SavedFile]) -> list[SavedFile]:
        return sorted(filter(_is_weights, files), key=lambda file: self._names.of(file.name).steps)

    def _has_all_of(self, files: Iterable[SavedFile], save: Iterable[SavedFile]) -> bool:
        return not self._count(save) - self._count(files)

    def _count(self, files: Iterable[SavedFile]) -> Counter[str]:
        weights = {file.name for file in files if _is_weights(file) and not names.is_best(file.name)}
        return Counter(self._names.of(name).series for name in weights)


def _is_weights(file: SavedFile) -> bool:
    return not file.has_its_own_pace and names.is_state(file.name, file.size)


def _is_binary_weights(file: SavedFile) -> bool:
    return _is_weights(file) and not names.is_text(file.name, file.size)


def _are_replicas(file: SavedFile, other: SavedFile) -> bool:
    return bool(file.sha256) and file.sha256 == other.sha256


def _with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _is_within(name: str, places: Collection[str]) -> bool:
    return bool(places) and any(place in places for place in _with_parents(name))
