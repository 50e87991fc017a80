"""The jobs that only Ray knows of: those of `ray job submit`, and drivers that were started from a shell."""

from __future__ import annotations

import glob
import os
import shlex
import signal
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.states import EXIT_STATUS, State
from raybootstrap.onhost.jobs import job_status
from raybootstrap.onhost.jobs.job_store import JobView
from raybootstrap.onhost.ray_adapter import dashboard_api, holdings
from raybootstrap.onhost.ray_adapter.holdings import Holding
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.files import read_text

# Listing jobs must not wait long for a dashboard that is stuck.
SECONDS = 5
READ_BYTES = 1 << 20
WITHDRAW_SECONDS = 60
WITHDRAW = """import sys, ray
ray.init(sys.argv[1], _node_ip_address=sys.argv[2], log_to_driver=False)
ray.kill(ray.get_actor(sys.argv[3], namespace="SUPERVISOR_ACTOR_RAY_NAMESPACE"))"""
STATES: dict[str, State] = {
    "PENDING": "pending",
    "RUNNING": "running",
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "STOPPED": "stopped",
}


class Survey(TypedDict):
    others: list[JobView]
    # By a live driver's job id, ours too.
    holdings: dict[str, Holding]


class LogPart(TypedDict):
    lines: list[str]
    offset: int


@operation(6 * SECONDS)
def survey(session: Session, *, drivers: list[str] | None = None) -> Survey:
    """On the head. With `drivers`, it also finds what those jobs of ours hold, and what the live others do."""
    if not (node := job_status.running_head(session)):
        return Survey(others=[], holdings={})
    listed = dashboard_api.jobs(node, SECONDS)
    hosts = {member["address"]: member["name"] for member in node["members"]}
    others = [_as_view(job, hosts, node["name"]) for job in listed if dashboard_api.is_foreign(job)]
    wanted = {*drivers, *(view["id"] for view in others if view["exit_status"] is None)} if drivers is not None else ()
    ray_ids = {name: job["job_id"] for job in listed if (name := dashboard_api.id_of(job)) in wanted}
    return Survey(others=others, holdings=holdings.by_job(node, ray_ids, SECONDS) if ray_ids else {})


@operation(3 * dashboard_api.SECONDS + WITHDRAW_SECONDS)
def request_stop(session: Session, *, job: str) -> None:
    """Stops a job of Ray's. Ray's own stop reaches only one that has started, so one that waits is withdrawn."""
    node, path = node_state.require(session), f"/api/jobs/{quote(job, safe='')}"
    dashboard_api.request(node, "POST", f"{path}/stop")
    if dashboard_api.request(node, "GET", path)["status"] == "PENDING":
        argv = [node["python"], "-c", WITHDRAW, node["head_address"], node["address"], holdings.SUPERVISOR_PREFIX + job]
        timeouts.run(argv, node_state.environment(node), WITHDRAW_SECONDS, cwd=Path(node["temp_dir"]))


@operation()
def signal_driver(session: Session, *, pid: int, kills: bool) -> bool:
    """Returns whether that process is a Ray driver. In another container, its pid would mean something else here."""
    process = processes.look_up(pid)
    if not process or "/_raylet." not in read_text(f"/proc/{pid}/maps") or process.name.startswith("ray::"):
        return False
    processes.send(process, signal.SIGKILL if kills else signal.SIGTERM)
    return True


@operation()
def read_log(session: Session, *, job: str, offset: int, has_ended: bool) -> LogPart:
    """On the driver's host: reads its log from `offset`. An unfinished last line is left for the next call."""
    logs = os.path.join(glob.escape(node_state.require(session)["temp_dir"]), "ray", "session_*", "logs")
    content = b""
    for path in glob.glob(os.path.join(logs, glob.escape(f"job-driver-{job}.log")))[:1]:
        with open(path, "rb") as log:
            log.seek(offset)
            content = log.read(READ_BYTES)
    whole = content[: content.rfind(b"\n") + 1]
    if not whole and (has_ended or len(content) == READ_BYTES):
        whole = content
    # Of a progress bar, only its last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in whole.decode(errors="replace").split("\n")]
    return LogPart(lines=lines if lines[-1] else lines[:-1], offset=offset + len(whole))


def _as_view(job: dict[str, Any], hosts: dict[str, str], head: str) -> JobView:
    state, driver = STATES[job["status"]], job["driver_info"] or {}
    # After its first line, Ray's message is the end of the log.
    message = (job["message"] or "").partition("\n")[0].partition(", last available logs")[0]
    if not job["submission_id"] and state == "succeeded":
        state, message = "stopped", "its driver has ended, and Ray does not record how"
    if state == "pending":
        message = "waiting for Ray to place it, or to set up its runtime env"
    if state == "failed" and not job["driver_node_id"] and "`ray.kill`" in job["message"]:
        state, message = "stopped", "it was stopped before it had started"
    agent = (job["driver_agent_http_address"] or "").rpartition("/")[2].rpartition(":")[0]
    address = agent or driver.get("node_ip_address")
    code = job["driver_exit_code"] if state == "failed" else None
    return {
        "id": dashboard_api.id_of(job),
        "launcher": "ray",
        "started_by": "ray" if job["submission_id"] else "shell",
        "ray_id": job["job_id"],
        "pid": int(driver["pid"]) if driver.get("pid") else None,
        "command": _words(job["entrypoint"]),
        "state": state,
        "message": message if state not in ("running", "succeeded") else "",
        "submitted": (job["start_time"] or 0) / 1000,
        "ended": job["end_time"] / 1000 if job["end_time"] else None,
        "exit_status": (code if code > 0 else 128 - code) if code else EXIT_STATUS.get(state),
        "hosts": [hosts.get(address, head)] if address else [],
    }


def _words(entrypoint: str) -> list[str]:
    with ignoring(ValueError, because="it is then shown as it is"):
        return shlex.split(entrypoint)
    return [entrypoint]
