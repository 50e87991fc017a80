"""Tells by their names which files could be a series of results, and which could only be a save."""

from __future__ import annotations

import functools
import re

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.kinds import SHARED_KINDS, as_pieces

# What an evaluation may write into the folder of the save that it has loaded.
RESULT = re.compile(
    # These are parts of a checkpoint.
    r"(?!predictor|scorer|batch_?(sampler|norm)|[a-z]+_scaler|output_layer\."
    r"|(pred|prediction|score|feat|feature|output)[-_]?(model|net|extractor|encoder|head|proj))"
    r"(pred|logit|feat|score|result|output|batch|emb(edding)?s?_\d+\.np)"
)
DATA_FOLDER = re.compile(r"(^|/)(data|datasets?|tokens|tokenized)$")
# Runs are kept under `data` too, so the folder alone does not tell.
DATA_FILE = re.compile(r"token|train|val|test|shard|chunk|data|feat|emb|cache|\.(bin|npy|arrow)$|(?<!\.pth)\.tar$")


def may_be_a_result(pattern: str) -> bool:
    return bool(series_key(pattern))


@functools.lru_cache(SHARED_KINDS)
def series_key(pattern: str) -> str:
    """Names the series of this pattern's files, or returns nothing if only a save would be called so."""
    example = re.sub(r"[#*]", "1", pattern)
    folder, base = names.folder_name(example), names.base_name(example).lower()
    is_in_a_save = names.kind_of(example, 1).is_labelled or streams.SAVE_FOLDER.search(folder)
    is_a_shard = re.search(r"shard.*\.(pt|pth|bin|safetensors)\b", base) and not DATA_FOLDER.search(folder)
    if names.is_log(example) or is_a_shard or names.SURE_SAVE_WORD.search(base) or streams.PIECE.fullmatch(base):
        return ""
    may_be_saved = names.is_state(base) and not RESULT.match(base)
    if is_in_a_save and (may_be_saved or names.kind_of(base, 1).is_labelled or "1" not in base):
        return ""
    if "1" in base:
        # The first files of a series have another pattern than the rest, since their numbers could be ranks.
        return as_pieces(pattern)
    return f"{folder}/?.{base.rpartition('.')[2]}" if folder and "." in base else ""


def is_of_an_evaluation(name: str) -> bool:
    base = re.sub(r"^(val|valid|eval|test)[-_]", "", names.base_name(name).lower())
    return bool(RESULT.match(base)) or bool(re.match(r"embeddings(_rank|\.np)", base))


def is_data(name: str) -> bool:
    """Whether it is like `data/train.bin`, which each host may download or prepare for itself."""
    folders = name.lower().split("/")[:-1]
    is_among_data = any(DATA_FOLDER.fullmatch(folder) or folder == "cache" for folder in folders)
    is_named_so = DATA_FILE.search(names.base_name(name).lower()) and not re.search("state|^/", name.lower())
    return is_among_data and bool(is_named_so) and not names.SURE_SAVE_WORD.search(name.lower())


def is_a_ranks_result(pattern: str) -> bool:
    """Whether it is like `emb_1_40.npy`."""
    base = names.base_name(pattern).lower()
    is_named_so = RESULT.match(base) or base.startswith("emb") or DATA_FOLDER.search(names.folder_name(pattern))
    return "*" in pattern and as_pieces(pattern).count("*") > 1 and bool(is_named_so or not names.is_state(base))
