"""Where a host keeps what its watcher has seen."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.health.records import HealthEvent, HealthState, Heard, History, Watched
from raybootstrap.core.jobs.quorum import is_majority
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import DamagedRecord, cluster_dir, read_record, write_record

KEPT_EVENTS = 200
STALE_SECONDS = 60


class HealthView(TypedDict):
    # The host's own clock.
    now: float
    is_watched: bool
    # None unless it is recent.
    state: HealthState | None
    events: list[HealthEvent]


def folder_of(node: NodeRecord) -> Path:
    return Path(node["temp_dir"], "health")


def watcher(node: NodeRecord) -> processes.Process | None:
    with ignoring(DamagedRecord, because="`up` then starts a watcher, which leaves if there is one"):
        return processes.recognise(read_record(folder_of(node) / "watcher.json", ProcessIdentity))
    return None


def watched(node: NodeRecord) -> Watched | None:
    """None if there is no watcher."""
    with ignoring(DamagedRecord, because="`up` then writes it again"):
        return read_record(folder_of(node) / "watched.json", Watched) if watcher(node) else None
    return None


def has_lost_most(node: NodeRecord, since: float) -> bool:
    """On the head: whether most hosts have not reported since then."""
    heard, names = (
        read_record(folder_of(node) / "heard.json", Heard),
        [one["name"] for one in node_state.members_of_cluster(node)],
    )
    times = heard["hosts"] if heard else {}
    return is_majority(sum(name != node["name"] and times.get(name, 0) < since for name in names), len(names))


def mark_doubt(node: NodeRecord, is_in_doubt: bool) -> None:
    path = Path(node["temp_dir"], node_state.IN_DOUBT)
    if is_in_doubt:
        path.touch()
    else:
        path.unlink(missing_ok=True)


def history(cluster: str, host: str) -> list[HealthEvent]:
    with ignoring(DamagedRecord, because="the next event begins it again"):
        if record := read_record(_history_path(cluster, host), History):
            return record["events"]
    return []


def add_to_history(cluster: str, host: str, events: list[HealthEvent]) -> None:
    write_record(_history_path(cluster, host), History(events=[*history(cluster, host), *events][-KEPT_EVENTS:]))


def view(cluster: str, host: str, node: NodeRecord | None, most_events: int) -> HealthView:
    state, now, is_watched = None, time.time(), bool(node and watcher(node))
    with ignoring(DamagedRecord, because="the watcher writes it again in a moment"):
        state = read_record(folder_of(node) / "now.json", HealthState) if node and is_watched else None
    is_recent = state and now - state["time"] < STALE_SECONDS
    events = history(cluster, host)[-most_events:]
    return HealthView(now=now, is_watched=is_watched, state=state if is_recent else None, events=events)


def _history_path(cluster: str, host: str) -> Path:
    return cluster_dir(cluster) / "health" / f"{quote(host, safe='')}.json"
