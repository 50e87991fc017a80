"""Writes a job's log and state, on the head."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any

from raybootstrap.onhost.jobs import job_files, log_segments
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.system.files import write_record


def labelled(record: Json) -> str:
    """A driver's lines stay bare; Ray has already labelled those that came from its workers."""
    source = record["source"]
    if source == "driver":
        return str(record["text"])
    label = f"rank {record['rank']}" if source == "rank" else source
    return f"[{' '.join(filter(None, [label, record.get('host')]))}] {record['text']}"


class JobLog:
    def __init__(self, folder: Path) -> None:
        self._folder, self._writer = folder, log_segments.Writer(folder)
        self._state: Json = {}

    def write(self, records: list[Json]) -> None:
        self._writer.append(records)

    def note(self, text: str) -> None:
        self.write([{"source": "raybootstrap", "text": line} for line in text.splitlines()])

    def update(self, **state: Any) -> None:
        self._state.update(state, at=time.time())
        try:
            write_record(self._folder / "state.json", self._state)
        except OSError:
            # The home is full. The node's own folder is on another disk, as a rule.
            with contextlib.suppress(OSError):
                write_record(job_files.private_dir(node_state.current(), self._folder.name) / "state.json", self._state)
