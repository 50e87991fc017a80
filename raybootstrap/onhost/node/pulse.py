"""The little that `supervise` asks of each host, every few seconds."""

from __future__ import annotations

import os
from typing import Any

from raybootstrap.core import codec
from raybootstrap.core.cluster.supervision import LiveJobSummary, Pulse
from raybootstrap.core.debug import ignoring
from raybootstrap.core.health.cordons import is_for_loss
from raybootstrap.core.health.symptoms import CONTAINER_LOST_GPUS
from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import job_status
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import cordon_store, health_files, job_files, node_state, record_store
from raybootstrap.onhost.system.refusal import Refusal

DASHBOARD_SECONDS = 5


@operation()
def take(session: Session, *, head_address: str) -> dict[str, Any]:
    """Returns a Pulse. `head_address` is where `supervise` takes the head to be, if it knows."""
    node, view = node_state.find(session), node_state.describe(session)
    specs = [record.spec for record in record_store.live(session.cluster) if record.spec.recover]
    cordons = cordon_store.read(session.cluster).values()
    dialled = head_address or (node["head_address"] if node else "")
    address, _, port = dialled.rpartition(":")
    pulse = Pulse(
        last_head=node_state.last_head(session),
        instance=node["instance"] if node else None,
        started=view["started"] if view else 0,
        is_running=bool(view and view["running"]),
        needs_tending=bool(node and _needs_tending(node, [spec.id for spec in specs])),
        unreachable_head=dialled if dialled and not dial.answering({"head": address}, int(port))["head"] else None,
        members=[member["name"] for member in node["members"]] if node else [],
        alive=_alive_in_ray(session) if view and view["is_head"] and view["running"] else None,
        jobs=[LiveJobSummary(spec.lost_after, spec.notify, spec.id) for spec in specs],
        faulty=[cordon["host"] for cordon in cordons if cordon["is_automatic"]],
        were_away=[cordon["host"] for cordon in cordons if cordon["is_automatic"] and is_for_loss(cordon)],
    )
    return dict(codec.encode(pulse))


def _needs_tending(node: NodeRecord, jobs: list[str]) -> bool:
    if not node_state.service_settings(node):
        # The first release's services look after their own jobs.
        return False
    if not node_state.daemon(node) or not health_files.is_served(node):
        return True
    state = (
        health_files.view(node["cluster"], node["name"], node, 0)["state"] if CONTAINER_VARIABLE in os.environ else None
    )
    if state and any(event["code"] == CONTAINER_LOST_GPUS for event in state["open"]):
        return True
    known = job_status.ask_service(node, None) if node["is_head"] and jobs else None
    is_unadopted = known is not None and not {record.spec.id for record in known}.issuperset(jobs)
    return is_unadopted or not all(job_files.is_staged(node, job) for job in jobs)


def _alive_in_ray(session: Session) -> list[str] | None:
    with ignoring(Refusal, because="the pulse says that Ray did not answer"):
        return [node["name"] for node in dashboard_api.alive_nodes(session, seconds=DASHBOARD_SECONDS)]
    return None
