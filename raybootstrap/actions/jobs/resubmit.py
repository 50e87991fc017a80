"""`resubmit`: submits a job again, with its original files and options."""

from collections.abc import Mapping, Sequence
from typing import Any

from raybootstrap.actions.jobs.job_uploader import EarlierJob
from raybootstrap.actions.jobs.submit import submit
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, bad_usage
from raybootstrap.core.names import CHECK_PREFIX, SHELL_PREFIX
from raybootstrap.model.events import Emit
from raybootstrap.model.jobs import Job, JobRequest
from raybootstrap.model.results import JobResult
from raybootstrap.onhost.jobs import job_inputs, submission
from raybootstrap.onhost.jobs.job_store import JobView
from raybootstrap.onhost.jobs.submission import Submitted
from raybootstrap.sources.arguments import changed_request
from raybootstrap.transport.fleet import Fleet


def resubmit(
    fleet: Fleet, job: Job, in_place: bool, args: Sequence[str], changes: Mapping[str, Any], emit: Emit
) -> JobResult:
    """`args` are added to its command, and `changes` are options that replace its own."""
    if job.id.startswith((CHECK_PREFIX, SHELL_PREFIX)) or not job.command:
        raise bad_usage(f"{job.id} is a check or a shell, or its record is damaged.", "Name another job.")
    if in_place and job.exit_status is None:
        raise bad_usage(f"{job.id} is still using its folder.", f"Run `raybootstrap stop {job.id}` first.")
    old = fleet.ask_head(submission.as_submitted, job=job.id)
    if _bring_inputs_to_head(fleet, job, old):
        old = fleet.ask_head(submission.as_submitted, job=job.id)
    request = _request(old["job"])
    variables = {**(old["env"] or {}), **changes.get("env", {})}
    if missing := [name for name in request.env if name not in variables]:
        remedy = f"Give them again: {' '.join(f'--env {name}' for name in missing)}"
        raise bad_usage(f"The variables of {job.id} were deleted when the cluster was stopped.", remedy)
    continues = (job.continues or job.id) if in_place else None
    request = changed_request(request.model_copy(update={"env": variables, "continues": continues}), args, changes)
    if in_place and not job.cwd and (moved := [key for key in ("hosts", "nodes", "launcher") if key in changes]):
        raise bad_usage(
            f"--in-place runs where the files of {job.id} are, so it takes no --{moved[0]}.", "Leave one out."
        )
    if in_place and not job.cwd:
        # Its files are on the hosts that it last ran on, so those come first.
        spares = [name for name in request.hosts or job.folders if name not in job.hosts]
        hosts = [] if job.launcher == "ray" else [*job.hosts, *spares]
        folder = f"~/.raybootstrap/clusters/{fleet.inventory.name}/jobs/{job.id}/work"
        usable = tuple(name for name in hosts if name in fleet.hosts and name in job.folders)
        place = {"cwd": folder, "working_dir": None, "hosts": usable, "nodes": old["job"]["nodes"] or None}
        request = request.model_copy(update=place)
    elif not job.cwd and not old["has_files"]:
        raise bad_usage(f"The files of {job.id} were not kept as they were submitted.", "Use --in-place, or `submit`.")
    keeps_packages = old["has_packages"] and not (changes.get("packages") or changes.get("requirements"))
    return submit(fleet, request, emit, EarlierJob(job.id, old["job"]["packages"] if keeps_packages else None))


def _bring_inputs_to_head(fleet: Fleet, job: Job, old: Submitted) -> bool:
    """Copies the job's files and packages to the head if it lacks them. Returns whether anything was copied.

    The head may have moved to a host that the job never used.
    """
    has = {"files": old["has_files"] or bool(job.cwd), "packages": old["has_packages"]}
    is_brought = False
    for job_input in job_inputs.of_job(job.id, old["job"]["packages"]):
        answers = {} if has[job_input["kind"]] else fleet.call_each(fleet.hosts, job_inputs.has, what=job_input).values
        for holder in (host for host, has_it in answers.items() if has_it):
            with ignoring(Failure, because="another host may be able to send it"):
                fleet.ask_head(job_inputs.take_from, source=fleet.call(holder, job_inputs.offer, what=job_input))
                is_brought = True
                break
    return is_brought


def _request(job: JobView) -> JobRequest:
    """Rebuilds the request with which a job was submitted.

    The oldest records store no request. They have the options, but not the names of the variables.
    """
    hosts = [slot["host"] for slot in job["slots"]]
    return JobRequest.model_validate(job["request"] or {**job, "hosts": hosts, "nodes": job["nodes"] or None})
