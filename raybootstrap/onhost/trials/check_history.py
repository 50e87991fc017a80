"""The head's record of the latest checks. It outlasts `down`."""

from __future__ import annotations

import time

from raybootstrap.onhost.rpc.session import Json, Session
from raybootstrap.onhost.system.files import cluster_dir, list_dir, read_record, write_record

KEPT = 20


def add(session: Session, check: Json) -> None:
    folder = cluster_dir(session.cluster) / "checks"
    write_record(folder / f"{time.time_ns()}.json", check)
    for name in list_dir(folder)[:-KEPT]:
        (folder / name).unlink(missing_ok=True)


def read(session: Session) -> list[Json]:
    folder = cluster_dir(session.cluster) / "checks"
    return [*filter(None, (read_record(folder / name) for name in list_dir(folder) if not name.startswith(".")))]
