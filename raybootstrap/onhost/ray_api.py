"""Asks the head's dashboard, from the head: no tunnel is needed, and no import of Ray."""

from __future__ import annotations

import http.client
import json
import time
from pathlib import Path
from typing import Any

from raybootstrap.onhost import node_state
from raybootstrap.onhost.files import read_text
from raybootstrap.onhost.session import Json, Refusal, Session

SECONDS = 20


def request(node: Json, method: str, path: str, body: Json | None = None, seconds: float = SECONDS) -> Any:
    # Unlike urllib, http.client pays no heed to http_proxy.
    connection = http.client.HTTPConnection(node["dashboard_host"], node["ports"]["dashboard"], seconds)
    token = read_text(Path(node["temp_dir"], "token"))
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    try:
        connection.request(method, path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(f"Ray's dashboard did not answer: {error}") from None
    finally:
        connection.close()
    if response.status != 200:
        reason = content.strip().rpartition("\n")[2]
        raise Refusal(f"Ray's dashboard answered {response.status} {response.reason}: {reason}")
    return json.loads(content)


def alive_nodes(session: Session) -> list[Json]:
    """As the GCS has them. `ray status` would lag by seconds."""
    answer = request(node_state.require(session), "GET", "/api/v0/nodes?limit=10000")
    return [
        {"name": node["node_name"], "id": node["node_id"], "gpus": int(node["resources_total"].get("GPU", 0))}
        for node in answer["data"]["result"]["result"]
        if node["state"] == "ALIVE"
    ]


def view(session: Session) -> Json:
    node = node_state.describe(session)
    leads = node and node["running"] and node["is_head"]
    return {"node": node, "alive": alive_nodes(session) if leads else []}


def offer_job(session: Session, seconds: float) -> str | None:
    """None once Ray has accepted a job, else why not. A Ray can look healthy and reject every one."""
    node, deadline = node_state.require(session), time.monotonic() + seconds
    job = {"entrypoint": "true", "metadata": {"raybootstrap": "proves that jobs are accepted"}}
    while True:
        try:
            request(node, "POST", "/api/jobs/", job)
            return None
        except Refusal as refusal:
            if time.monotonic() > deadline:
                return str(refusal)
            time.sleep(0.1)
