"""Which files in a job's folder can be no part of a save: tools' own files, and what the user edits in a `--cwd`."""

from __future__ import annotations

import re

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Listing

TOOLS_FOLDERS = ("__pycache__", ".git", "node_modules", ".ipynb_checkpoints")
# Downloads and compiled kernels. Some scripts keep their checkpoints in other folders of `.cache`.
TOOLS_CACHE = re.compile(
    r"(^|/)\.cache/(huggingface|torch|torch_extensions|triton|vllm|flashinfer|pip|uv|wandb|matplotlib)(/|$)"
)
SOURCE_ENDINGS = (".py", ".sh", ".ipynb", ".md", ".c", ".cc", ".cpp", ".cu", ".h", ".swp", "~")
SETTINGS_ENDINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini")
NOTE_OF_A_SAVE = re.compile(r"(?i)(^|[._-])(state|ckpt|checkpoint|progress|latest|last)[._-]")


def is_tools_own(name: str) -> bool:
    return names.base_name(name) in TOOLS_FOLDERS or (".cache/" in name and bool(TOOLS_CACHE.search(name)))


def is_users_hidden(name: str) -> bool:
    """Whether it is or lies in a hidden entry of a `--cwd`. In a home, those hold far too many files to watch."""
    return name.startswith(".") and not names.is_named_as_save(name.partition("/")[0])


def is_users_source(name: str) -> bool:
    return name.endswith(SOURCE_ENDINGS) and not names.step_folder(name)


def without_users_settings(written: Listing) -> Listing:
    """Takes what has changed in a `--cwd`. Settings stay only if they lie with weights, or are named as a save's."""
    if not (settings := [name for name in written if name.endswith(SETTINGS_ENDINGS)]):
        return written
    files = ((name, stamp) for name, stamp in written.items() if not stamp.is_folder)
    with_weights = {_top_folder(name) for name, stamp in files if names.is_state(name, stamp.size)}

    def is_of_a_save(name: str) -> bool:
        is_named_so = names.step_folder(name) or NOTE_OF_A_SAVE.search(names.base_name(name))
        return bool(is_named_so) or _top_folder(name) in with_weights

    users = {name for name in settings if not written[name].is_folder and not is_of_a_save(name)}
    return {name: stamp for name, stamp in written.items() if name not in users}


def _top_folder(name: str) -> str:
    return names.folder_name(name).partition("/")[0]
