"""Finds signs that files which an earlier job saved in place are of two saves. It has only their names and times."""

from __future__ import annotations

import re
from typing import Callable, Iterator, Sequence

from raybootstrap.core.checkpoints import habits, names
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.snapshots import SavedFile

# Files that are further apart are of two saves, unless the later took that long to write at 20 MB/s.
ONE_SAVE_NS, NS_PER_BYTE = 120 * 10**9, 50
# Ranks save side by side, or straight after one another, with no evaluation in between.
SHARDS_NS = 30 * 10**9
OPTIMIZER = re.compile(r"opt(im(izer)?s?)?(?![a-z]|-\d)")
# These are trained together with another network, and so are saved with it.
PARTNERS = (OPTIMIZER, re.compile(r"discrim|net_?d(?![a-z])"), re.compile(r"critic"))
EXPORT = re.compile(r"final|export|merged|quant|averaged|(?<![a-z])(ema|swa|avg)(?![a-z])")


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
        if not kind_of(file.name).steps:
            by_pattern.setdefault(kind_of(file.name).pattern, []).append(file)
    stale = []
    for pattern, alike in by_pattern.items():
        # Only the latest save can have been cut. Older files may be data that each rank has prepared.
        if _are_shards(pattern, alike, ranks) and not are_apart(alike[-1], weights[-1]):
            stale += [pair for pair in zip(alike, alike[1:]) if are_apart(*pair, SHARDS_NS)]
    for beside in by_folder.values():
        if not are_apart(beside[-1], weights[-1]):
            stale += [pair for pair in _stale_partners(beside) if not all(kind_of(one.name).steps for one in pair)]
    in_place = [file for file in files if not kind_of(file.name).steps]
    for earlier, later in [*stale, *_stale_markers(in_place)]:
        return f"{earlier.name} on {earlier.writer} is of an earlier save than {later.name} on {later.writer}"
    marker = habits.missing_end_marker([file.name for file in in_place])
    return f"{marker} is missing" if marker and habits.is_sure_marker(marker) else ""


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


def _stale_partners(beside: Sequence[SavedFile]) -> Iterator[tuple[SavedFile, SavedFile]]:
    """Takes the weights in one folder. Yields pairs that belong together, the earlier first."""
    bases = {file: names.base_name(file.name).lower() for file in beside}
    models = [file for file, base in bases.items() if not any(partner.match(base) for partner in PARTNERS)]
    trained = [file for file in models if names.is_checkpoint(file.name, file.size) and not EXPORT.search(bases[file])]
    for partner in PARTNERS if trained else ():
        for file in [file for file, base in bases.items() if partner.match(base)][-1:]:
            if are_apart(file, trained[-1]):
                yield file, trained[-1]
            elif partner is OPTIMIZER and are_apart(models[-1], file):
                yield models[-1], file


def _stale_markers(files: Sequence[SavedFile]) -> Iterator[tuple[SavedFile, SavedFile]]:
    """Rank 0 writes `.metadata` after its own shard, so one clock has given both times."""
    shards = {(file.writer, file.name): file for file in files if file.name.endswith(".distcp")}
    for marker in (file for file in files if names.base_name(file.name) == ".metadata"):
        shard = shards.get((marker.writer, habits.first_shard_beside(marker.name)))
        if shard and shard.mtime_ns > marker.mtime_ns:
            yield marker, shard
