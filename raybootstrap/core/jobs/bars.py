"""Progress bars: what a process redraws is shown as it is now, and logged now and then."""

from __future__ import annotations

import re
from typing import NamedTuple

from raybootstrap.core.jobs.log_lines import without_escapes
from raybootstrap.core.jobs.records import LogRecord

LOG_SECONDS = 60
MOST_BARS = 8


class _Bar(NamedTuple):
    latest: LogRecord
    logged_at: float
    is_logged: bool


class Bars:
    """Those of one process. Each method returns what is to be logged."""

    def __init__(self) -> None:
        self._bars: dict[tuple[str, str], _Bar] = {}
        # The one that is on the screen's last line, unless that has been wiped.
        self._current: tuple[str, str] | None = None

    def redraw(self, record: LogRecord) -> list[LogRecord]:
        if not without_escapes(record["text"]).strip():
            self._current = None
            return []
        key = self._current = _key(record["text"])
        old = self._bars.pop(key, None)
        is_due = bool(old and record["time"] - old.logged_at >= LOG_SECONDS)
        self._bars[key] = _Bar(record, old.logged_at if old and not is_due else record["time"], is_due)
        return [*self._end(list(self._bars)[:-MOST_BARS]), *[record] * is_due]

    def line(self, record: LogRecord) -> list[LogRecord]:
        """A line like a bar is its last state. Any other ends the bar that it writes over."""
        if not self._bars:
            return [record]
        self._bars.pop(_key(record["text"]), None)
        ended, self._current = self._end([key for key in self._bars if key == self._current]), None
        return [*ended, record]

    def finish(self) -> list[LogRecord]:
        return self._end(list(self._bars))

    def shown(self) -> LogRecord | None:
        return self._bars[self._current].latest if self._current and self._current in self._bars else None

    def _end(self, keys: list[tuple[str, str]]) -> list[LogRecord]:
        return [bar.latest for bar in map(self._bars.pop, keys) if not bar.is_logged]


def _key(text: str) -> tuple[str, str]:
    """Its title and its total, which tell a training bar from an evaluation's."""
    plain = without_escapes(text[:1000])
    total = re.search(r"\d/([\d.]+)", plain)
    return re.split(r"[\d|%]", plain, maxsplit=1)[0].strip(), total[1] if total else ""
