"""The jobs that only Ray knows of: those of `ray job submit`, and drivers that were started from a shell."""

from __future__ import annotations

import glob
import os
import shlex
import signal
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
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_text

# Listing jobs must not wait long for a dashboard that is stuck.
SECONDS = 5
READ_BYTES = 1 << 20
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
    held = holdings.by_ray_id(node, SECONDS) if any(ray_ids.values()) else {}
    return Survey(others=others, holdings={name: held[ray_id] for name, ray_id in ray_ids.items() if ray_id in held})


@operation()
def request_stop(session: Session, *, job: str) -> None:
    dashboard_api.request(node_state.require(session), "POST", f"/api/jobs/{quote(job, safe='')}/stop")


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
    """On the driver's host. A last line that is still being written is left for the next call."""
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
    agent = (job["driver_agent_http_address"] or "").rpartition("/")[2].rpartition(":")[0]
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
        "hosts": [hosts.get(agent or driver.get("node_ip_address", ""), head)],
    }


def _words(entrypoint: str) -> list[str]:
    with ignoring(ValueError, because="it is then shown as it is"):
        return shlex.split(entrypoint)
    return [entrypoint]
