"""Joins each command to its action."""

import dataclasses
import os
import shlex
from pathlib import Path

from raybootstrap.actions import check, jobs, survey
from raybootstrap.actions import diagnose as diagnose_action
from raybootstrap.actions import down as down_action
from raybootstrap.actions import fetch as fetch_action
from raybootstrap.actions import plan as plan_action
from raybootstrap.actions import report as report_action
from raybootstrap.actions import status as status_action
from raybootstrap.actions import submit as submit_action
from raybootstrap.actions import up as up_action
from raybootstrap.cli import requests
from raybootstrap.cli.invocation import Interrupted, Invocation, ignoring
from raybootstrap.cli.options import Deadlines, Extent, JobOptions
from raybootstrap.model import results
from raybootstrap.model.catalogue import overridden
from raybootstrap.model.events import Event, Note, Output
from raybootstrap.model.findings import Failure, bad_usage, error, merged
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.jobs import JobRequest, LogLine
from raybootstrap.model.results import Result
from raybootstrap.sources import last_used, saved_facts
from raybootstrap.sources.writing import write_inventory
from raybootstrap.transport.fleet import Fleet


def hosts(run: Invocation) -> Result:
    return _listing(run.load(advise=True))


def init(run: Invocation, sources: list[str], output: Path) -> Result:
    result = _listing(write_inventory(sources, run.common.group, output))
    run.emit(Note(f"Wrote {output}. Next: raybootstrap plan {shlex.quote(str(output))}"))
    return result


def plan(run: Invocation, ignore: list[str] | None, save: Path | None, replay: Path | None) -> Result:
    if replay:
        observation = saved_facts.replay(replay)
        observation = observation._replace(inventory=ignoring(observation.inventory, ignore))
    else:
        observation = survey.observe(run.connect(advise=True, ignore=ignore), run.emit)
    if save:
        saved_facts.save(observation, save)
        run.emit(Note(f"Saved the facts in {save}."))
    return plan_action.decide(observation)


def up(
    run: Invocation,
    deadlines: Deadlines | None,
    force: bool,
    ignore: list[str] | None,
    options: JobOptions,
    command: list[str],
    detach: bool,
) -> Result:
    if not command and (options != JobOptions() or detach):
        raise bad_usage("Options for a job were given, but no command.", "Put it last, after `--`.")
    request = requests.job_request(options, command) if command else None

    def emit(event: Event) -> None:
        # From the moment that something may be started, a bare `down` must find it.
        if isinstance(event, results.PlanResult) and not event.exit_status:
            last_used.remember(*run.source)
        run.emit(event)

    fleet = run.connect(advise=True, ignore=ignore)
    result = up_action.up(fleet, emit, requests.check_options(deadlines) if deadlines else None, force)
    if not request or result.exit_status:
        return result
    run.screen.show(result)
    try:
        job = _run_job(run, fleet, request, detach)
    except Failure as failure:
        raise type(failure)(*result.findings, *failure.findings) from None
    return job.model_copy(update={"earlier": result, "findings": (*result.findings, *job.findings)})


def check_nccl(run: Invocation, deadlines: Deadlines, extent: Extent) -> Result:
    options = requests.check_options(deadlines, extent)
    return check.check(run.connect(), options, run.emit)


def submit(run: Invocation, options: JobOptions, command: list[str], detach: bool) -> Result:
    request = requests.job_request(options, command)
    return _run_job(run, run.connect(), request, detach)


def sagemaker(
    run: Invocation,
    options: JobOptions,
    deadlines: Deadlines | None,
    command: list[str],
    wait: float,
    port: int,
    ignore: list[str] | None,
) -> Result:
    from raybootstrap.actions.sagemaker import container

    def request() -> JobRequest:
        in_place = options if options.working_dir else dataclasses.replace(options, cwd=options.cwd or os.getcwd())
        return requests.job_request(in_place, command)

    quick_check = requests.check_options(deadlines) if deadlines else None
    return container.run(
        request, container.Options(quick_check, wait, port, lambda inventory: ignoring(inventory, ignore)), run.emit
    )


def list_jobs(run: Invocation) -> Result:
    return jobs.list_jobs(run.connect())


def logs(run: Invocation, job: str | None, follow: bool, rank: int | None) -> Result:
    kept: list[LogLine] = []

    def receive(lines: list[LogLine]) -> None:
        wanted = [line for line in lines if rank in (None, line.rank)]
        if run.common.json:
            kept.extend(wanted)
        else:
            run.emit(Output(wanted))

    fleet = run.connect()
    details = jobs.read_log(fleet, jobs.find(fleet, job).id, receive, follow)
    if details.state == "lost":
        run.emit(Note(f"{details.id} is lost: {details.message}"))
    return results.JobResult(job=details.id, details=details, lines=tuple(kept))


def stop(run: Invocation, job: str | None, grace: float) -> Result:
    fleet = run.connect()
    result = jobs.stop(fleet, jobs.find(fleet, job), grace, run.emit)
    state = result.details.state
    run.emit(Note(f"{result.job} is stopped." if state == "stopped" else f"{result.job} had ended: {state}."))
    return result


def diagnose(run: Invocation, job: str | None) -> Result:
    fleet = run.connect()
    return diagnose_action.diagnose(fleet, jobs.find(fleet, job), run.emit)


def report(run: Invocation, output: Path, fresh: bool | None, backend: results.Backend | None) -> Result:
    from raybootstrap.render.report import html

    if output.is_dir() or not output.parent.is_dir():
        raise bad_usage(f"--output: {output} can't be written.", "Name a file in a folder that exists.")
    result = report_action.gather(run.connect(advise=True), run.emit, fresh, backend)
    output.write_text(html(result), encoding="utf-8", errors="replace")
    return result.model_copy(update={"file": str(output)})


def fetch(run: Invocation, job: str, path: str, destination: Path, force: bool) -> Result:
    fleet = run.connect()
    return fetch_action.fetch(fleet, jobs.find(fleet, job), path, destination, force)


def status(run: Invocation) -> Result:
    return status_action.status(run.connect())


def down(run: Invocation, force: bool) -> Result:
    return down_action.down(run.connect(), run.emit, force)


def _listing(inventory: Inventory) -> Result:
    addresses = tuple(results.Address.model_validate(dict(host)) for host in inventory.hosts)
    return results.HostsResult(
        head=inventory.head, hosts=addresses, findings=merged(overridden(inventory.findings, inventory.ignore))
    )


def _run_job(run: Invocation, fleet: Fleet, request: JobRequest, detach: bool) -> results.JobResult:
    submitted = submit_action.submit(fleet, request, run.emit)
    inventory = f" -i {shlex.quote(str(run.common.inventory))}" if run.common.inventory else ""
    job = submitted.job + inventory + (f" --group {shlex.quote(run.common.group)}" if run.common.group else "")
    advice = f"Follow it: raybootstrap logs -f {job}\n  Stop it: raybootstrap stop {job}"
    if detach:
        if not run.common.json:
            print(submitted.job)
        run.emit(Note(f"  {advice}"))
        return submitted
    try:
        return jobs.attach(fleet, submitted, run.emit)
    except KeyboardInterrupt:
        raise Interrupted(error("interrupted", [], f"Detached. {submitted.job} is still running.", advice)) from None
