"""A job's snapshots on this host: their manifests, and copies of their files. Hosts that share a home share it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator

from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, order_of
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.store import job_files
from raybootstrap.onhost.store.shared_copies import SharedCopies
from raybootstrap.onhost.system.files import FORMAT, list_dir, make_private_dir, sync_to_disk, write_private

SECOND_NS = 10**9
FILES_A_LINE = 5000
# It outlasts the snapshots, so that `fetch` knows whether a host that was lost has anything to add.
LEFT_BEHIND = "left-behind"


class SnapshotStore:
    def __init__(self, cluster: str, job: str) -> None:
        self.folder = job_files.job_dir(cluster, job) / "snapshots"
        # A copy is moved here only once it is whole on the disk.
        self.copies = self.folder / "files"

    @functools.cached_property
    def shared_copies(self) -> SharedCopies:
        return SharedCopies(self.folder)

    @property
    def may_have_copies(self) -> bool:
        return self.copies.is_dir() or bool(self.shared_copies.folder)

    def manifest_ids(self) -> list[str]:
        """Lists them, the newest first."""
        ids = [name[: -len(".json")] for name in list_dir(self.folder / "manifests") if not name.startswith(".")]
        return sorted(ids, key=order_of, reverse=True)

    def manifest(self, snapshot: str) -> Manifest | None:
        return _read(self._manifest_path(snapshot))

    def manifests(self) -> Iterator[Manifest]:
        """Yields those that can be read, the newest first."""
        return filter(None, map(self.manifest, self.manifest_ids()))

    def stored_at(self, snapshot: str) -> float:
        return self._manifest_path(snapshot).stat().st_mtime

    def add_manifest(self, manifest: Manifest) -> None:
        _write(self._manifest_path(manifest.id), manifest)

    def manifest_line(self, snapshot: str, offset: int) -> str:
        """Returns one line unparsed, as it travels between hosts. It is empty if there is none."""
        return next(_lines(self._manifest_path(snapshot), offset), "")

    def add_manifest_line(self, snapshot: str, line: str, draft_name: str, is_last: bool) -> None:
        """Collects a manifest's lines in a draft. With the last, the manifest takes its place."""
        draft, path = make_private_dir(self.folder / "incoming") / draft_name, self._manifest_path(snapshot)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w", encoding="ascii") as file:
                file.write(line)
            if is_last:
                sync_to_disk(draft)
                make_private_dir(path.parent)
                draft.replace(path)
                sync_to_disk(path.parent)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def left_behind(self) -> list[Manifest]:
        """Lists, for each attempt that another went on from, the files that no host got of it. The newest is first."""
        folder = self.folder / LEFT_BEHIND
        found = filter(None, (_read(folder / name) for name in list_dir(folder) if not name.startswith(".")))
        return sorted(found, key=lambda manifest: manifest.order, reverse=True)

    def add_left_behind(self, manifest: Manifest) -> None:
        _write(self.folder / LEFT_BEHIND / f"{manifest.id}.json", manifest)

    def remove_manifest(self, snapshot: str) -> None:
        self._manifest_path(snapshot).unlink(missing_ok=True)

    def remove_copy(self, identity: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.copies}/{identity}")

    def copy_of(self, file: SavedFile) -> str | None:
        """Returns the path of this host's copy, if it has one that has not changed."""
        if is_unchanged(path := f"{self.copies}/{file.id}", file):
            return path
        shared = self.shared_copies.folder
        return path if shared and is_unchanged(path := f"{shared}/{file.id}", file) else None

    def _manifest_path(self, snapshot: str) -> Path:
        return self.folder / "manifests" / f"{snapshot}.json"


def to_lines(manifest: Manifest) -> Iterator[tuple[str, bool]]:
    """Yields each line, and whether it is the last. Each is the manifest with some of its files, to bound its size."""
    starts = range(0, max(1, len(manifest.files)), FILES_A_LINE)
    for number, start in enumerate(starts, 1):
        part = replace(manifest, files=manifest.files[start : start + FILES_A_LINE])
        record = {**part.to_json(), "format": FORMAT, "lines": len(starts)}
        yield json.dumps(record, separators=(",", ":")) + "\n", number == len(starts)


def from_lines(lines: Iterable[str]) -> Manifest | None:
    """Returns None for one that is missing, damaged, or of a later release. It reads no line too many."""
    files: list[SavedFile] = []
    with ignoring(ValueError, RecursionError, because="other hosts have the manifest too"):
        for number, record in enumerate(map(json.loads, lines), 1):
            if not isinstance(record, dict) or record.get("format") != FORMAT:
                return None
            part = Manifest.from_json(record)
            files += part.files
            if number == record.get("lines", 1):
                return replace(part, files=files)
    return None


def _lines(path: Path, offset: int = 0) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, UnicodeDecodeError), open(path, "rb") as file:
        file.seek(offset)
        yield from (line.decode("ascii") for line in file)


def _read(path: Path) -> Manifest | None:
    return from_lines(_lines(path))


def _write(path: Path, manifest: Manifest) -> None:
    write_private(path, "".join(line for line, _ in to_lines(manifest)))


def is_unchanged(path: str, file: SavedFile) -> bool:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    # Some file systems keep only whole seconds.
    return status.st_size == file.size and status.st_mtime_ns in (file.mtime_ns, file.mtime_ns // SECOND_NS * SECOND_NS)


def path_of(base: str, name: str, protected: str) -> str:
    """A `~` means the home only if the user has named such a path. A script may make a folder that is called so."""
    is_in_the_home = protected.startswith("~") and f"{name}/".startswith(f"{protected.partition('/')[0]}/")
    return os.path.normpath(os.path.join(base, os.path.expanduser(name) if is_in_the_home else name))
