"""What can be asked of a host about its health, and of the head about cordons."""

from __future__ import annotations

import time
from typing import Callable

from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Cordon, HealthEvent, Watched
from raybootstrap.onhost.health import cordon_store, fence, health_files
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import write_private, write_record


@operation()
def watch(session: Session, *, watched: Watched, pynvml: str) -> None:
    """`pynvml` is the source of NVIDIA's module, which the host need not have."""
    node = node_state.require(session)
    folder, code = health_files.folder_of(node), code_cache.install(session.sources)
    processes.kill_all(lambda: [*filter(None, [health_files.watcher(node)])], 10)
    write_record(folder / "watched.json", watched, sync=False)
    write_private(folder / "pynvml.py", pynvml.encode(), sync=False)
    command = [node["python"], *code_cache.light_command("watcher", code=code)[1:]]
    pid = processes.start_detached(command, node_state.environment(node), folder / "watcher.log")
    write_record(folder / "watcher.json", processes.identity(pid), sync=False)


@operation()
def look(session: Session, *, most_events: int = health_files.KEPT_EVENTS) -> health_files.HealthView:
    return health_files.view(session.cluster, session.host, node_state.find(session), most_events)


@operation()
def read_cordons(session: Session) -> list[Cordon]:
    return list(cordon_store.read(session.cluster).values())


@operation()
def merge_cordons(session: Session, *, records: list[Cordon]) -> None:
    cordon_store.merge(session.cluster, records)


@operation()
def set_cordons(session: Session, *, hosts: list[str], reason: str | None) -> list[Cordon]:
    return _change(session, hosts, lambda old: cordons.by_a_person(old, reason, time.time()))


@operation()
def cordon_for_faults(session: Session, *, faults: dict[str, list[HealthEvent]]) -> list[Cordon]:
    return _change(session, list(faults), lambda old: cordons.for_faults(old, faults[old["host"]], time.time()))


@operation()
def note_passing(session: Session, *, check: str, versions: dict[str, int]) -> list[Cordon]:
    return _change(
        session, list(versions), lambda old: cordons.after_passing(old, check, versions[old["host"]], time.time())
    )


@operation(2 * fence.SECONDS + 10, is_long=True)
def mend_fence(session: Session, *, borrowed: list[str] | None = None) -> None:
    """On the head. This session has the `borrowed` hosts until `end_loan`, or until it ends."""
    node = node_state.find(session)
    if node and node["is_head"] and node_state.is_alive(node):
        if borrowed is not None:
            fence.lend(node, borrowed)
        fence.apply(node, code_cache.install(session.sources))


@operation()
def end_loan(session: Session) -> None:
    fence.lend(node_state.require(session), [])


def _change(session: Session, hosts: list[str], step: Callable[[Cordon], Cordon | None]) -> list[Cordon]:
    return cordon_store.change(session.cluster, hosts, step)
