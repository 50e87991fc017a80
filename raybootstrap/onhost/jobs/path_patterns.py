"""Finds the files that a path or a glob selects, and the names under which they are fetched."""

from __future__ import annotations

import functools
import itertools
import os
import re
from fnmatch import fnmatchcase
from typing import Iterator, Sequence

from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import Entry, FolderLink
from raybootstrap.onhost.store import hidden_folders
from raybootstrap.onhost.system.files import list_dir
from raybootstrap.onhost.transfer import trees

WILDCARD = re.compile(r"[*?[]")


class PathPattern:
    def __init__(self, folder: str, path: str) -> None:
        """Names start at `base`: the folder that holds the path, or the last one before the glob's first wildcard."""
        folder, path = os.path.normpath(folder), os.path.normpath(os.path.expanduser(path))
        whole = os.path.normpath(os.path.join(folder, path))
        self._is_glob = bool(WILDCARD.search(path)) and not os.path.lexists(whole)
        if self._is_glob:
            parts = path.split("/")
            fixed = list(itertools.takewhile(lambda part: not WILDCARD.search(part), parts))
            self.base = os.path.normpath(os.path.join(folder, "/".join([*fixed, ""])))
            self._parts = parts[len(fixed) :]
        elif whole == folder:
            self.base, self._parts = folder, []
        else:
            self.base, self._parts = os.path.dirname(whole), [os.path.basename(whole)]
        # All that is selected lies in this.
        self.root = self.base if self._is_glob else whole
        self._folder, self._whole = folder, whole

    def folder_link(self) -> FolderLink | None:
        """Describes the links to folders in the path, before any wildcard. None if there are none."""
        inner = self.root if os.path.isdir(self.root) else os.path.dirname(self.root)
        # Those that lead to the job's folder itself are no part of what the job wrote.
        links = [path for path in _steps_to(inner) if os.path.islink(path) and not is_within(self._folder, path)]
        if not links:
            return None
        real, top, home = (os.path.realpath(path) for path in (inner, self._folder, os.path.expanduser("~")))
        is_inside = is_within(inner, self._folder) and is_within(os.path.dirname(real), top)
        if is_inside:
            name = os.path.relpath(real, top)
        else:
            name = os.path.join("~", os.path.relpath(real, home)) if is_within(real, home) else real
        if self._is_glob and WILDCARD.search(name):
            return None
        return FolderLink(
            real_path=name + self._whole[len(inner) :],
            target_name=os.path.basename(os.path.normpath(os.readlink(links[-1]))),
            made=max(os.lstat(path).st_mtime for path in links),
            is_inside=is_inside,
        )

    def scan(self) -> trees.Tree:
        """Leaves out the copies and claims of jobs on shared storage, which only repeat or list their files."""
        tree = self._scan_all()
        tree.entries[:] = [entry for entry in tree.entries if not hidden_folders.NO_OUTPUTS.search(entry.name)]
        return tree

    def _scan_all(self) -> trees.Tree:
        tree = trees.Tree(self.base, [], [], [])
        if not self._is_glob:
            return (
                trees.scan(self.base, "".join(self._parts), keeps_links=False) if os.path.lexists(self.root) else tree
            )
        matches, parents = set(self._expand("", self._parts, tree.failed)), set()
        links = self._take_out_links(matches, tree)
        for name in sorted([*matches, *links]):
            above = _steps_to(name)[:-1]
            if matches.isdisjoint(above):
                tree.entries.extend(_folder_entry(tree, folder) for folder in above if folder not in parents)
                parents.update(above)
                if name in links:
                    tree.entries.append(links[name])
                    continue
                found = trees.scan(self.base, name, keeps_links=False)
                tree.entries.extend(found.entries)
                tree.skipped.extend(found.skipped)
                tree.failed.extend(found.failed)
        return tree

    def _take_out_links(self, matches: set[str], tree: trees.Tree) -> dict[str, Entry]:
        """Removes the matches that are, or lie behind, a link to a folder. Returns those that can stay links.

        Such a link may lead to another save on each host, and the files behind it would arrive as one.
        """
        is_link = functools.lru_cache(maxsize=None)(lambda name: _is_link_to_folder(tree.path(name)))
        behind = {name: link for name in matches for link in reversed(_steps_to(name)) if is_link(link)}
        matches.difference_update(behind)
        base, kept = os.path.realpath(self.base), {}
        for link in sorted(set(behind.values())):
            real = os.path.realpath(tree.path(link))
            target = os.path.relpath(real, base)
            if is_within(real, base) and any(is_within(target, name) or is_within(name, target) for name in matches):
                kept[link] = Entry(link, "link", target=os.path.relpath(real, os.path.dirname(f"{base}/{link}")))
            else:
                tree.skipped.append((link, f"it is a link to the folder {real}; name it by itself to copy that"))
        return kept

    def name_of(self, path: str) -> str | None:
        """Returns the name of a file that need not be on this host, or None if it is not selected."""
        if not is_within(path, self.root):
            return None
        name = os.path.relpath(path, self.base)
        return name if not self._is_glob or _begins_with(name.split("/"), self._parts) else None

    def _expand(self, name: str, parts: Sequence[str], failed: list[tuple[str, str]]) -> Iterator[str]:
        if not parts:
            yield name
            return
        try:
            children = list_dir(os.path.join(self.base, name))
        except OSError as error:
            failed.append((name or ".", error.strerror or str(error)))
            return
        is_deep = parts[0] == "**" and len(parts) > 1
        if is_deep:
            yield from self._expand(name, parts[1:], failed)
        for child in children:
            inner = os.path.join(name, child)
            if not is_deep and fnmatchcase(child, parts[0]):
                yield from self._expand(inner, parts[1:], failed)
            # A link may lead round in a circle.
            elif is_deep and not os.path.islink(os.path.join(self.base, inner)):
                yield from self._expand(inner, parts, failed)


def is_within(path: str, folder: str) -> bool:
    """Both are normalised. A folder is within itself."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _steps_to(path: str) -> list[str]:
    """Lists the folders above a path, from the top, and then the path itself."""
    return [step for step in itertools.accumulate(path.split("/"), "{}/{}".format) if step]


def _folder_entry(tree: trees.Tree, name: str) -> Entry:
    with ignoring(OSError, because="the scan of what it held reports that it is gone"):
        return Entry(name, "folder", mode=os.stat(tree.path(name)).st_mode & 0o777)
    return Entry(name, "folder")


def _is_link_to_folder(path: str) -> bool:
    return os.path.islink(path) and os.path.isdir(path)


def _begins_with(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return _begins_with(names, parts[1:]) or _begins_with(names[1:], parts)
    return fnmatchcase(names[0], parts[0]) and _begins_with(names[1:], parts[1:])
