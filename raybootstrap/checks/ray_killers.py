"""Finds the lines with which a framework's script clears a machine before it starts a Ray of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from raybootstrap.core import shell_text
from raybootstrap.core.findings import Finding, error, warning

# A pattern such as "python reward.py" spares Ray, so the name must be a whole word.
KILLS = re.compile(
    r"(sudo )?((pkill|killall)( -[uU] \S+| -\S+)* (?P<quote>['\"]?)(ray|raylet|python3?)(?P=quote)|ray stop)(?=$| )"
)
MOST_BYTES = 1 << 20
REMEDY = "The cluster is up already. Remove the lines that stop and start Ray, and keep the command that it submits."


def findings(command: Sequence[str], folder: Path | None) -> Iterator[Finding]:
    """Yields at most one, for the first line that surely runs, or else the first that may."""
    for surely_runs, kill, place in sorted(_kills(command, folder), key=lambda found: not found[0])[:1]:
        make, verb = (error, "would") if surely_runs else (warning, "may")
        message = f"`{kill}`, in {place}, {verb} kill this cluster's Ray, and every job on it."
        yield make("script-kills-ray", [], message, REMEDY)


def _kills(command: Sequence[str], folder: Path | None) -> Iterator[tuple[bool, str, str]]:
    """Looks in the command's own text, and in the shipped scripts that it names."""
    place, is_text = shell_text.operand_of_shell(command) or (0, False)
    if not is_text:
        yield from _kills_in_file(command, folder)
        return
    for part in shell_text.commands(command[place]):
        if found := KILLS.match(" ".join(part.words)):
            yield part.surely_runs, found[0], "the command"
        for surely_runs, kill, where in _kills_in_file(part.words, folder) if part.words else ():
            yield surely_runs and part.surely_runs, kill, where


def _kills_in_file(command: Sequence[str], folder: Path | None) -> Iterator[tuple[bool, str, str]]:
    place, _ = shell_text.operand_of_shell(command) or (0, False)
    name = command[place]
    if (
        folder
        and (place or name.endswith(".sh"))
        and os.path.isfile(folder / name)
        and os.access(folder / name, os.R_OK)
    ):
        with open(folder / name, errors="replace") as script:
            text = script.read(MOST_BYTES)
        for part in shell_text.commands(text):
            if found := KILLS.match(" ".join(part.words)):
                yield part.surely_runs, found[0], f"line {part.line} of {name}"
