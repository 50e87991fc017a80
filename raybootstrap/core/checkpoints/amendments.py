"""Applies to a snapshot what a user has deleted or replaced on some hosts, so that every host gets the same files."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Collection, Mapping, Sequence

from raybootstrap.core.checkpoints import names, pointers, resuming, trial_names
from raybootstrap.core.checkpoints.changes import Changes
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.deletions import Deletions
from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.checkpoints.save_names import SaveNames, is_within, with_parents
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile


def of_each_trial(manifest: Manifest, changes: Mapping[str, Changes], is_borrowed: bool) -> list[Amendment]:
    """Each of a driver's trials has a newest save of its own. Most jobs have none, and so get one amendment."""
    files: dict[str, list[SavedFile]] = {"": []}
    for file in manifest.files:
        files.setdefault(trial_names.judge_of(manifest, file.name), []).append(file)
    written: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for host, found in changes.items():
        for name in found.written:
            written[trial_names.judge_of(manifest, name), host].add(name)
    amendments = []
    for trial, own in files.items():
        share = {host: found._replace(written=written[trial, host]) for host, found in changes.items()}
        amendments.append(Amendment(replace(manifest, files=own), share, is_borrowed, trial))
    return amendments


def applied(manifest: Manifest, amendments: Sequence[Amendment], order: tuple[int, ...]) -> Manifest:
    results, trials = [amendment.result(order) for amendment in amendments], {one.trial for one in amendments}
    others = [file for file in manifest.files if trial_names.judge_of(manifest, file.name) not in trials]
    saved = max(result.saved for result in [*results, *[manifest] * bool(others)])
    files = [*others, *(file for result in results for file in result.files)]
    # A file like `latest` may name a save of any trial.
    for amendment in amendments if others else ():
        for pointer, text in amendment.pointer_texts.items():
            named = pointers.named_files(files, pointer, text, amendment.saves.kind_of)
            files = pointers.with_named_as_newest(files, pointer, named) or files
    return replace(results[0], saved=saved, files=files)


def with_new_times(earlier: Manifest, touched: Collection[SavedFile]) -> Manifest:
    """Gives an earlier snapshot the touched files. Their copies may be hard links, whose times have changed too."""
    by_content = {(file.writer, file.name, file.sha256): file for file in touched if file.sha256}
    files = [
        new._replace(save=file.save, role=file.role)
        if (new := by_content.get((file.writer, file.name, file.sha256)))
        else file
        for file in earlier.files
    ]
    return replace(earlier, files=files)


