"""The little that `supervise` asks of each host, every few seconds."""

from __future__ import annotations

from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobSpec
from raybootstrap.onhost.health import cordon_store, health_files
from raybootstrap.onhost.jobs import job_copies, job_files
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session, operation

DASHBOARD_SECONDS = 5


class Pulse(TypedDict):
    node: node_state.NodeView | None
    is_watched: bool
    reaches_head: bool
    # On a head, unless Ray's dashboard did not answer.
    alive: list[str] | None
    # The jobs that recover, and whether its Ray node lacks any of them.
    jobs: list[JobSpec]
    lacks_a_job: bool
    # When each host was cordoned by a fault.
    faulty_since: dict[str, float]


@operation()
def take(session: Session) -> Pulse:
    node, view = node_state.find(session), node_state.describe(session)
    copies = job_copies.live(session.cluster, session.host).values()
    cordons = cordon_store.read(session.cluster).values()
    pulse = Pulse(
        node=view and {**view, "roster": [], "members": [{**one, "gpus": []} for one in view["members"]]},
        is_watched=bool(node and health_files.watcher(node)),
        reaches_head=False,
        alive=None,
        jobs=[{**copy["spec"], "slots": [], "folders": {}} for copy in copies if copy["state"]["exit_status"] is None],
        lacks_a_job=False,
        faulty_since={one["host"]: one["time"] for one in cordons if one["is_automatic"]},
    )
    if node:
        address, _, port = node["head_address"].rpartition(":")
        pulse["reaches_head"] = dial.answering({"head": address}, int(port))["head"]
        needed = "runner.json" if node["is_head"] else "staged.json"
        pulse["lacks_a_job"] = not all(
            job_files.place_in_line(node, one["id"]).exists()
            or (job_files.private_dir(node, one["id"]) / needed).exists()
            for one in pulse["jobs"]
        )
    if view and view["is_head"] and view["running"]:
        with ignoring(Refusal, because="the pulse says that Ray did not answer"):
            pulse["alive"] = [one["name"] for one in dashboard_api.alive_nodes(session, seconds=DASHBOARD_SECONDS)]
    return pulse
