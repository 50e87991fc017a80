"""Asks the head's dashboard, from the head: no tunnel is needed, and no import of Ray."""

from __future__ import annotations

import http.client
import json
import time
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from raybootstrap.core.health.records import Cordon
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import cordon_store, node_state
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.refusal import Refusal

SECONDS = 20
ACCEPT_SECONDS = 90
REMEDY = "If the head is only busy, try again. Else `raybootstrap up` restarts it."
# In Ray's state API: the kind, its state while it waits, the key of its job, and the key of its needs.
PENDING = (
    ("placement_groups", "PENDING", "creator_job_id", "bundles"),
    ("actors", "PENDING_CREATION", "job_id", "required_resources"),
    ("tasks", "PENDING_NODE_ASSIGNMENT", "job_id", "required_resources"),
)


class RayNode(TypedDict):
    name: str
    id: str
    gpus: int


class ClusterView(TypedDict):
    node: node_state.NodeView | None
    alive: list[RayNode]
    cordons: list[Cordon]


class Troubles(TypedDict):
    alive: list[str]
    # What Ray has not placed, in words.
    waits: list[str]


def request(node: NodeRecord, method: str, path: str, body: object = None, seconds: float = SECONDS) -> Any:
    # Unlike urllib, http.client pays no heed to http_proxy.
    connection = http.client.HTTPConnection(node["dashboard_host"], node["ports"]["dashboard"], seconds)
    token = read_text(Path(node["temp_dir"], "token"))
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json", "User-Agent": "raybootstrap"}
    try:
        connection.request(method, path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(f"Ray's dashboard did not answer: {error}", REMEDY) from None
    finally:
        connection.close()
    if response.status != 200:
        reason = content.strip().rpartition("\n")[2]
        raise Refusal(f"Ray's dashboard answered {response.status} {response.reason}: {reason}", REMEDY)
    return json.loads(content)


@operation()
def alive_nodes(session: Session, *, seconds: float = SECONDS) -> list[RayNode]:
    """Returns the live nodes, as the GCS has them. `ray status` would lag by seconds."""
    answer = request(node_state.require(session), "GET", "/api/v0/nodes?limit=10000", seconds=seconds)
    return [
        RayNode(name=node["node_name"], id=node["node_id"], gpus=int(node["resources_total"].get("GPU", 0)))
        for node in answer["data"]["result"]["result"]
        if node["state"] == "ALIVE"
    ]


def jobs(node: NodeRecord, seconds: float) -> list[dict[str, Any]]:
    """Drivers that were started from a shell are among them."""
    return list(request(node, "GET", "/api/jobs/", seconds=seconds))


def id_of(job: dict[str, Any]) -> str:
    return str(job["submission_id"] or f"driver-{job['job_id']}")


def is_foreign(job: dict[str, Any]) -> bool:
    return "raybootstrap" not in (job["metadata"] or {}) and " jobs_entrypoint " not in job["entrypoint"]


def running_jobs(node: NodeRecord, seconds: float) -> list[str]:
    """Lists those that we did not start."""
    return [id_of(job) for job in jobs(node, seconds) if job["status"] in ("PENDING", "RUNNING") and is_foreign(job)]


@operation()
def view(session: Session) -> ClusterView:
    node = node_state.describe(session)
    leads = node and node["running"] and node["is_head"]
    cordons = list(cordon_store.read(session.cluster).values())
    return ClusterView(node=node, alive=alive_nodes(session) if leads else [], cordons=cordons)


@operation(ACCEPT_SECONDS + 2 * SECONDS)
def offer_job(session: Session) -> str | None:
    """Submits a trivial job.

    It returns None once Ray has accepted it, else why not. A Ray can look healthy and reject every job.
    """
    node, deadline = node_state.require(session), time.monotonic() + ACCEPT_SECONDS
    job = {"entrypoint": "true", "metadata": {"raybootstrap": "proves that jobs are accepted"}}
    while True:
        try:
            request(node, "POST", "/api/jobs/", job)
            return None
        except Refusal as refusal:
            if time.monotonic() > deadline:
                return str(refusal)
            time.sleep(0.1)


@operation(2 * SECONDS)
def agent_silence(session: Session) -> str | None:
    """Returns None if the head's agent answers, which starts every job of Ray's, and else why not."""
    node = node_state.require(session)
    connection = http.client.HTTPConnection(node["address"], node["ports"]["agent_http"], SECONDS)
    try:
        connection.request("GET", "/")
        connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        return str(error)
    finally:
        connection.close()
    return None


@operation()
def troubles(session: Session, *, job: str) -> Troubles:
    node = node_state.require(session)
    number = request(node, "GET", f"/api/jobs/{quote(job, safe='')}").get("job_id")
    waits = []
    for kind, state, owner, wants in PENDING if number else ():
        query = f"detail=1&limit=1000&filter_keys=state&filter_predicates=%3D&filter_values={state}"
        for item in request(node, "GET", f"/api/v0/{kind}?{query}")["data"]["result"]["result"]:
            if item[owner] == number and not str(item.get("type")).startswith("ACTOR"):
                needs = [bundle["unit_resources"] for bundle in item[wants]] if wants == "bundles" else [item[wants]]
                waits.append(wait_in_words(item.get("class_name") or item.get("name") or "a placement group", needs))
    # One that needs only a worker is most likely just starting.
    waits = [wait for wait in waits if not wait.endswith("a worker")] or waits
    return Troubles(alive=[ray_node["name"] for ray_node in alive_nodes(session)], waits=list(dict.fromkeys(waits)))


def wait_in_words(name: str, needs: list[dict[str, float]]) -> str:
    kinds = sorted({kind for need in needs for kind in need})
    # What pins a bundle to its host says nothing to a user, unless there is nothing else.
    kinds = [kind for kind in kinds if not kind.startswith("node:")] or kinds
    totals = ", ".join(f"{sum(need.get(kind, 0) for need in needs):g} {kind}" for kind in kinds)
    return f"{name}, which needs {totals or 'a worker'}"
