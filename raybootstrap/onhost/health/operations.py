"""What can be asked of a host about its health, and of the head about cordons.

Cordons are written to the disk, which works while the cluster is down, and then given to the head's service.
"""

from __future__ import annotations

import os
import time
from typing import Callable

from raybootstrap.core.cluster.messages import ApplyFence, MergeCordons
from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Cordon, HealthEvent
from raybootstrap.onhost.rpc.service_calls import ServiceClient
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import cordon_store, health_files, node_state
from raybootstrap.onhost.system import processes

FENCE_SECONDS = 250


@operation()
def look(session: Session) -> health_files.HealthView:
    return health_files.view(session.cluster, session.host, node_state.find(session), health_files.KEPT_EVENTS)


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


@operation(FENCE_SECONDS + 60, is_long=True)
def apply_cordons(session: Session, *, borrowed: list[str] | None = None, waits: bool = True) -> None:
    """On the head: has Ray hold the cordoned hosts. This session has the `borrowed` ones until its next call."""
    node = node_state.find(session)
    # The first release's service reads the disk by itself.
    if node and node["is_head"] and node_state.is_alive(node) and node_state.service_settings(node):
        ServiceClient.call_head_patiently(node, MergeCordons(read_cordons(session)))
        fence = ApplyFence(processes.identity(os.getpid()), borrowed or [], waits)
        ServiceClient.call_head(node, fence, FENCE_SECONDS)


def _change(session: Session, hosts: list[str], step: Callable[[Cordon], Cordon | None]) -> list[Cordon]:
    return cordon_store.change(session.cluster, hosts, step)
