"""Finds the lines with which a framework's script clears a machine before it starts a Ray of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from raybootstrap.core.findings import Finding, error, warning

KILLS = r"(sudo\s+)?((pkill|killall)(\s+-\S+)*\s+['\"]?(ray|raylet|python3?)['\"]?|ray\s+stop)(?=$|[\s;&|])"
# One that is indented or follows a condition may never run.
SURELY, PERHAPS = re.compile(rf"(^|;\s*){KILLS}"), re.compile(rf"(^\s+|(&&|\|\||\bthen|\bdo)\s+){KILLS}")
MOST_BYTES = 1 << 20
REMEDY = "The cluster is up already. Remove the lines that stop and start Ray, and keep the command that it submits."


def findings(command: Sequence[str], folder: Path | None) -> Iterator[Finding]:
    """Yields at most one, for the first line that surely runs, or else the first that may."""
    lines = [(place, line.partition("#")[0]) for place, line in _shell_lines(command, folder)]
    for pattern, make, verb in ((SURELY, error, "would"), (PERHAPS, warning, "may")):
        for place, line in lines:
            if found := pattern.search(line):
                kill = re.search(KILLS, found[0])
                message = f"`{kill and kill[0]}`, in {place}, {verb} kill this cluster's Ray, and every job on it."
                yield make("script-kills-ray", [], message, REMEDY)
                return


def _shell_lines(command: Sequence[str], folder: Path | None) -> Iterator[tuple[str, str]]:
    is_shell = os.path.basename(command[0]) in ("sh", "bash", "zsh")
    if is_shell and "-c" in command[:-1]:
        yield from (("the command", line) for line in command[command.index("-c") + 1].splitlines())
        return
    name = next((word for word in command[is_shell:] if not word.startswith("-")), "")
    if (
        folder
        and (is_shell or name.endswith(".sh"))
        and os.path.isfile(folder / name)
        and os.access(folder / name, os.R_OK)
    ):
        with open(folder / name, errors="replace") as script:
            lines = script.read(MOST_BYTES).splitlines()
        yield from ((f"line {number} of {name}", line) for number, line in enumerate(lines, 1))
