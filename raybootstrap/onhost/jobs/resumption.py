"""Gives a job that recovers a new controller, on the same head or on another."""

from __future__ import annotations

import fcntl
import time
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobCopy, age_of
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost.jobs import admission, job_copies, job_files, job_index, job_inputs, log_segments, staging
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_record, write_record


class Held(TypedDict):
    copy: JobCopy
    # Whether this host's Ray node can run it.
    is_staged: bool
    inputs: list[job_inputs.Input]


@operation()
def not_ended(session: Session) -> list[str]:
    return job_copies.live_ids(session.cluster, session.host)


@operation()
def held(session: Session, *, jobs: list[str]) -> list[Held]:
    node = node_state.find(session)
    return [
        Held(
            copy=copy,
            is_staged=bool(node and (job_files.private_dir(node, job) / "staged.json").exists()),
            inputs=[
                one for one in job_inputs.of_job(job, copy["spec"]["packages"]) if job_inputs.has(session, what=one)
            ],
        )
        for job in jobs
        if (copy := job_copies.read(session.cluster, session.host, job))
    ]


@operation()
def keep(session: Session, *, copy: JobCopy) -> None:
    """A host that was once its head learns what has become of it."""
    job_copies.write(session.cluster, session.host, copy)
    folder = job_files.job_dir(session.cluster, copy["spec"]["id"])
    with ignoring(Refusal, because="the copy is the one that counts"):
        own = job_files.read_state(folder)
        if own and age_of(own) < age_of(copy["state"]):
            write_record(folder / "state.json", copy["state"])


@operation(job_inputs.SECONDS, is_long=True)
def restage(session: Session, *, copy: JobCopy, sources: list[job_inputs.Source]) -> None:
    spec = copy["spec"]
    recipe = staging.Recipe(
        job=spec["id"],
        env=copy["env"],
        is_driver=spec["launcher"] == "ray",
        subnets=copy["subnets"],
        cwd=spec["cwd"],
        packages=spec["packages"],
        sources=sources,
        sync=True,
    )
    staging.stage(session, recipe=recipe)
    keep(session, copy=copy)


@operation()
def resume(session: Session, *, job: str) -> bool:
    """On the head, once the job is staged. Says whether it needed a controller."""
    return revive(node_state.require(session), job)


@operation()
def abandon(session: Session) -> None:
    """For `down`. A job that has no controller to stop it must not come back with the next `up`."""
    for copy in job_copies.live(session.cluster, session.host).values():
        state = copy["state"]
        if state["exit_status"] is None:
            state.update({"state": "stopped", "exit_status": 143, "ended": time.time(), "term": state["term"] + 1})
            state["message"] = "`down` was run"
        keep(session, copy=copy)


def revive(node: NodeRecord, job: str) -> bool:
    cluster, private = node["cluster"], job_files.private_dir(node, job)
    with open(private / "revive.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_in_line = job_files.place_in_line(node, job).exists()
        if is_in_line or processes.recognise(read_record(private / "runner.json", ProcessIdentity)):
            return False
        copy, folder = job_copies.read(cluster, node["name"], job), job_files.job_dir(cluster, job)
        if not copy or copy["state"]["exit_status"] is not None:
            return False
        spec, state = copy["spec"], copy["state"]
        state["term"], spec["instance"] = state["term"] + 1, node["instance"]
        if not log_segments.end(folder):
            state["log_term"] = state["term"]
            JobLog(folder, private).note(f"resumed on a new head, {node['name']}; any earlier lines are on the old one")
        write_record(folder / "state.json", state)
        write_record(folder / "job.json", spec)
        has_run_here = (private / "runner.json").exists()
        if not has_run_here:
            job_index.add(cluster, spec)
        if has_run_here or state["attempts"]:
            admission.start(node, spec, is_resumed=True)
        else:
            admission.join_the_line(node, job)
        return True
