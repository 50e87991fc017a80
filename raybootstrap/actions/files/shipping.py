"""Chooses which files of a working directory are shipped: those that git tracks, or would."""

import errno
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from raybootstrap.actions.files import git_index
from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import Entry
from raybootstrap.core.findings import UsageFailure, bad_usage, error
from raybootstrap.core.jobs.folders import MODULES_FOLDER
from raybootstrap.onhost.transfer.trees import Tree, entry_of

MOST_BYTES = 2 << 30
MOST_FILES = 100_000
GIT_IGNORE_FILES, OWN_IGNORE_FILE = (".git/info/exclude", ".gitignore"), ".rayignore"
# An ignored file of these kinds is named, since a job may well need it.
CODE = (".py", ".so", ".sh", ".yaml", ".yml", ".env", ".toml", ".ini", ".cfg")
JSON_SETTINGS = re.compile(r"(config|settings).*\.json$")
FOLDERS_SETTINGS = re.compile(r"(config|settings).*\.(ya?ml|toml)$")
# Code that lies deep in one of these is a tool's copy.
TOOLS_FOLDER = re.compile(r"build|dist|wandb|mlruns|outputs?|logs?|runs|node_modules|v?env")
# So many entries of an ignored folder are searched for code.
MOST_SEARCHED = 1000
IGNORED_CODE = "git ignores it. Ship it with `!NAME` in .rayignore, or list it there to hear no more"
ENV_FILE = "--env-file names it, so the job has its variables. List it in .rayignore to hear no more"

# Each folder's patterns, the outermost first.
Rules = list[tuple[Path, list["_Pattern"]]]


class _Pattern(NamedTuple):
    glob: str
    regex: re.Pattern[str]
    ignores: bool
    is_for_folders: bool


def to_ship(
    folder: Path, command: Sequence[str] = (), env_files: Sequence[Path] = (), unshipped: Sequence[str] = ()
) -> Tree:
    """Lists the files of a working directory that are shipped.

    The tree's `skipped` has what the job may miss on the hosts. `unshipped` are more lines for its .rayignore.
    """
    if not folder.is_dir():
        raise bad_usage(f"--working-dir {folder} is not a folder.", "Check the path.")
    try:
        return _Selection(folder.resolve(), env_files).make(command, unshipped)
    except OSError as problem:
        raise bad_usage(f"{problem.filename} can't be shipped: {problem.strerror}.", "Add it to .rayignore.") from None


def with_modules(tree: Tree, modules: Sequence[Path], unshipped: Sequence[str]) -> Tree:
    """Adds modules and packages from anywhere on this machine, in a folder of their own."""
    if not modules:
        return tree
    entries, paths = [*tree.entries, Entry(MODULES_FOLDER, "folder", mode=0o755)], dict[str, str]()
    skipped = list(tree.skipped)
    for module in (module.resolve() for module in modules):
        top = f"{MODULES_FOLDER}/{module.name}"
        own = to_ship(module, unshipped=unshipped) if module.is_dir() else Tree(str(module), [], [], [])
        inside = own.entries
        skipped += [(f"{module.name}/{name}", why) for name, why in own.skipped]
        entries += filter(None, [entry_of(top, str(module), module.stat())])
        entries += [entry._replace(name=f"{top}/{entry.name}") for entry in inside]
        paths |= {top: str(module), **{f"{top}/{entry.name}": str(module / entry.name) for entry in inside}}
    return tree._replace(entries=entries, paths=paths, skipped=skipped)


