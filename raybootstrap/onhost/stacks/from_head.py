"""Diagnoses a job from its head, with helpers in place of SSH."""

from __future__ import annotations

from typing import Any

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.jobs import job_status
from raybootstrap.onhost.node.helper_hosts import HelperHosts
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.stacks.diagnosis import diagnose
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system.refusal import Refusal

SECONDS = 150


@operation(SECONDS)
def diagnose_job(session: Session, *, name: str) -> dict[str, Any]:
    """Returns a Diagnosis."""
    node = node_state.current()
    job = job_status.current(session, name)
    wanted = set(job.spec.folders if job.spec.is_driver else job.state.hosts)
    if job.spec.is_driver:
        with ignoring(Refusal, because="the diagnosis says that Ray did not answer"):
            wanted.update(ray_node["name"] for ray_node in dashboard_api.alive_nodes(session))
    addresses = {
        member["name"]: member["address"]
        for member in node_state.refreshed(node)["members"]
        if member["name"] in wanted
    }
    with HelperHosts(node, name, {**addresses, node["name"]: node["address"]}) as hosts:
        return diagnose(hosts, name, job.spec.launcher, job.state.exited, node["name"], addresses).as_json()
