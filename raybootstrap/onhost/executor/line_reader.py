"""Cuts what a process prints into lines."""

from __future__ import annotations

import codecs
import os
import re

LONGEST_LINE = 1 << 16
# Enough to empty the largest pipe, but an end even if a survivor never stops printing.
MOST_READS = 32
# A lone carriage return ends a line too, or a progress bar would not be seen until it is full.
LINE_END = re.compile(r"\r?\n|\r(?=.)")
RETURNS = re.compile(r"\r\r+")


class LineReader:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""

    def read(self, to_the_end: bool = False) -> list[str]:
        text = self._unfinished
        for _ in range(MOST_READS if to_the_end else 1):
            try:
                data = os.read(self.descriptor, 1 << 16)
            except BlockingIOError:
                break
            text += self._decoder.decode(data, final=not data)
            if not data:
                self.closed = True
                break
        *lines, self._unfinished = LINE_END.split(RETURNS.sub("\r", text))
        if self._unfinished and (to_the_end or self.closed or len(self._unfinished) > LONGEST_LINE):
            lines.append(self._unfinished.rstrip("\r"))
            self._unfinished = ""
        return lines
