"""Reads whether a checkpoint says how far training has come. A script that has that needs no log to find its place."""

from __future__ import annotations

import pickletools
import re
import zipfile
from typing import Iterator

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.signs import MOST_PICKLE_BYTES

# `epochs` and `max_steps` are settings. Adam's own `step` is a tensor, and so does not count.
KEY = re.compile(r"((start|next|current|cur|global|train|completed)_)?(epoch|step|iter|iteration)(_num)?|global_steps")
WHOLE_NUMBERS = ("BININT", "BININT1", "BININT2", "LONG1")


def has_a_position(path: str) -> bool | None:
    """Returns None where its format does not say, or it is too large to read. Nothing of it is run."""
    with ignoring(Exception, because="it is then not known"):
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as file:
                return _has_in_pickle(file.read(MOST_PICKLE_BYTES)) or None
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if all(member.endswith(".npy") for member in members):
                return any(KEY.fullmatch(member[: -len(".npy")]) for member in members)
            with archive.open(next(member for member in members if member.endswith("/data.pkl"))) as pickled:
                return _has_in_pickle(pickled.read(MOST_PICKLE_BYTES))
    return None


def _has_in_pickle(pickled: bytes) -> bool:
    return any(KEY.fullmatch(key) for key in _keys_of_whole_numbers(pickled))


def _keys_of_whole_numbers(pickled: bytes) -> Iterator[str]:
    remembered: dict[object, object] = {}
    latest: object = None
    for code, argument, _ in pickletools.genops(pickled):
        if code.name.endswith(("PUT", "MEMOIZE")):
            remembered[len(remembered) if argument is None else argument] = latest
        elif code.name != "FRAME":
            if code.name in WHOLE_NUMBERS and isinstance(latest, str):
                yield latest
            latest = remembered.get(argument) if code.name.endswith("GET") else argument
