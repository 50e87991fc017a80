"""Collects what is wrong with an inventory or a job file, so that all of it is reported at once."""

import difflib
from collections.abc import Iterable
from typing import Any

from raybootstrap.core.findings import UsageFailure, error
from raybootstrap.core.host_ranges import MOST_HOSTS

KeyPath = tuple[str | int, ...]
MOST_SHOWN, MOST_NOTED = 50, 20_000


def suggestion(word: str, choices: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"Did you mean `{close[0]}`?" if close else None


class Mistakes:
    def __init__(self, file: str, code: str = "inventory-invalid") -> None:
        self.file, self._code = file, code
        self.lines: dict[KeyPath, int] = {}
        self._found: list[tuple[int, str, str]] = []
        self._shows_keys = True
        # Not where they come from several files.
        self.shows_lines = True

    def add(self, where: KeyPath | int, text: str, remedy: str) -> None:
        """Notes a mistake. `where` is a key's path or a line."""
        if isinstance(where, tuple):
            shown = where if self._shows_keys else where[2:] if where[0] == "hosts" else where
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in shown).lstrip(".")
            text = f"{key}: {text}" if key else text
        self._found.append((self.line_of(where), text.rstrip(".") + ".", remedy))
        if len(self._found) > MOST_NOTED:
            raise self._failure()

    def line_of(self, where: KeyPath | int) -> int:
        if isinstance(where, int):
            return where
        return next((self.lines[where[:n]] for n in range(len(where), 0, -1) if where[:n] in self.lines), 0)

    def fatal(self, where: KeyPath | int, text: str, remedy: str) -> UsageFailure:
        self.add(where, text, remedy)
        return self._failure()

    def fatal_alone(self, where: KeyPath | int, text: str, remedy: str) -> UsageFailure:
        """Like `fatal`, but drops the mistakes noted so far.

        It is for one that explains them all, such as a file of another format.
        """
        self._found.clear()
        return self.fatal(where, text, remedy)

    def listed(self, entries: list[tuple[int, Any]]) -> dict[str, Any]:
        """Turns another format's host entries, each with its line, into our own inventory's data."""
        self.lines |= {("hosts", index): line for index, (line, _) in enumerate(entries)}
        self._shows_keys = False
        return {"hosts": [entry for _, entry in entries]}

    def limit_hosts(self, count: int, where: KeyPath | int) -> None:
        if count > MOST_HOSTS:
            raise self.fatal(where, f"this makes more than {MOST_HOSTS:,} hosts", "Check the file and its ranges.")

    def raise_any(self) -> None:
        if self._found:
            raise self._failure()

    def _place(self, line: int) -> str:
        return f"{self.file}:{line}" if line and self.shows_lines else self.file

    def _failure(self) -> UsageFailure:
        found = sorted(dict.fromkeys(self._found), key=lambda mistake: mistake[0])
        if len(found) > MOST_SHOWN:
            found[MOST_SHOWN:] = [(0, "There are more mistakes.", "Fix those above first.")]
        return UsageFailure(
            *(error(self._code, [], f"{self._place(line)}: {text}", remedy) for line, text, remedy in found)
        )
