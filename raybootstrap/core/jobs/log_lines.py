"""The lines of a job's log."""

from __future__ import annotations

import time

from raybootstrap.core.jobs.records import LogRecord

OURS = "raybootstrap"


def record(text: str, source: str = OURS, host: str | None = None, rank: int | None = None) -> LogRecord:
    return LogRecord(time=round(time.time(), 3), source=source, rank=rank, host=host, text=text)


def labelled(text: str, source: str, host: str | None, rank: int | None) -> str:
    """A driver's lines stay bare; Ray has already labelled those that came from its workers."""
    if source == "driver":
        return text
    label = f"rank {rank}" if source == "rank" else source
    return f"[{label} {host}] {text}" if host else f"[{label}] {text}"


def as_text(records: list[LogRecord]) -> str:
    return "".join(labelled(one["text"], one["source"], one["host"], one["rank"]) + "\n" for one in records)
