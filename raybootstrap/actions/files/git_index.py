"""Asks git what it tracks, and what it ignores in every repository."""

import os
import subprocess
from pathlib import Path

from raybootstrap.core.debug import ignoring

SECONDS = 60


class GitFailed(Exception):
    """git is not installed, or can't read the repository."""


def tracked(folder: Path) -> set[Path]:
    """Lists the files under the folder that are in git's index, with all the folders above them."""
    paths: set[Path] = set()
    for name in filter(None, _git(folder, "ls-files", "-z").split("\0")):
        path = folder / name
        while path != folder and path not in paths:
            paths.add(path)
            path = path.parent
    return paths


def global_ignore_file(folder: Path) -> Path:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    with ignoring(GitFailed, because="the setting is unset, or there is no git to have one"):
        return folder / _git(folder, "config", "--path", "core.excludesFile").removesuffix("\n")
    return default


def _git(folder: Path, *words: str) -> str:
    try:
        argv = ["git", "-c", "core.fsmonitor=", *words]
        done = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise GitFailed(str(problem)) from None
    if done.returncode:
        raise GitFailed(os.fsdecode(done.stderr).strip().partition("\n")[0])
    return os.fsdecode(done.stdout)
