"""Joins each command to its action."""

import os
import shlex
from pathlib import Path

from raybootstrap.actions import check, jobs
from raybootstrap.actions import down as down_action
from raybootstrap.actions import fetch as fetch_action
from raybootstrap.actions import plan as plan_action
from raybootstrap.actions import status as status_action
from raybootstrap.actions import submit as submit_action
from raybootstrap.actions import up as up_action
from raybootstrap.cli import requests
from raybootstrap.cli.invocation import Interrupted, Invocation
from raybootstrap.cli.options import Deadlines, JobOptions
from raybootstrap.model import results
from raybootstrap.model.events import Event, Note, Output
from raybootstrap.model.findings import Failure, bad_usage, error
from raybootstrap.model.jobs import JobRequest, LogLine
from raybootstrap.model.results import Result
from raybootstrap.sources import last_used
from raybootstrap.sources.variables import collect_variables


def hosts(run: Invocation) -> Result:
    addresses = tuple(results.Address.model_validate(dict(host)) for host in run.inventory.hosts)
    return results.HostsResult(head=run.inventory.head, hosts=addresses)


def plan(run: Invocation) -> Result:
    return plan_action.plan(run.fleet, run.emit)


def up(
    run: Invocation, deadlines: Deadlines | None, force: bool, options: JobOptions, command: list[str], detach: bool
) -> Result:
    if not command and (options != JobOptions() or detach):
        raise bad_usage("Options for a job were given, but no command.", "Put it last, after `--`.")
    request = requests.job_request(options, command) if command else None

    def emit(event: Event) -> None:
        # From the moment that something may be started, a bare `down` must find it.
        if isinstance(event, results.PlanResult) and not event.exit_status:
            last_used.remember(run.path)
        run.emit(event)

    result = up_action.up(run.fleet, emit, requests.check_options(deadlines) if deadlines else None, force)
    if not request or result.exit_status:
        return result
    run.screen.show(result)
    try:
        job = _run_job(run, request, detach)
    except Failure as failure:
        raise type(failure)(*result.findings, *failure.findings) from None
    return job.model_copy(update={"earlier": result, "findings": (*result.findings, *job.findings)})


def check_nccl(
    run: Invocation, deadlines: Deadlines, hosts: str | None, env: list[str] | None, max_bytes: int, budget: float
) -> Result:
    variables = collect_variables([], env or [], os.environ)
    options = requests.check_options(deadlines)
    options = options._replace(hosts=requests.host_names(hosts), env=variables, max_bytes=max_bytes, budget=budget)
    return check.check(run.fleet, options, run.emit)


def submit(run: Invocation, options: JobOptions, command: list[str], detach: bool) -> Result:
    return _run_job(run, requests.job_request(options, command), detach)


def list_jobs(run: Invocation) -> Result:
    return jobs.list_jobs(run.fleet)


def logs(run: Invocation, job: str | None, follow: bool, rank: int | None) -> Result:
    kept: list[LogLine] = []

    def receive(lines: list[LogLine]) -> None:
        wanted = [line for line in lines if rank in (None, line.rank)]
        if run.common.json:
            kept.extend(wanted)
        else:
            run.emit(Output(wanted))

    details = jobs.read_log(run.fleet, jobs.find(run.fleet, job).id, receive, follow)
    if details.state == "lost":
        run.emit(Note(f"{details.id} is lost: {details.message}"))
    return results.JobResult(job=details.id, details=details, lines=tuple(kept))


def stop(run: Invocation, job: str | None, grace: float) -> Result:
    result = jobs.stop(run.fleet, jobs.find(run.fleet, job), grace, run.emit)
    state = result.details.state
    run.emit(Note(f"{result.job} is stopped." if state == "stopped" else f"{result.job} had ended: {state}."))
    return result


def fetch(run: Invocation, job: str, path: str, destination: Path, force: bool) -> Result:
    return fetch_action.fetch(run.fleet, jobs.find(run.fleet, job), path, destination, force)


def status(run: Invocation) -> Result:
    return status_action.status(run.fleet)


def down(run: Invocation, force: bool) -> Result:
    return down_action.down(run.fleet, run.emit, force)


def _run_job(run: Invocation, request: JobRequest, detach: bool) -> results.JobResult:
    submitted = submit_action.submit(run.fleet, request, run.emit)
    inventory = f" -i {shlex.quote(str(run.common.inventory))}" if run.common.inventory else ""
    job = f"{submitted.job}{inventory}"
    advice = f"Follow it: raybootstrap logs -f {job}\n  Stop it: raybootstrap stop {job}"
    if detach:
        if not run.common.json:
            print(submitted.job)
        run.emit(Note(f"  {advice}"))
        return submitted
    try:
        return jobs.attach(run.fleet, submitted, run.emit)
    except KeyboardInterrupt:
        raise Interrupted(error("interrupted", [], f"Detached. {submitted.job} is still running.", advice)) from None
