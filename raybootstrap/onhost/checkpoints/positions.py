"""Reads whether a checkpoint says how far training has come. A script that has that needs no log to find its place."""

from __future__ import annotations

import pickletools
import re
import zipfile
from typing import Iterable, Iterator

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints.signs import MOST_PICKLE_BYTES

COUNTER = re.compile(r"epoch|step|iter|update|^it$", re.IGNORECASE)
SETTING = re.compile(r"max|^num_|^n_|warm|size|every|per_|interval|accum|^epochs$", re.IGNORECASE)
WHOLE_NUMBERS = ("BININT", "BININT1", "BININT2", "LONG1")


def has_a_position(path: str) -> bool | None:
    """Returns None where it may have one, or its format does not say. Nothing of it is run."""
    with ignoring(Exception, because="it is then not known"):
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as file:
                return _judge(_keys_of_whole_numbers(file.read(MOST_PICKLE_BYTES))) or None
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if all(member.endswith(".npy") for member in members):
                return _judge((member[: -len(".npy")], True) for member in members)
            with archive.open(next(member for member in members if member.endswith("/data.pkl"))) as pickled:
                return _judge(_keys_of_whole_numbers(pickled.read(MOST_PICKLE_BYTES)))
    return None


def _judge(keys: Iterable[tuple[str, bool]]) -> bool | None:
    """A key that is not at the top may be a scheduler's, or one of the script's arguments."""
    verdict: bool | None = False
    for key, is_at_the_top in keys:
        if COUNTER.search(key):
            if is_at_the_top and not SETTING.search(key):
                return True
            verdict = None
    return verdict


def _keys_of_whole_numbers(pickled: bytes) -> Iterator[tuple[str, bool]]:
    """Yields each with whether it is in the outermost dictionary."""
    remembered: dict[object, object] = {}
    latest: object = None
    depth, key = 0, None
    for code, argument, _ in pickletools.genops(pickled):
        if code.name.endswith(("PUT", "MEMOIZE")):
            remembered[len(remembered) if argument is None else argument] = latest
        elif code.name != "FRAME":
            if key is not None:
                # A dictionary with one key has no mark.
                yield key, depth + (code.name == "SETITEM") == 1
            key = latest if code.name in WHOLE_NUMBERS and isinstance(latest, str) else None
            depth += (code.name == "MARK") - (pickletools.markobject in code.stack_before)
            latest = remembered.get(argument) if code.name.endswith("GET") else argument
