"""The files that a script writes last in a save, and so that show it to be finished."""

from __future__ import annotations

import re
from typing import Collection, Iterator, Mapping

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Place

# A file that shows whose checkpoint a folder is, and the one that is written there last.
END_MARKERS = (
    (r"(.*/|)__\d+_\d+\.distcp", ".metadata"),
    (r"((?:.*/|)checkpoint-\d+/)(?:training_args\.bin|rng_state[^/]*\.pth)", "trainer_state.json"),
)
# A note that says how far training has come. A script may write it only after the evaluation that follows a save.
PROGRESS = re.compile(
    r"((last|latest|current|global|train|training|trainer|resume|ckpt|checkpoint)_)?(progress|epoch|step|iter|state)(\.|$)"
    r"|(meta|metadata|resume|ckpt|checkpoint|(train|training|resume|ckpt|checkpoint)_(info|meta))(_#)?\.(json|ya?ml|txt)$"
)
EVALUATIONS_FOLDER = re.compile(r"(^|/)(evals?|evaluations?|samples)/")


def is_sure_marker(marker: str) -> bool:
    """Whether a save without this marker is surely cut. Many scripts use the Trainer's names, but not its marker."""
    return names.base_name(marker) != "trainer_state.json"


def missing_end_marker(written: Collection[str]) -> str | None:
    """Returns a marker that this save has yet to write. One that is left from the last save does not count."""
    for sign, marker in END_MARKERS:
        folders = {found[1] for name in written if (found := re.fullmatch(sign, name))}
        marked = {name[: -len(names.base_name(name))] for name in written if name.endswith(marker)}
        if unmarked := folders - marked:
            return min(unmarked) + marker
    return None


def stale_markers(times: Mapping[Place, int]) -> Iterator[tuple[Place, Place]]:
    """Yields each `.metadata` that is older than rank 0's shard, with that. One clock has given both times."""
    for (host, name), time in times.items():
        if names.base_name(name) == ".metadata":
            shard = (host, f"{name[: -len('.metadata')]}__0_0.distcp")
            if times.get(shard, time) > time:
                yield (host, name), shard


def may_close_a_save(pattern: str) -> bool:
    """Whether a script may resume from this note, and write it only after the evaluation that follows a save."""
    return bool(PROGRESS.match(names.base_name(pattern))) and not EVALUATIONS_FOLDER.search(pattern)
