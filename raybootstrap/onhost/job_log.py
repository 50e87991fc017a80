"""Writes a job's log and state, on the head."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from raybootstrap.onhost import processes
from raybootstrap.onhost.files import write_record
from raybootstrap.onhost.session import Json


def labelled(record: Json) -> str:
    """A driver's lines stay bare; Ray has already labelled those that came from its workers."""
    source = record["source"]
    if source == "driver":
        return str(record["text"])
    label = f"rank {record['rank']}" if source == "rank" else source
    return f"[{' '.join(filter(None, [label, record.get('host')]))}] {record['text']}"


class JobLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = open(folder / "log.jsonl", "a", encoding="utf-8")  # noqa: SIM115
        self._state: Json = {"runner": processes.identity()}

    def write(self, records: list[Json]) -> None:
        now = round(time.time(), 3)
        self._file.write("".join(json.dumps({"time": now, **record}) + "\n" for record in records))
        self._file.flush()
        # Ray's dashboard shows what we print.
        sys.stdout.buffer.write("".join(labelled(record) + "\n" for record in records).encode(errors="replace"))
        sys.stdout.buffer.flush()

    def note(self, text: str) -> None:
        self.write([{"source": "raybootstrap", "text": line} for line in text.splitlines()])

    def update(self, **state: Any) -> None:
        self._state.update(state)
        write_record(self._folder / "state.json", self._state)