class Amendment:
    """Pass `apply` the files that `wanted` names, and then take `result`."""

    def __init__(self, manifest: Manifest, changes: Mapping[str, Changes], is_borrowed: bool, trial: str) -> None:
        """The manifest has only the files of that trial, or of the rest of the job."""
        self._manifest, self._changes, self._files, self.trial = manifest, changes, manifest.files, trial
        self.saves = SaveNames(manifest, is_borrowed, trial)
        self._by_name: dict[str, list[SavedFile]] = {}
        for file in manifest.files:
            self._by_name.setdefault(file.name, []).append(file)
        self.deleted: list[SavedFile] = []
        self.put_back: Mapping[str, str] = {}
        self.is_swept = False
        # Those with new content, and those that only have a new time.
        self.written: list[SavedFile] = []
        self.touched: list[SavedFile] = []
        # Changed files that do not count, and are set aside: those of an unproven save, and a host's stale copies.
        self.unproven: set[Place] = set()
        self.stale: set[Place] = set()
        # A shard that was replaced, and one of the same save that was not.
        self.mixed_shards: tuple[SavedFile, SavedFile] | None = None
        # What each changed file like `latest` now says.
        self.pointer_texts: dict[str, str] = {}
        self._is_repointed = False

    @property
    def changes_the_weights(self) -> bool:
        """Whether earlier snapshots are void, since a restart must not go back to what the user has done away with."""
        has_files = any(file.role != "log" for file in self._files)
        changed = filter(self.saves.is_weights, self.deleted + self.written)
        return not has_files or self._is_repointed or any(file.is_needed for file in changed)

    def wanted(self, host: str) -> list[str]:
        """Names the host's new files that replace one of the snapshot, or are of a later save like the job's own.

        Any other is the user's own business, and stays on its host.
        """
        written, of, kind_of = self._changes[host].written, self.saves.of, self.saves.kind_of
        deleted = {name for changes in self._changes.values() for name in changes.deleted}
        weights = [file for file in self._files if self.saves.is_weights(file) and not names.is_text(file.name)]
        highest: dict[str, tuple[float, ...]] = {of(file.name).series: () for file in weights}
        for name in (of(file.name) for file in weights if not is_within(file.name, deleted)):
            highest[name.series] = max(highest[name.series], name.steps)
        chosen = {name for name in written if of(name).series in highest and of(name).steps >= highest[of(name).series]}
        beside = {(names.folder_name(name), kind_of(name).steps) for name in chosen if of(name).steps}
        alike = filter(self.saves.is_like_the_jobs, written)
        chosen.update(name for name in alike if (names.folder_name(name), kind_of(name).steps) in beside)
        chosen.update(name for name in written if any(file.role != "log" for file in self._by_name.get(name, ())))
        folders = {of(name).folder for name in [*chosen, *(self._by_name.keys() & deleted)]} - {""}
        return sorted(name for name in written if name in chosen or is_within(name, folders))

    def apply(self, found: Sequence[SavedFile], torn: Collection[str], pointer_texts: Mapping[Place, str]) -> None:
        """`found` has each file under the host that has it, and `torn` names those that are cut short."""
        same = {file for file in found if self._has_known_content(file)}
        self.touched = [file for file in found if file in same and self._own_version(file)]
        fresh = self._without_stale([file for file in found if file not in same])
        fresh = self._without_unproven(fresh, torn)
        has_lead_written = any(file.writer == self.saves.lead for file in filter(self.saves.is_weights, fresh))
        deletions = Deletions(self.saves, self._files, self._changes, has_lead_written)
        self.put_back, self.is_swept = deletions.put_back, deletions.is_swept
        self.deleted = [file for file in self._files if file in deletions.going and file.role != "log"]
        self._files = [file for file in self._files if file not in deletions.going]
        self._take_in(fresh)
        changed = pointer_texts.keys() & {(file.writer, file.name) for file in fresh}
        self.pointer_texts = {place[1]: pointer_texts[place] for place in changed}
        for pointer, text in self.pointer_texts.items():
            named = pointers.named_files(self._files, pointer, text, self.saves.kind_of)
            if files := pointers.with_named_as_newest(self._files, pointer, named):
                self._files, self._is_repointed = files, True

    def result(self, order: tuple[int, ...]) -> Manifest:
        if not self.changes_the_weights:
            return replace(self._manifest, order=order, files=self._files)
        saved = with_roles([file for file in self._files if not file.has_its_own_pace], self.saves.kind_of)
        others = (file for file in self._files if file.has_its_own_pace)
        amended = replace(self._manifest, order=order, files=[*saved, *others], standing="whole")
        amended = replace(amended, notes={}, may_lack_a_note=False)
        main = resuming.main_file(amended)
        written_at = main.mtime_ns / 1e9 if main else amended.saved
        has_new_weights = any(map(self.saves.is_weights, self.written))
        return replace(amended, saved=written_at if has_new_weights else min(written_at, amended.saved))

    def _has_known_content(self, new: SavedFile) -> bool:
        """A file on shared storage may be unread. All hosts see it alike, whatever it holds."""
        own = self._own_version(new)
        versions = [own] if own else self._by_name.get(new.name, [])
        return any(
            (old.size, old.target) == (new.size, new.target) and new.sha256 in ("", old.sha256) for old in versions
        )

    def _own_version(self, new: SavedFile) -> SavedFile | None:
        """Hosts may each have their own file of one name."""
        return next((file for file in self._by_name.get(new.name, ()) if file.writer == new.writer), None)

    def _without_stale(self, fresh: list[SavedFile]) -> list[SavedFile]:
        """A host may have an old version of another's file, which a `touch` would make look new.

        It counts only where the user has replaced that host's own weights too.
        """
        acting = {file.writer for file in fresh if self.saves.is_weights(file) and self._own_version(file)}
        for file in (file for file in fresh if file.writer not in acting and not self._own_version(file)):
            had = self._changes[file.writer].earlier_times.get(file.name)
            snapshots_times = [old.mtime_ns for old in self._by_name.get(file.name, ())]
            if had and snapshots_times and had not in snapshots_times:
                self.stale.add((file.writer, file.name))
        return [file for file in fresh if (file.writer, file.name) not in self.stale]

    def _without_unproven(self, fresh: list[SavedFile], torn: Collection[str]) -> list[SavedFile]:
        """An edit or a `touch` makes no unproven save whole. Only new weights of each kind that a save has do."""
        of, newest, suspects = self.saves.of, self.saves.newest, self._suspects(fresh)
        for save in {of(name).save for _, name in suspects}:
            new = [file for file in fresh if of(file.name).save == save]
            like = (file for file in newest if (of(file.name).save is None) == (save is None))
            if not new or self.saves.count(like) - self.saves.count(new) or any(file.name in torn for file in new):
                self.unproven.update(place for place in suspects if of(place[1]).save == save)
        return [file for file in fresh if (file.writer, file.name) not in self.unproven]

    def _suspects(self, fresh: list[SavedFile]) -> set[Place]:
        """Finds the changed files that may be from a save that was cut short."""
        of, newest = self.saves.of, self.saves.newest
        is_in_place = not any(of(file.name).steps for file in newest)
        suspects = {(host, name) for host, changes in self._changes.items() for name in changes.unproven}
        # A write of the job's own may show only after its ranks have ended, as on NFS.
        weights = filter(self.saves.is_weights, fresh if is_in_place else ())
        suspects.update((file.writer, file.name) for file in weights if self._changes[file.writer].is_restart)
        if any(map(self.saves.is_weights, self.touched)):
            # Somebody has touched all files. Where a host was lost, nothing else shows which a cut save had written.
            suspects.update(
                (file.writer, file.name) for file in fresh if not self._changes[file.writer].has_seen_the_end
            )
        return {
            (host, name)
            for host, name in suspects - self.stale - {(file.writer, file.name) for file in self.touched}
            if name in self._changes[host].written and self.saves.is_like_the_jobs(name)
            # Beside numbered saves, a file like `latest` is the user's to correct.
            if is_in_place or names.is_state(name) or of(name).steps
        }

    def _take_in(self, fresh: list[SavedFile]) -> None:
        numbers = self._save_numbers([file.name for file in fresh if file.name not in self._by_name])
        replaced = {self._own_version(file) for file in self.touched}
        for new in fresh:
            own = self._own_version(new)
            # Files of one name and one content are replicas.
            earlier = self._by_name.get(new.name, ())
            replaced.update(file for file in earlier if not own or file is own or "" != file.sha256 == own.sha256)
        staying = [file for file in self._files if file not in replaced]
        self.written = [self._in_its_place(file, numbers) for file in fresh]
        self.touched = [self._in_its_place(file, numbers) for file in self.touched]
        self._look_for_mixed_shards(staying)
        self._files = [*staying, *self.written, *self.touched]

    def _in_its_place(self, new: SavedFile, numbers: Mapping[str, int]) -> SavedFile:
        if new.name not in self._by_name:
            return new._replace(save=numbers[new.name])
        old = self._own_version(new) or self._by_name[new.name][0]
        return new._replace(save=old.save, role=old.role)

    def _look_for_mixed_shards(self, staying: Collection[SavedFile]) -> None:
        """A random generator's state is no shard of the weights, and may be from another save."""
        of, written = self.saves.of, {file.name for file in self.written}
        shards = (file for file in self.written if self.saves.is_weights(file) and "rng" not in file.name)
        replaced = {of(file.name): file for file in shards}
        for file in (file for file in staying if file.is_needed and file.name not in written):
            if other := replaced.get(of(file.name)):
                self.mixed_shards = other, file

    def _save_numbers(self, added: Collection[str]) -> dict[str, int]:
        """A file that is added to one of the job's saves is of that save. Any other is of a later one."""
        of = self.saves.of
        numbers = {of(file.name).save: file.save for file in self._files if self.saves.is_weights(file)}

        def save_of(name: str) -> str | float | None:
            return next((folder for folder in with_parents(name) if folder in numbers), of(name).save)

        first = max((file.save for file in self._files), default=0) + 1
        for number, name in enumerate(sorted(added, key=lambda name: (not of(name).steps, of(name).steps)), first):
            numbers.setdefault(save_of(name), number)
        return {name: numbers[save_of(name)] for name in added}
