"""The head's record of jobs. It is in the home, so it can be read after `down`."""

from __future__ import annotations

import itertools
import json
import shlex
import time
from pathlib import Path

from raybootstrap.onhost import job_files, node_state, processes, ray_api
from raybootstrap.onhost.files import cluster_dir, list_dir, read_record, write_record
from raybootstrap.onhost.session import Json, Refusal, Session

CHUNK_BYTES = 1 << 20
# Ray is asked about a job only if its runner has not shown up by then.
QUIET_START_SECONDS = 5


def submit(session: Session, spec: Json) -> Json:
    node, job = node_state.require(session), spec["id"]
    folder = job_files.job_dir(session.cluster, job)
    write_record(folder / "job.json", {**spec, "submitted": time.time(), "instance": node["instance"]})
    runner = shlex.join([node["python"], job_files.staged(node, job)["code"], "runner", job])
    body = {"entrypoint": f"exec {runner}", "submission_id": job, "metadata": {"launcher": spec["launcher"]}}
    try:
        ray_api.request(node, "POST", "/api/jobs/", body)
    except Refusal as refusal:
        write_record(folder / "state.json", {"state": "failed", "exit_status": 1, "message": str(refusal)})
        raise
    return _describe(session, job)


def list_jobs(session: Session) -> list[Json]:
    """Oldest first."""
    return [_describe(session, job) for job in _ids(session)]


def find(session: Session, job: str | None) -> Json | None:
    """The newest job that a user submitted, if none is named."""
    if job:
        return _describe(session, job) if job in list_dir(cluster_dir(session.cluster) / "jobs") else None
    newest = next((job for job in reversed(_ids(session)) if not job.startswith("check-")), None)
    return _describe(session, newest) if newest else None


def read_log(session: Session, job: str, offset: int, seconds: float) -> Json:
    """Waits that long for news. `complete` is set once the job has ended and all is read."""
    path, deadline = job_files.job_dir(session.cluster, job) / "log.jsonl", time.monotonic() + seconds
    while True:
        before = _changed_at(path.parent)
        # Looked at first: a job that had ended by now has written its whole log.
        description = _describe(session, job)
        lines = _whole_lines(path, offset)
        ended = description.get("exit_status") is not None
        if lines or ended or time.monotonic() > deadline:
            records = [json.loads(line) for line in lines]
            size = sum(map(len, lines))
            progress = {"offset": offset + size, "more": size >= CHUNK_BYTES, "complete": ended and size < CHUNK_BYTES}
            return {"records": records, "job": description, **progress}
        # The head may be training too, so only this much is done between one full look and the next.
        for _ in range(10):
            time.sleep(0.1)
            if _changed_at(path.parent) != before:
                break


def request_stop(session: Session, job: str, grace: float, reason: str) -> None:
    write_record(job_files.job_dir(session.cluster, job) / "stop.json", {"grace": grace, "reason": reason})


def _changed_at(folder: Path) -> tuple[int, int]:
    """The folder's own time moves whenever the state is replaced."""
    log = folder / "log.jsonl"
    return folder.stat().st_mtime_ns, log.stat().st_size if log.exists() else 0


def _ids(session: Session) -> list[str]:
    folder = cluster_dir(session.cluster) / "jobs"
    specs = filter(None, (read_record(folder / name / "job.json") for name in list_dir(folder)))
    return [spec["id"] for spec in sorted(specs, key=lambda spec: spec["submitted"])]


def _describe(session: Session, job: str) -> Json:
    folder = job_files.job_dir(session.cluster, job)
    spec, state = read_record(folder / "job.json"), read_record(folder / "state.json")
    if not spec:
        raise Refusal(f"job {job} was never accepted")
    if not state or state.get("exit_status") is None:
        cause = _why_lost(session, spec, state)
        # Read again, in case it ended by itself just now.
        state = read_record(folder / "state.json") or {"state": "pending"}
        if cause and state.get("exit_status") is None:
            state = {**state, "state": "lost", "exit_status": 1, "message": cause}
    return {**spec, **state}


def _why_lost(session: Session, spec: Json, state: Json | None) -> str | None:
    node = node_state.find(session)
    if not node or node["instance"] != spec["instance"] or not node_state.keeper(node):
        return "Ray stopped on the head before the job ended"
    if state and processes.recognise(state["runner"]):
        return None
    if not state and time.time() - spec["submitted"] < QUIET_START_SECONDS:
        return None
    try:
        known = ray_api.request(node, "GET", f"/api/jobs/{spec['id']}", seconds=5)
    except Refusal as refusal:
        known = {"status": "UNKNOWN", "message": str(refusal)}
    if state or known["status"] not in ("PENDING", "RUNNING", "UNKNOWN"):
        return f"the job's runner on the head ended early. Ray says: {known['message'][-1500:]}"
    if time.time() - spec["submitted"] > spec["start_seconds"]:
        return f"Ray did not start the job within {spec['start_seconds']:.0f} s. Ray says: {known['message']}"
    return None


def _whole_lines(path: Path, offset: int) -> list[bytes]:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            # What follows a line that was still being written is the rest of that line.
            return list(itertools.takewhile(lambda line: line.endswith(b"\n"), file.readlines(CHUNK_BYTES)))
    except FileNotFoundError:
        return []
