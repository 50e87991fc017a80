"""What each Ray driver's actors and placement groups hold and wait for, from Ray's state API."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, TypedDict

from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.ray_adapter.dashboard_api import request, wait_in_words

MOST_ITEMS = 10_000
# Ray runs a submitted job's command under an actor of this name, which holds --entrypoint-num-gpus and its kin.
SUPERVISOR_PREFIX = "_ray_internal_job_actor_"


class Holding(TypedDict):
    # For each host on which it has anything.
    gpus: dict[str, float]
    # What Ray has not placed, in words.
    waits: list[str]


def by_job(node: NodeRecord, ray_ids: dict[str, str | None], seconds: float) -> dict[str, Holding]:
    """`ray_ids` has Ray's number for the driver of each job that is wanted, if it has one yet."""
    jobs = {ray_id: job for job, ray_id in ray_ids.items()}
    supervised = {SUPERVISOR_PREFIX + job: job for job in ray_ids}

    def listed(kind: str, unless: str) -> list[dict[str, Any]]:
        query = f"detail=1&limit={MOST_ITEMS}&filter_keys=state&filter_predicates=!%3D&filter_values={unless}"
        return list(request(node, "GET", f"/api/v0/{kind}?{query}", seconds=seconds)["data"]["result"]["result"])

    hosts = {ray_node["node_id"]: ray_node["node_name"] for ray_node in listed("nodes", "DEAD")}
    found: dict[str, Holding] = defaultdict(lambda: Holding(gpus={}, waits=[]))

    def count(job: str, node_id: str, resources: dict[str, float]) -> None:
        gpus = found[job]["gpus"]
        gpus[hosts[node_id]] = gpus.get(hosts[node_id], 0) + resources.get("GPU", 0)

    for group in listed("placement_groups", "REMOVED"):
        job, bundles = jobs.get(group["creator_job_id"], ""), group["bundles"] or []
        for bundle in (bundle for bundle in bundles if bundle.get("node_id") in hosts):
            count(job, bundle["node_id"], bundle["unit_resources"])
        if group["state"] in ("PENDING", "RESCHEDULING"):
            needs = [bundle["unit_resources"] for bundle in bundles]
            found[job]["waits"].append(wait_in_words(group["name"] or "a placement group", needs))
    # One inside a placement group has its GPUs under other names, so they are not counted twice.
    for actor in listed("actors", "DEAD"):
        needs_now = actor["required_resources"] or {}
        job = supervised.get(actor["name"]) or jobs.get(actor["job_id"], "")
        if actor["node_id"] in hosts:
            count(job, actor["node_id"], needs_now)
        elif actor["state"] == "PENDING_CREATION" and needs_now and not actor["placement_group_id"]:
            what = "its command" if actor["name"] in supervised else actor["class_name"]
            found[job]["waits"].append(wait_in_words(what, [needs_now]))
    return {job: holding for job, holding in found.items() if job}
