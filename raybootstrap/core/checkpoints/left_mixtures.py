"""Finds signs that files which an earlier job saved in place are of two saves. It has only their names and times."""

from __future__ import annotations

import re
from typing import Callable, Iterator, Sequence

from raybootstrap.core.checkpoints import end_markers, names
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import is_of_an_evaluation
from raybootstrap.core.checkpoints.snapshots import SavedFile

# Files that are further apart are of two saves, unless the later took that long to write at 20 MB/s.
ONE_SAVE_NS, NS_PER_BYTE = 120 * 10**9, 50
# Ranks save side by side, or straight after one another, with no evaluation in between.
SHARDS_NS = 30 * 10**9
OPTIMIZER = {"optimizer", "optimizers", "optim", "opt"}
# These are trained together with another network, and so are saved with it.
PARTNER = OPTIMIZER | {"discriminator", "disc", "d", "critic"}
# Files whose names differ only in such words are parts of one save.
PART = PARTNER | {"model", "net", "weights", "state", "ckpt", "checkpoint", "generator", "gen", "g", "actor", "policy"}
EXPORT = re.compile(r"final|export|merged|quant|averaged|(?<![a-z])(ema|swa|avg)(?![a-z])")
# `opt.pkl` has options, and `model.onnx` is an export.
TRAINED = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|msgpack|h5|keras|pdparams|pdopt|tar)$|(model|optimizer)\.pkl$")


def are_apart(earlier: SavedFile, later: SavedFile, most_ns: int = ONE_SAVE_NS) -> bool:
    return later.mtime_ns - earlier.mtime_ns >= most_ns + later.size * NS_PER_BYTE


def mixture_in(files: Sequence[SavedFile], kind_of: Callable[[str], Kind], ranks: int) -> str:
    """Says what shows one, if anything. `files` are sorted by time. `ranks` is 0 for a driver."""
    weights = [file for file in files if names.is_state(file.name, file.size) and not names.is_text(file.name)]
    if not weights:
        return ""
    by_pattern: dict[str, list[SavedFile]] = {}
    by_folder: dict[str, list[SavedFile]] = {}
    for file in weights:
        by_folder.setdefault(names.folder_name(file.name), []).append(file)
        if not kind_of(file.name).steps and not is_of_an_evaluation(file.name):
            by_pattern.setdefault(kind_of(file.name).pattern, []).append(file)
    stale = []
    for pattern, alike in by_pattern.items():
        # Only the latest save can have been cut. Older files may be data that each rank has prepared.
        is_latest = not are_apart(alike[-1], weights[-1])
        if is_latest and _are_shards(pattern, alike, ranks) and _has_a_pause(weights, alike[0], alike[-1]):
            stale.append((alike[0], alike[-1]))
    for beside in by_folder.values():
        if not are_apart(beside[-1], weights[-1]):
            stale += _stale_partners(beside, kind_of)
    in_place = [file for file in files if not kind_of(file.name).steps]
    for earlier, later in [*stale, *_stale_markers(in_place)]:
        return f"{earlier.name} on {earlier.writer} is of an earlier save than {later.name} on {later.writer}"
    marker = end_markers.missing_end_marker([file.name for file in in_place])
    return f"{marker} is missing" if marker and end_markers.is_sure_marker(marker) else ""


def _are_shards(pattern: str, alike: Sequence[SavedFile], ranks: int) -> bool:
    """Numbered stages, chunks and epochs have such names too, so the name alone tells only if it says `rank`."""
    if names.is_per_rank(pattern) or re.search(r"[-_]of[-_]\*", pattern):
        return True
    writers = {file.writer for file in alike}
    is_labelled = "shard" in names.base_name(pattern).lower()
    has_one_for_each = len(alike) in (ranks, len(writers)) and len(writers) > 1
    return ranks > 1 and (has_one_for_each or (is_labelled and len(alike) == ranks and _begins_at_0(alike)))


def _begins_at_0(shards: Sequence[SavedFile]) -> bool:
    return any(float(number) == 0 for file in shards for number in names.piece_numbers(file.name))


def _has_a_pause(weights: Sequence[SavedFile], first: SavedFile, last: SavedFile) -> bool:
    """Rank 0 may write the model before its own shard."""
    between = [file for file in weights if first.mtime_ns <= file.mtime_ns <= last.mtime_ns]
    return any(are_apart(earlier, later, SHARDS_NS) for earlier, later in zip(between, between[1:]))


def _stale_partners(
    beside: Sequence[SavedFile], kind_of: Callable[[str], Kind]
) -> Iterator[tuple[SavedFile, SavedFile]]:
    """Takes the weights in one folder. Yields pairs that belong together and are apart, the earlier first."""
    newest = {kind_of(file.name).pattern: file for file in beside if TRAINED.search(file.name)}
    words = {file: _words(pattern) for pattern, file in newest.items() if names.is_checkpoint(file.name, file.size)}
    models = [file for file in beside if file in words and not words[file] & PARTNER]
    for partner in (file for file in words if words[file] & PARTNER and not kind_of(file.name).steps):
        own = [model for model in models if words[model] - PART == words[partner] - PART]
        if not own and words[partner] <= OPTIMIZER:
            # An older model of another name may be one that is never trained.
            others = [model for model in models if not EXPORT.search(names.base_name(model.name).lower())]
            own = others if others and others[-1].mtime_ns > partner.mtime_ns else []
        pairs = [(model, partner) if model.mtime_ns < partner.mtime_ns else (partner, model) for model in own]
        if pairs and all(are_apart(*pair) for pair in pairs):
            yield pairs[-1]


def _words(pattern: str) -> set[str]:
    """Those of its base name, without the suffix. A rank's number counts as one."""
    return set(re.findall(r"[a-z]+|\*", names.base_name(pattern).lower().partition(".")[0]))


def _stale_markers(files: Sequence[SavedFile]) -> Iterator[tuple[SavedFile, SavedFile]]:
    by_place = {(file.writer, file.name): file for file in files}
    for marker, shard in end_markers.stale_markers({place: file.mtime_ns for place, file in by_place.items()}):
        yield by_place[marker], by_place[shard]
