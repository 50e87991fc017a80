"""What a host can tell of a Ray that does not come up."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypedDict

from raybootstrap.core import ray_start
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.log_lines import COLOUR
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.facts import network
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import list_visible, read_text, write_private

TROUBLE = re.compile(r"error|fail|exception|refused|in use|denied|unavailable| [CEF] \d+ \d+\]", re.IGNORECASE)
LOGS = ("*.err", "dashboard*.log", "gcs_server.out", "raylet.out")
KEPT_LINES, MOST_QUOTED = 200, 10


class Evidence(TypedDict):
    # The lines that may say why.
    log: list[str]
    port: int | None
    # Who has that port, if it can be seen.
    holder: str | None
    # A file with the ends of Ray's logs, which outlasts the clean-up.
    kept_in: str | None


def is_doomed(node: NodeRecord) -> bool:
    """Whether one of Ray's daemons has logged a fatal error. Ray would wait minutes for it."""
    files = Path(node["temp_dir"], "ray/session_latest/logs").glob("*.err")
    return any(ray_start.FATAL.search(line) for file in files for line in _lines(file))


@operation()
def gather(session: Session) -> Evidence:
    node = node_state.find(session)
    assert node
    folder = Path(node["temp_dir"])
    start_log = _lines(folder / "start.log")
    files = (file for pattern in LOGS for file in sorted((folder / "ray/session_latest/logs").glob(pattern)))
    logs = {file.name: _lines(file) for file in files}
    telling = {line: name for name, lines in logs.items() for line in [*filter(TROUBLE.search, lines)][-2:]}
    fatal = {line: name for name, lines in logs.items() for line in [*filter(ray_start.FATAL.search, lines)][:1]}
    log = [f"{name}: {line[:400]}" for line, name in (fatal or telling).items()][:MOST_QUOTED]
    log += [] if fatal else [f"ray start: {line[:400]}" for line in start_log[-3:]]
    port, kept = ray_start.taken_port(log), None
    with ignoring(OSError, because="the most telling lines are shown all the same"):
        path = node_state.record_path(session.cluster, session.host).with_suffix(".failed-start.log")
        ends = (f"== {name}\n" + "\n".join(lines) for name, lines in {"ray start": start_log, **logs}.items() if lines)
        write_private(path, "\n".join(ends), sync=False)
        kept = str(path)
    return Evidence(log=log, port=port, holder=_holder(port) if port else None, kept_in=kept)


def _holder(port: int) -> str | None:
    sockets = {name for name, number in network.listening_sockets().items() if number == port}
    for process in processes.all_processes() if sockets else ():
        for descriptor in list_visible(f"/proc/{process.pid}/fd"):
            with ignoring(OSError, because="it was closed meanwhile"):
                if os.readlink(f"/proc/{process.pid}/fd/{descriptor}") in sockets:
                    return f"{process.name} (pid {process.pid})"
    return None


def _lines(path: Path) -> list[str]:
    lines = (line.strip() for line in COLOUR.sub("", read_text(path)).splitlines())
    return [line for line in lines if line.strip("-^~ ")][-KEPT_LINES:]
