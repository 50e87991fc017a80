"""Packs a working directory, leaving out what git ignores."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raybootstrap.core.findings import UsageFailure, bad_usage, error

MOST_BYTES = 100 << 20
MOST_FILES = 100_000
NEVER_SHIPPED = {".git", "__pycache__"}
IGNORE_FILES = (".git/info/exclude", ".gitignore", ".rayignore")

# Each folder's patterns, the outermost first.
Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path) -> bytes:
    if not folder.is_dir():
        raise bad_usage(f"--working-dir {folder} is not a folder.", "Check the path.")
    root = folder.resolve()
    buffer = io.BytesIO()
    try:
        entries = _measure(root)
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
            for name, source in entries.items():
                archive.add(source, name, recursive=False, filter=_owned_by_nobody)
    except OSError as problem:
        raise bad_usage(f"{problem.filename} can't be shipped: {problem.strerror}.", "Add it to .gitignore.") from None
    return buffer.getvalue()


def _measure(root: Path) -> dict[str, Path]:
    entries: dict[str, Path] = {}
    sizes: dict[str, int] = {}
    for path in _walk(root, _rules_above(root)):
        name = path.relative_to(root).as_posix()
        # A link to a file outside would dangle on the hosts. One to a folder is taken for data that is there.
        leaves = path.is_symlink() and path.is_file() and not _stays_inside(path, root)
        entries[name] = path.resolve() if leaves else path
        sizes[name] = entries[name].lstat().st_size
        if len(entries) > MOST_FILES:
            raise _too_large(root, f"more than {MOST_FILES:,} files", sizes)
    if sum(sizes.values()) > MOST_BYTES:
        raise _too_large(root, f"{sum(sizes.values()) / 2**20:,.0f} MiB, and the limit is {MOST_BYTES >> 20}", sizes)
    return entries


def _stays_inside(link: Path, root: Path) -> bool:
    return not link.readlink().is_absolute() and link.resolve().is_relative_to(root)


def _walk(folder: Path, inherited: Rules) -> Iterator[Path]:
    rules = [*inherited, *_rules_of(folder)]
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
        if entry.name in NEVER_SHIPPED or _is_ignored(path, is_folder, rules):
            continue
        if is_folder and not (path / "pyvenv.cfg").exists():
            yield path
            yield from _walk(path, rules)
        elif entry.is_file() or entry.is_symlink():
            yield path


def _rules_above(root: Path) -> Rules:
    """Those of the repository around it, unless they ignore the very folder that was asked for."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_of(folder)]
    return [] if _is_ignored(root, True, rules) else rules


def _rules_of(folder: Path) -> Rules:
    files = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
    lines = [line for file in files for line in file.read_text("utf-8-sig", "replace").splitlines()]
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))] if lines else []


def _is_pattern(line: str) -> bool:
    """git passes over a malformed line."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _owned_by_nobody(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode |= 0o700 if entry.isdir() else 0o600
    return entry


def _too_large(root: Path, amount: str, sizes: dict[str, int]) -> UsageFailure:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    listing = "".join(f"\n  {sizes[name] / 2**20:8,.1f} MiB  {name}" for name in largest)
    remedy = "Add them to .gitignore or .rayignore, choose a smaller --working-dir, or use --cwd."
    return UsageFailure(error("working-dir-too-large", [], f"{root} holds {amount}. The largest:{listing}", remedy))
