"""Finds where to start reading a log, in a time that does not grow with the log."""

from __future__ import annotations

from pathlib import Path

from raybootstrap.core.jobs.log_lines import Selection, is_selected
from raybootstrap.onhost.store import log_segments

STEP_BYTES = 1 << 16


def start_of(folder: Path, selection: Selection) -> int:
    first = _offset_at(folder, selection["since"]) if selection["since"] else 0
    if (missing := selection["tail"]) is None:
        return first
    end = _offset_at(folder, selection["until"]) if selection["until"] else log_segments.end(folder)
    found, low = end, end
    while missing and low > first:
        high = max(first, log_segments.end(folder, before=low))
        low = max(first, high - STEP_BYTES)
        for offset, record in reversed(log_segments.starting_within(folder, low, high)):
            if missing and is_selected(record, selection):
                found, missing = offset, missing - 1
    return first if missing else found


def _offset_at(folder: Path, moment: float) -> int:
    """Returns the offset of the first line that was written at that moment or later."""
    low, high = 0, log_segments.end(folder)
    while low < high:
        middle = (low + high) // 2
        line = log_segments.first_from(folder, middle)
        if line and line[1]["time"] < moment:
            low = line[0] + 1
        else:
            high = middle
    line = log_segments.first_from(folder, low)
    return line[0] if line else log_segments.end(folder)
