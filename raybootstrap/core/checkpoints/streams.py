"""Tells a steady stream of new files, like samples or rollouts, from the pieces of a save."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Collection, Iterable, Literal, NamedTuple

from raybootstrap.core.checkpoints import names

# A stream flows once so many samples have each found a new file of it, with no longer gap between two.
ARRIVALS, GAP_SECONDS = 5, 10
CACHED_NAMES = 1 << 12
MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".html", ".wav", ".mp3", ".flac", ".mp4", ".webm")
# Only the whole name counts: `text_generation` is a run, and `dqn_episode_100.pth` is a save.
OUTPUT_FOLDER = re.compile(
    r"((train|val|eval|test|generated)[-_])?(sample|rollout|episode|trajectorie|generation|completion|prediction)s"
)
OUTPUT_FILE = re.compile(r"(sample|rollout|trajectory|completion|prediction)s?\d*([-_][a-z]*\d[a-z\d]*)*\.")
# A hash, or a name from Python's `tempfile`. A mere mix of letters and digits may be `resnet50v2` or `e10s2000`.
RANDOM = re.compile(rf"{names.HASH.pattern}|(?<![a-z\d])(?=\d*[a-f])[\da-f]{{8,}}(?![a-z\d])|^tmp[a-z\d_]{{8}}(?=\.)")
# Mosaic's StreamingDataset and WebDataset download these as the job trains, and again if they are missing.
DATA_SHARD = re.compile(r"shard\.\d+\.mds(\.\w+)?|shard[-_.]\d{4,}\.tar(\.gz)?")
# Elsewhere, `train_001000.tar` may well be a save.
IN_A_DATA_FOLDER = re.compile(r"(^|/)(data|datasets?|wds|webdataset|shards)/[^/]*\d{4,}\.tar(\.gz)?$")
SAVE_FOLDER = re.compile(r"ckpt|checkpoint|snapshot|weights")
# Its only number counts the pieces of one save.
PIECE = re.compile(r"\D*(rank|node|worker|proc|process|gpu|host|stage|layer|expert)[-_]?\d+(\..*)?")


class Item(NamedTuple):
    # How the paths of its stream begin, and their suffix.
    stream: tuple[str, str]
    # Its path, up to the end of what is random in it. Files that share a run's hash are thus one item, and no stream.
    name: str
    # `cached` if only its place in `.cache` says that it is no save.
    kind: Literal["sample", "cached", "data"] = "sample"


@functools.lru_cache(CACHED_NAMES)
def item_of(name: str) -> Item | None:
    """Returns None unless the name could be that of a sample, and could not be that of a piece of a save.

    A sample that is taken for a save can at worst hold snapshots up. The reverse would restore a mixture.
    """
    path = names.without_temporary_mark(name).lower()
    folder, base = names.folder_name(path), names.base_name(path)
    suffix, is_media = base.rpartition(".")[2] if "." in base else "", base.endswith(MEDIA)
    is_data = DATA_SHARD.fullmatch(base) or (IN_A_DATA_FOLDER.search(path) and not re.search("model|step|epoch", base))
    if is_data and not names.step_folder(name) and not SAVE_FOLDER.search(path):
        return Item((re.sub(r"\d+", "", folder), suffix), path, "data")
    if not is_media and (names.SAVE_WORD.search(base) or PIECE.fullmatch(base)):
        return None
    if OUTPUT_FILE.match(base) or (OUTPUT_FOLDER.fullmatch(names.base_name(folder)) and not _is_like_a_model(base)):
        return Item((folder, suffix), path)
    item = _random_item(folder, base, suffix)
    if not item and _is_like_cached_data(path):
        return Item((re.sub(r"\d+", "", folder), suffix), path, "cached")
    if is_media:
        return Item((folder, suffix), path) if RANDOM.search(base) or not item else item
    # Orbax names the pieces of a save by hashes, with no suffix.
    if not item or not suffix or names.step_folder(name):
        return None
    return None if SAVE_FOLDER.search(names.base_name(names.folder_name(item.name))) else item


def _is_like_cached_data(path: str) -> bool:
    is_numbered = bool(re.search(r"\d", names.base_name(path))) and not names.kind_of(path, 1).is_labelled
    return names.is_cached(path) and is_numbered and not SAVE_FOLDER.search(path)


def _is_like_a_model(base: str) -> bool:
    """Whether a file among samples is a save. A sample has a number or a random name, unlike `net.pt`."""
    return names.is_state(base) and ("epoch" in base or not re.search(r"\d|[a-z_]{8}", base))


def _random_item(folder: str, base: str, suffix: str) -> Item | None:
    """Finds an item by the random part of a file's name, or else of its folder's. One further up is the run's."""
    is_in_item = not RANDOM.search(base) and not names.WEIGHTS_SUFFIX.search(base)
    parent, part = (names.folder_name(folder), names.base_name(folder)) if is_in_item else (folder, base)
    if not (found := list(RANDOM.finditer(part))):
        return None
    start = re.sub(r"\d+", "", part[: found[0].start()])
    return Item((f"{parent}/{start}", suffix), f"{parent}/{part[: found[-1].end()]}")


@dataclass
class _Flow:
    at: float
    arrivals: int
    latest: set[str]


class Streams:
    def __init__(self) -> None:
        self._flows: dict[tuple[str, str], _Flow] = {}
        self._cached: set[tuple[str, str]] = set()
        self._data: set[tuple[str, str]] = set()
        self._has_saved = False
        self._beside_a_save: set[tuple[str, str]] = set()

    def observe(self, now: float, new_files: Iterable[str], saving: Collection[str]) -> bool:
        """Takes one sample's new files, and returns whether it has found a stream.

        `saving` has the other names under which the job saves. Until there are any, these files may be its only work.
        """
        arrived: dict[tuple[str, str], set[str]] = {}
        for item in filter(None, map(item_of, new_files)):
            arrived.setdefault(item.stream, set()).add(item.name)
            if item.kind != "sample":
                (self._cached if item.kind == "cached" else self._data).add(item.stream)
        self._flows = {stream: flow for stream, flow in self._flows.items() if now - flow.at <= GAP_SECONDS}
        for stream, items in arrived.items():
            flow = self._flows.setdefault(stream, _Flow(now, 0, set()))
            if items - flow.latest:
                flow.at, flow.arrivals, flow.latest = now, flow.arrivals + 1, items
        found = {stream for stream, flow in self._flows.items() if saving and flow.arrivals >= ARRIVALS}
        # A job that saves in `.cache`, or has no other weights, may number its saves in the same way.
        if found & self._cached and (any(map(names.is_cached, saving)) or not any(map(names.is_state, saving))):
            found -= self._cached
        # Data may come at any pace. What came only before the first save may be the job's own conversion.
        self._has_saved = self._has_saved or any(map(names.is_state, saving))
        found |= self._data.intersection(arrived) if self._has_saved else set()
        is_news = not found <= self._beside_a_save
        self._beside_a_save |= found
        return is_news

    def has(self, name: str) -> bool:
        item = item_of(name) if self._beside_a_save else None
        return bool(item and item.stream in self._beside_a_save)
