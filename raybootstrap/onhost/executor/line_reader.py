"""Cuts what a process prints into lines."""

from __future__ import annotations

import codecs
import os
import re
from typing import NamedTuple

LONGEST_LINE = 1 << 16
# Little at a time, so that a flood of short lines can't keep the reader from its orders.
READ_BYTES = 1 << 14
# Enough to empty the largest pipe, but an end even if a survivor never stops printing.
MOST_READS = 128
# A lone carriage return ends a redraw. So does moving up a line, as a second bar below the first does.
ENDING = re.compile(r"(\r?\n|\x1b\[A|\r(?=[^\n]))")
RETURNS = re.compile(r"\r\r+")


class Piece(NamedTuple):
    text: str
    is_redraw: bool


class LineReader:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished, self._last_ending = "", ""

    def read(self, to_the_end: bool = False) -> list[Piece]:
        new = ""
        for _ in range(MOST_READS if to_the_end else 1):
            try:
                data = os.read(self.descriptor, READ_BYTES)
            except BlockingIOError:
                break
            new += self._decoder.decode(data, final=not data)
            if not data:
                self.closed = True
                break
        *parts, self._unfinished = ENDING.split(RETURNS.sub("\r", self._unfinished + new))
        pieces = []
        for text, ending in zip(parts[::2], parts[1::2]):
            is_redraw = ending.strip("\r") != "\n"
            # A bar moves down again before it is redrawn, and that is no line.
            if text or is_redraw or not self._last_ending.startswith("\x1b"):
                pieces.append(Piece(text, is_redraw))
            self._last_ending = ending
        rest = self._unfinished.rstrip("\r")
        if self._unfinished and (to_the_end or self.closed or len(rest) > LONGEST_LINE):
            pieces.append(Piece(rest, False))
            self._unfinished = ""
        elif new and rest and "\r" in (self._last_ending, self._unfinished[-1]):
            pieces.append(Piece(rest, True))
        return pieces
