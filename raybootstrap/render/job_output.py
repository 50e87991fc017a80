"""Prints a job's log lines. On a terminal, its progress bars are redrawn in place below them."""

import os
import shutil
import time
from typing import TextIO

from rich.cells import set_cell_size

from raybootstrap.core.jobs.log_lines import labelled, without_escapes
from raybootstrap.model.jobs import LogLine

UP_AND_WIPE = "\x1b[A\x1b[2K"


class JobOutput:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._bars = stream, list[str]()
        self._redraws = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._is_plain = bool(os.environ.get("NO_COLOR")) or not (stream.isatty() or os.environ.get("FORCE_COLOR"))

    def write(self, lines: list[LogLine], shows_times: bool) -> None:
        texts = (_text(line, shows_times) for line in lines)
        if lines:
            self._draw([*map(without_escapes, texts)] if self._is_plain else [*texts], self._bars)

    def show_bars(self, bars: list[LogLine]) -> None:
        if self._redraws and (bars or self._bars):
            width, height = shutil.get_terminal_size()
            # A bar that wrapped could not be wiped.
            texts = (without_escapes(_text(bar, False)).expandtabs() for bar in bars[: max(1, height // 3)])
            self._draw([], [set_cell_size(text, width - 1).rstrip() for text in texts])

    def _draw(self, lines: list[str], bars: list[str]) -> None:
        self._stream.write(UP_AND_WIPE * len(self._bars) + "".join(f"{text}\n" for text in [*lines, *bars]))
        self._stream.flush()
        self._bars = bars


def _text(line: LogLine, with_time: bool) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(line.time)) if with_time else ""
    return stamp + labelled(line.text, line.source, line.host, line.rank)
