"""Which files in a job's folder can be no part of a save: tools' own files, and what the user edits in a `--cwd`."""

from __future__ import annotations

import re
from typing import Container

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.save_names import with_parents

TOOLS_ENTRIES = frozenset(
    (
        *("__pycache__", "site-packages", "node_modules", ".git", ".ipynb_checkpoints", ".triton", ".nv"),
        *(".mypy_cache", ".ruff_cache", ".pytest_cache", ".conda", ".npm", ".vscode-server", ".cursor-server"),
        # Ray Train and Ray Tune write it at each start.
        ".validate_storage_marker",
        # Logins, which a library may refresh. They must stay on their host.
        *(".ssh", ".aws", ".azure", ".kube", ".docker", ".kaggle", ".huggingface", ".netrc", ".git-credentials"),
    )
)
# Downloads and compiled kernels, some of which are named as checkpoints.
TOOLS_CACHE = re.compile(
    r"(^|/)\.cache/(huggingface|torch|torch_extensions|triton|vllm|flashinfer|pip|uv|wandb|matplotlib)(/|$)"
    r"|(^|/)\.config/(gcloud|wandb|gh|rclone)(/|$)"
)
# Many programs each keep a folder in these.
COMMON_FOLDERS = (".cache", ".config", ".local", ".local/share", ".local/state")
SOURCE_ENDINGS = (".py", ".sh", ".ipynb", ".md", ".c", ".cc", ".cpp", ".cu", ".h", ".swp", ".swo", "~")
SETTINGS_ENDINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini")
EDITED_ENDINGS = SOURCE_ENDINGS + SETTINGS_ENDINGS
NOTE_OF_A_SAVE = re.compile(r"(?i)(train(er|ing)?_)?(state|ckpt|checkpoint|progress|latest|last)\.\w+")


def is_tools_own(name: str) -> bool:
    if names.base_name(name) in TOOLS_ENTRIES:
        return True
    return ".c" in name and bool(TOOLS_CACHE.search(name))


def is_a_programs_folder(name: str) -> bool:
    """Whether a folder of a `--cwd` is the hidden one of a single program. In a home, some hold very many files."""
    is_at_the_top = "/" not in name or names.folder_name(name) in COMMON_FOLDERS
    return name.startswith(".") and is_at_the_top and name not in COMMON_FOLDERS and not names.is_named_as_save(name)


def may_be_edited(name: str) -> bool:
    """Whether a change to it in a `--cwd` may well be the user's, or that of their editor or shell."""
    return name.startswith(".") or name.endswith(EDITED_ENDINGS)


def is_source(name: str) -> bool:
    """Whether it is source code, or a file that an editor keeps beside one."""
    return name.endswith(SOURCE_ENDINGS) or names.base_name(name).startswith(".#")


def without_edits(changed: Listing, claims: Container[str]) -> Listing:
    """Takes what has changed in a `--cwd`. `claims` are the files that the job is known to write.

    A write by compiled code may have been missed, so a file also counts as the job's where only a save would put it.
    """
    doubtful = [name for name in changed if may_be_edited(name) and name not in claims]
    if not doubtful:
        return changed
    with_weights = {names.folder_name(name) for name in changed if names.WEIGHTS_SUFFIX.search(name)}
    with_claims = {names.folder_name(name) for name in changed if name.startswith(".") and name in claims}
    hidden_outputs = (with_weights | with_claims).difference(COMMON_FOLDERS)

    def is_of_a_save(name: str) -> bool:
        if names.step_folder(f"{name}/") or names.WEIGHTS_SUFFIX.search(name):
            return True
        if is_source(name):
            return False
        if name.startswith("."):
            return names.is_named_as_save(name.partition("/")[0]) or not hidden_outputs.isdisjoint(with_parents(name))
        folder = names.folder_name(name)
        return folder in with_weights if folder else bool(NOTE_OF_A_SAVE.fullmatch(name))

    edits = {name for name in doubtful if not is_of_a_save(name)}
    return {name: stamp for name, stamp in changed.items() if name not in edits}