class _Selection:
    def __init__(self, root: Path, env_files: Sequence[Path]) -> None:
        self._env_files = {os.path.realpath(file) for file in env_files}
        self._root, self._tree = root, Tree(str(root), [], [], [])
        self._tracked: set[Path] = set()
        self._left_out: set[Path] = set()

    def make(self, command: Sequence[str], unshipped: Sequence[str]) -> Tree:
        tree, (git_rules, own_rules) = self._tree, self._rules_above()
        own_rules += [(self._root, _parse(line)) for line in unshipped]
        for path in self._walk(self._root, git_rules, own_rules, is_ignored=False):
            self._add(path)
            if len(tree.entries) > MOST_FILES:
                raise _too_large(tree, f"more than {MOST_FILES:,} files")
        if tree.size > MOST_BYTES:
            raise _too_large(tree, f"{tree.size / 2**20:,.0f} MiB, and the limit is {MOST_BYTES >> 20:,}")
        for link in (entry for entry in tree.entries if entry.kind == "link"):
            reached = Path(os.path.realpath(self._root / link.name))
            if not reached.is_relative_to(self._root) or self._is_left_out(reached):
                why = f"it is only a link, to {link.target}. What it leads to is not shipped, and must be on the hosts"
                tree.skipped.append((link.name, why))
        named = {name for name, _ in tree.skipped}
        words = (word for argument in command for word in re.split(r"[\s=,;'\"]+", argument))
        for name in sorted({os.path.normpath(word) for word in words} - named):
            # A folder that the command names is as a rule where it writes.
            if os.path.isfile(self._root / name) and self._is_left_out(self._root / name):
                tree.skipped.append((name, "the command names it, and it is ignored"))
        return tree

    def _add(self, path: Path) -> None:
        name = path.relative_to(self._root).as_posix()
        reached = Path(os.path.realpath(path)) if path.is_symlink() else None
        is_inside = reached is not None and reached.is_relative_to(self._root)
        # A link to a file outside would dangle on the hosts. One to a folder is taken for data that is there.
        is_copied = reached is not None and not is_inside and path.is_file()
        if not (entry := entry_of(name, str(path), path.stat() if is_copied else path.lstat())):
            self._skip(path, "it is a pipe, a socket or a device")
            return
        if entry.kind == "file" and not os.access(path, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        if reached and is_inside and _passes_outside(name, entry.target):
            entry = entry._replace(target=os.path.relpath(reached, path.parent))
        self._tree.entries.append(entry)

    def _walk(self, folder: Path, git_rules: Rules, own_rules: Rules, is_ignored: bool) -> Iterator[Path]:
        """`is_ignored` is for a folder that git ignores, although some files in it are shipped."""
        if folder != self._root and (folder / ".git").exists():
            self._ask_git(folder)
        git_rules = [*git_rules, *_rules_of(folder, GIT_IGNORE_FILES)]
        own_rules = [*own_rules, *_rules_of(folder, [OWN_IGNORE_FILE])]
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            own_verdict = _nearest_verdict(path, is_folder, own_rules)
            git_ignores = own_verdict is None and (is_ignored or bool(_verdict(path, is_folder, git_rules)))
            is_generated = entry.name == "__pycache__" or (is_folder and os.path.exists(path / "pyvenv.cfg"))
            if entry.name == ".git" or own_verdict or (is_generated and path not in self._tracked):
                self._left_out.add(path)
            elif own_verdict is None and self._is_env_file(entry):
                self._left_out.add(path)
                self._skip(path, ENV_FILE)
            elif git_ignores and path not in self._tracked and not (is_folder and _wants_from(path, own_rules)):
                self._left_out.add(path)
                if _holds_code(path, is_folder, is_nested=folder != self._root):
                    self._skip(path, IGNORED_CODE)
            else:
                yield path
                if is_folder:
                    yield from self._walk(path, git_rules, own_rules, git_ignores or is_generated)

    def _rules_above(self) -> tuple[Rules, Rules]:
        """Returns git's and .rayignore's rules from the folders above, unless they ignore the working directory."""
        root = self._root
        top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
        if top:
            self._ask_git(root)
        above = [folder for folder in reversed(root.parents) if top and folder.is_relative_to(top)]
        git_rules = [rule for folder in above for rule in _rules_of(folder, GIT_IGNORE_FILES)]
        git_rules = [*_global_rules(top or root), *git_rules]
        own_rules = [rule for folder in above for rule in _rules_of(folder, [OWN_IGNORE_FILE])]
        if above and (_nearest_verdict(root, True, git_rules) or _nearest_verdict(root, True, own_rules)):
            return _global_rules(root), []
        return git_rules, own_rules

    def _ask_git(self, folder: Path) -> None:
        try:
            self._tracked |= git_index.tracked(folder)
        except git_index.GitFailed as problem:
            self._skip(folder, f"any file that git both tracks and ignores, since git could not be asked: {problem}")

    def _skip(self, path: Path, why: str) -> None:
        self._tree.skipped.append((path.relative_to(self._root).as_posix(), why))

    def _is_env_file(self, entry: os.DirEntry[str]) -> bool:
        return (os.path.realpath(entry) if entry.is_symlink() else entry.path) in self._env_files

    def _is_left_out(self, path: Path) -> bool:
        return not self._left_out.isdisjoint([path, *path.parents])


def _global_rules(top: Path) -> Rules:
    return _rules_of(top, [git_index.global_ignore_file(top)])


def _passes_outside(name: str, target: str) -> bool:
    return os.path.normpath(os.path.join(os.path.dirname(name), target)).startswith(("/", "../"))


def _holds_code(path: Path, is_folder: bool, is_nested: bool) -> bool:
    """A folder at the top may well hold a run's results, with a record of its settings."""
    if not is_folder:
        return path.name.endswith(CODE) or bool(JSON_SETTINGS.match(path.name))
    with ignoring(OSError, because="a folder that can't be read holds nothing that could be shipped"):
        if any(name.endswith(".py") or FOLDERS_SETTINGS.match(name) for name in os.listdir(path)):
            return True
        if not is_nested and TOOLS_FOLDER.fullmatch(path.name):
            return False
        inside = itertools.islice(path.rglob("*"), MOST_SEARCHED if not path.name.startswith(".") else 0)
        return any(found.name.endswith(CODE if is_nested else ".py") for found in inside)
    return False


def _rules_of(folder: Path, names: Iterable[str | Path]) -> Rules:
    files = [folder / name for name in names if (folder / name).is_file()]
    lines = [line for file in files for line in file.read_text("utf-8-sig", "replace").splitlines()]
    return [(folder, [pattern for line in lines for pattern in _parse(line)])] if lines else []


def _parse(line: str) -> list[_Pattern]:
    """Returns nothing for a comment, or a malformed line. pathspec's own matching differs from git's for folders."""
    line = line if line.endswith("\\ ") else line.rstrip()
    # To git, a last `**` or `*` is a name in the folder, and never the folder itself.
    glob = re.sub(r"(^!?|/)(\*\*/|)\*\*$", r"\1**/*", line.removesuffix("/"))
    glob = re.sub(r"(^!?|/)\*$", r"\1?*", glob)
    try:
        parsed = GitIgnoreSpec.from_lines([glob]).patterns
    except ValueError:
        return []
    return [_Pattern(glob, each.regex, bool(each.include), line.endswith("/")) for each in parsed if each.regex]


def _verdict(path: Path, is_folder: bool, rules: Rules) -> bool | None:
    """Says whether the rules ignore this very path, whatever they say of its folders. None if none matches."""
    for folder, patterns in reversed(rules):
        name = path.relative_to(folder).as_posix()
        for pattern in reversed(patterns):
            match = pattern.regex.fullmatch(name)
            # pathspec has a named group for what lies inside a folder that matches.
            if match and not match.lastgroup and (is_folder or not pattern.is_for_folders):
                return pattern.ignores
    return None


def _nearest_verdict(path: Path, is_folder: bool, rules: Rules) -> bool | None:
    """Like `_verdict`, but a path that no rule matches is treated as its folder is."""
    above = [(folder, patterns) for folder, patterns in rules if folder != path]
    if not above:
        return None
    verdict = _verdict(path, is_folder, above)
    return _nearest_verdict(path.parent, True, above) if verdict is None else verdict


def _wants_from(folder: Path, rules: Rules) -> bool:
    """Whether a pattern such as `!data/labels.json` names something inside the folder."""
    for top, patterns in rules:
        starts = (f"{folder.relative_to(top).as_posix()}/", f"**/{folder.name}/")
        if any(not pattern.ignores and pattern.glob.lstrip("!/").startswith(starts) for pattern in patterns):
            return True
    return False


def _too_large(tree: Tree, amount: str) -> UsageFailure:
    largest = sorted(tree.entries, key=lambda entry: entry.size, reverse=True)[:5]
    listing = "".join(f"\n  {entry.size / 2**20:8,.1f} MiB  {entry.name}" for entry in largest)
    remedy = "Add them to .rayignore, and send data once with `raybootstrap push`. Or use --cwd."
    message = f"{tree.folder} holds {amount}. The largest:{listing}"
    return UsageFailure(error("working-dir-too-large", [], message, remedy))
