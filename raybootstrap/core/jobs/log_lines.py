"""The lines of a job's log."""

from __future__ import annotations

import re
import time
from typing import TypedDict

from raybootstrap.core.jobs.records import LogRecord

OURS = "raybootstrap"
# The source of a line that stands for lines which can't be read. Their ranks and times are unknown.
UNREADABLE = "unreadable"
COLOUR, RESET = re.compile(r"\x1b\[[0-9;:]*m"), "\x1b[0m"
# Sequences that carry text, those with parameters, the short ones, and bare control characters.
ESCAPES = re.compile(
    r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c]*(?:\x07|\x1b\\|\x9c)?"
    r"|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?|\x1b[ -/]*[0-~]?|[\x00-\x08\x0a-\x1f\x7f-\x9f]"
)
ACTORS_RANK = re.compile(r"\([^)]*?\brank[ =](\d+)\b|(?:\(.*?pid=[^)]*\) )?\[rank ?(\d+)\b")


class Selection(TypedDict):
    """Which lines of a log are wanted. None is no limit."""

    rank: int | None
    since: float | None
    until: float | None
    tail: int | None


def is_selected(line: LogRecord, selection: Selection) -> bool:
    """Whether the line is of the wanted rank and time. The caller applies `tail`."""
    if line["source"] == UNREADABLE:
        return True
    is_in_time = (selection["since"] or 0) <= line["time"] < (selection["until"] or float("inf"))
    if not is_in_time or selection["rank"] in (None, line["rank"]):
        return is_in_time
    return line["source"] == "driver" and selection["rank"] == rank_of_actor(line["text"])


def rank_of_actor(text: str) -> int | None:
    """Reads a rank from a line of a driver's log: from Ray's label, or from torch's or our own after it."""
    found = ACTORS_RANK.match(without_escapes(text[:300]))
    return int(found[1] or found[2]) if found else None


def is_after(line: LogRecord, moment: float) -> bool:
    return line["time"] >= moment and line["source"] != UNREADABLE


def without_escapes(text: str) -> str:
    return ESCAPES.sub("", text)


def only_colours(text: str) -> str:
    """Removes all escape sequences but colours, and resets those at the end of the line."""
    if text.isprintable():
        return text
    kept = ESCAPES.sub(lambda found: found[0] if COLOUR.fullmatch(found[0]) else "", text)
    return kept + RESET if "\x1b" in kept and not kept.endswith(RESET) else kept


def record(text: str, source: str = OURS, host: str | None = None, rank: int | None = None) -> LogRecord:
    return LogRecord(time=round(time.time(), 3), source=source, rank=rank, host=host, text=text)


def labelled(text: str, source: str, host: str | None, rank: int | None) -> str:
    """A driver's lines stay bare; Ray has already labelled those that came from its workers."""
    text = only_colours(text)
    if source == "driver":
        return text
    label = f"rank {rank}" if source == "rank" else source
    return f"[{label} {host}] {text}" if host else f"[{label}] {text}"


def as_text(records: list[LogRecord]) -> str:
    return "".join(labelled(one["text"], one["source"], one["host"], one["rank"]) + "\n" for one in records)
