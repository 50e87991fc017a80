"""The head's record of jobs. It is in the home, so it can be read after `down`."""

from __future__ import annotations

import json
import shlex
import subprocess
import time
from pathlib import Path

from raybootstrap.onhost.jobs import job_files, log_segments
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Json, Refusal, Session
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import CHECK_PREFIX, cluster_dir, list_dir, read_record, read_text, write_record

# Longer than Ray may take to accept a job, after which its runner is started.
ACCEPT_SECONDS = dashboard_api.SECONDS + 10
OVERVIEW_SECONDS = 8


def submit(session: Session, spec: Json) -> Json:
    node, job = node_state.require(session), spec["id"]
    folder = job_files.job_dir(session.cluster, job)
    write_record(folder / "job.json", {**spec, "submitted": time.time(), "instance": node["instance"]})
    code = Path(job_files.staged(node, job)["code"])
    entrypoint = shlex.join(code_cache.light_command("jobs_entrypoint", job, code=code))
    body = {"entrypoint": f"exec {entrypoint}", "submission_id": job, "metadata": {"launcher": spec["launcher"]}}
    try:
        dashboard_api.request(node, "POST", "/api/jobs/", body)
        _start_runner(node, job, code)
    except (Refusal, OSError) as problem:
        write_record(folder / "state.json", {"state": "failed", "exit_status": 1, "message": str(problem)})
        raise
    ended = (one["id"] for one in list_jobs(session) if one.get("exit_status") is not None)
    log_segments.prune([job_files.job_dir(session.cluster, one) for one in ended])
    return describe(session, job)


def _start_runner(node: Json, job: str, code: Path) -> None:
    """At once, while Ray takes seconds to start the entry point. The metadata makes what it does part of that job."""
    config = {"runtime_env": {}, "metadata": {"job_submission_id": job, "job_name": job}}
    private = job_files.private_dir(node, job)
    with open(private / "runner.log", "wb") as log:
        runner = subprocess.Popen(
            [node["python"], str(code), "controller", job],
            env={**node_state.environment(node), "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )
    write_record(private / "runner.json", processes.identity(runner.pid))


def list_jobs(session: Session) -> list[Json]:
    """Oldest first."""
    return [describe(session, job) for job in _ids(session)]


def overview(session: Session) -> Json | None:
    """On a head: the hosts that Ray has, None if it does not say; and all its jobs, whoever submitted them."""
    node = node_state.find(session)
    if not node or not node["is_head"] or not node_state.keeper(node):
        return None
    ours = list_jobs(session)
    jobs = [
        {"id": one["id"], "hosts": None if one["launcher"] == "ray" else one.get("hosts") or list(one["folders"])}
        for one in ours
        # A check is nobody's work, and may be what an interrupted `up` has left.
        if one.get("exit_status") is None and not one["id"].startswith(CHECK_PREFIX)
    ]
    try:
        alive = [one["name"] for one in dashboard_api.alive_nodes(session, OVERVIEW_SECONDS)]
        others = dashboard_api.running_jobs(node, OVERVIEW_SECONDS)
    except Refusal:
        return {"alive": None, "jobs": jobs}
    known = {one["id"] for one in ours}
    return {"alive": alive, "jobs": jobs + [{"id": one, "is_ours": False} for one in others if one not in known]}


def find(session: Session, job: str | None) -> Json | None:
    """The newest job that a user submitted, if none is named."""
    if job:
        return describe(session, job) if job in list_dir(cluster_dir(session.cluster) / "jobs") else None
    newest = next((job for job in reversed(_ids(session)) if not job.startswith(CHECK_PREFIX)), None)
    return describe(session, newest) if newest else None


def read_log(session: Session, job: str, offset: int, seconds: float) -> Json:
    """Waits that long for news. `complete` is set once the job has ended and all is read."""
    folder, deadline = job_files.job_dir(session.cluster, job), time.monotonic() + seconds
    while True:
        before = _changed_at(folder)
        # Looked at first: a job that had ended by now has written its whole log.
        description = describe(session, job)
        records, after = log_segments.read(folder, offset)
        ended = description.get("exit_status") is not None
        if records or ended or time.monotonic() > deadline:
            more = bool(records) and after < (log_segments.end(folder) if ended else before[1])
            return {
                "records": records,
                "job": description,
                "offset": after,
                "more": more,
                "complete": ended and not more,
            }
        # The head may be training too, so only this much is done between one full look and the next.
        for _ in range(10):
            time.sleep(0.1)
            if _changed_at(folder) != before:
                break


def request_stop(session: Session, job: str, grace: float, reason: str) -> None:
    order = {"grace": grace, "reason": reason}
    try:
        write_record(job_files.job_dir(session.cluster, job) / "stop.json", order)
    except OSError:
        write_record(job_files.private_dir(node_state.require(session), job) / "stop.json", order)


def _changed_at(folder: Path) -> tuple[int, int]:
    """The folder's own time moves whenever the state is replaced."""
    return folder.stat().st_mtime_ns, log_segments.end(folder)


def _ids(session: Session) -> list[str]:
    folder = cluster_dir(session.cluster) / "jobs"
    specs = filter(None, (read_record(folder / name / "job.json") for name in list_dir(folder)))
    return [spec["id"] for spec in sorted(specs, key=lambda spec: spec["submitted"])]


def describe(session: Session, job: str) -> Json:
    folder = job_files.job_dir(session.cluster, job)
    spec, state = read_record(folder / "job.json"), _state(session, job)
    if not spec:
        raise Refusal(f"job {job} was never accepted")
    if not state or state.get("exit_status") is None:
        cause = _why_lost(session, spec)
        # Read again, in case it ended by itself just now.
        state = _state(session, job) or {"state": "pending"}
        if cause and state.get("exit_status") is None:
            state = {**state, "state": "lost", "exit_status": 1, "message": cause}
    return {**spec, **state}


def _state(session: Session, job: str) -> Json | None:
    state = read_record(job_files.job_dir(session.cluster, job) / "state.json")
    node = None if state and state.get("exit_status") is not None else node_state.find(session)
    # Written only while the home is full.
    spare = node and read_record(job_files.private_dir(node, job) / "state.json")
    return max(filter(None, [state, spare]), key=lambda one: one.get("at", 0), default=None)


def _why_lost(session: Session, spec: Json) -> str | None:
    node = node_state.find(session)
    if not node or node["instance"] != spec["instance"] or not node_state.keeper(node):
        return "Ray stopped on the head before the job ended"
    private = job_files.private_dir(node, spec["id"])
    runner = read_record(private / "runner.json")
    if not runner:
        return "its submission was cut short" if time.time() - spec["submitted"] > ACCEPT_SECONDS else None
    if processes.recognise(runner):
        return None
    return f"the job's runner on the head ended early. {read_text(private / 'runner.log')[-1500:]}".strip()
