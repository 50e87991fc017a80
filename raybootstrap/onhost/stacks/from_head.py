"""Diagnoses a job from its head, with Ray in place of SSH, and prints the result as JSON.

It has a process to itself, so that the runner comes to no harm.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

import ray

from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter.reservation import PIN, alive_nodes
from raybootstrap.onhost.rpc.session import Json
from raybootstrap.onhost.stacks import diagnosis
from raybootstrap.onhost.system.files import read_record

ANSWER_SECONDS = 40


def main() -> None:
    node, name = node_state.current(), sys.argv[1]
    folder = job_files.job_dir(node["cluster"], name)
    job = {**read_record(folder / "job.json"), **read_record(folder / "state.json")}
    everywhere = {member["name"]: member["address"] for member in node_state.members_of_cluster(node)}
    ours = ray.job_config.JobConfig(metadata={"raybootstrap": f"diagnoses {name}"})
    ray.init(node["head_address"], logging_level="ERROR", log_to_driver=False, job_config=ours)
    wanted = {*job["folders"], *alive_nodes()} if job["launcher"] == "ray" else job["hosts"]
    addresses = {host: address for host, address in everywhere.items() if host in wanted}
    envoy = _envoy_class()
    envoys = {
        host: envoy.options(num_cpus=0, resources={f"node:{everywhere[host]}": PIN}).remote(name)
        for host in {*addresses, node["name"]}
    }

    def ask(operation: str, arguments: dict[str, Json]) -> dict[str, Any]:
        calls = {host: envoys[host].answer.remote(operation, own) for host, own in arguments.items()}
        deadline, answers = time.monotonic() + ANSWER_SECONDS, {}
        for host, call in calls.items():
            with contextlib.suppress(ray.exceptions.RayError, KeyError):
                answers[host] = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))["value"]
        return answers

    print("\n" + json.dumps(diagnosis.diagnose(ask, job, node["name"], addresses)), flush=True)
    os._exit(0)


def _envoy_class() -> Any:
    # Defined here so that it travels by value.
    class Envoy:
        def __init__(self, job: str) -> None:
            with open(os.path.join(os.environ["RAYBOOTSTRAP_NODE_DIR"], "jobs", job, "staged.json")) as file:
                sys.path.insert(0, json.load(file)["code"])
            from raybootstrap.onhost.node.node_state import current
            from raybootstrap.onhost.rpc.session import Session

            self.session = Session({}, current()["cluster"], current()["name"])

        def answer(self, operation: str, arguments: Any) -> Any:
            from raybootstrap.onhost.rpc.server import answer

            return answer(self.session, {"operation": operation, "arguments": arguments})

    return ray.remote(Envoy)
