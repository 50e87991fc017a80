"""Which files in a job's folder can be no part of a save: tools' own files, and what the user edits in a `--cwd`."""

from __future__ import annotations

import functools
import re

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Listing

TOOLS_FOLDERS = ("__pycache__", ".git", "node_modules", ".ipynb_checkpoints")
# Downloads and compiled kernels, some of which are named as checkpoints.
TOOLS_CACHE = re.compile(
    r"(^|/)\.cache/(huggingface|torch|torch_extensions|triton|vllm|flashinfer|pip|uv|wandb|matplotlib)(/|$)"
)
SOURCE_ENDINGS = (".py", ".sh", ".ipynb", ".md", ".c", ".cc", ".cpp", ".cu", ".h", ".swp", "~")
SETTINGS_ENDINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini")
NOTE_OF_A_SAVE = re.compile(r"(?i)(train(er|ing)?_)?(state|ckpt|checkpoint|progress|latest|last)\.")
SETTINGS_FOLDER = re.compile(r"(?i)(^|/)(conf|configs?|cfgs?|recipes|settings)/")


def is_tools_own(name: str, is_folder: bool) -> bool:
    """In `.cache`, only what is named as a checkpoint is the job's. That is looked for one folder down too."""
    if names.base_name(name) in TOOLS_FOLDERS:
        return True
    if not (cached := f"/{name}".partition("/.cache/")[2]):
        return False
    may_be_a_save = "ckpt" in cached or "checkpoint" in cached or (is_folder and "/" not in cached)
    return not may_be_a_save or bool(TOOLS_CACHE.search(name))


def is_users_hidden(name: str) -> bool:
    """Whether it is or lies in a hidden entry of a `--cwd`. In a home, those hold far too many files to watch."""
    return name.startswith(".") and not names.is_named_as_save(name.partition("/")[0])


def is_users_source(name: str) -> bool:
    return name.endswith(SOURCE_ENDINGS) and not names.step_folder(name)


def is_settings(name: str) -> bool:
    return name.endswith(SETTINGS_ENDINGS)


def without_users_settings(written: Listing, before: Listing) -> Listing:
    """Takes what has changed in a `--cwd`, and what was there before the job.

    Settings are the job's if they are named as a save's, or lie in a subfolder and are new or near weights. The
    answer for a new file does not depend on the weights, which may be on another host, or deleted for the next save.
    """
    if not (settings := [name for name, stamp in written.items() if is_settings(name) and not stamp.is_folder]):
        return written

    @functools.lru_cache(None)
    def has_weights(folder: str) -> bool:
        inside = (item for listing in (written, before) for item in listing.items() if item[0].startswith(f"{folder}/"))
        return any(not stamp.is_folder and names.is_state(name, stamp.size) for name, stamp in inside)

    def is_of_a_save(name: str) -> bool:
        if SETTINGS_FOLDER.search(name):
            return bool(names.step_folder(name))
        is_in_its_output = "/" in name and (name not in before or has_weights(name.partition("/")[0]))
        return is_in_its_output or bool(NOTE_OF_A_SAVE.match(names.base_name(name)))

    users = {name for name in settings if not is_of_a_save(name)}
    return {name: stamp for name, stamp in written.items() if name not in users}
