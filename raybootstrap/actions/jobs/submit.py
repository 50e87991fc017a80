"""`submit`: stages a job on its hosts, and hands it to the head service."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import fields, replace

from raybootstrap.actions import running
from raybootstrap.actions.jobs import job_control, ray_jobs
from raybootstrap.actions.jobs.job_uploader import EarlierJob, JobUploader
from raybootstrap.actions.lifecycle import services
from raybootstrap.checks import ray_killers, variables
from raybootstrap.core import codec
from raybootstrap.core.findings import Failure, Finding, has_errors, info, merged, overridden, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.folders import owner_of
from raybootstrap.core.jobs.placement import namesakes
from raybootstrap.core.jobs.records import JobOptions, JobSpec, SlotRecord
from raybootstrap.core.names import JOB_PREFIX
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Folder, Nic
from raybootstrap.model.jobs import Job, JobRequest
from raybootstrap.model.plan import Member
from raybootstrap.model.results import JobResult
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.jobs import artifacts, job_inputs, staging, submission
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.planning.job_hosts import on_hosts_of
from raybootstrap.planning.placement import Placement, around_cordons, left_after_exclusion, place, with_spares
from raybootstrap.planning.storage import shared_among
from raybootstrap.transport.fleet import Fleet


def submit(
    fleet: Fleet, request: JobRequest, emit: Emit, earlier: EarlierJob | None = None, prefix: str = JOB_PREFIX
) -> JobResult:
    fleet.connect_early(request.hosts)
    if prefix == JOB_PREFIX:
        request = request.model_copy(update={"notify": request.notify or fleet.inventory.notify})
    uploader = JobUploader(fleet, request, emit, earlier)
    if prefix == JOB_PREFIX and not earlier:
        kills = list(ray_killers.findings(request.command, request.working_dir))
        if has_errors(overridden(kills, fleet.inventory.ignore)):
            raise Failure(*kills)
        uploader.findings += kills
    if request.after:
        request = request.model_copy(update={"after": ray_jobs.find_ours(fleet, request.after).id})
    cluster = running.describe(fleet)
    services.replace_older(fleet, cluster.head, cluster.alive, emit)
    request = _restrict_to_hosts_with_its_files(fleet, request, cluster)
    result = launch(fleet, request, cluster, new_id(prefix), uploader)
    for finding in result.findings:
        emit(finding)
    folders = result.details.folders
    # Homes may differ, and the folder is the same from each.
    place = request.cwd or f"~/.raybootstrap/clusters/{fleet.inventory.name}/jobs/{result.job}/work"
    if len(set(folders.values())) == 1:
        place = next(iter(folders.values()))
    emit(Note(f"Submitted {result.job}."))
    emit(Note(f"Its folder on {fold(folders)}: {place}"))
    return result


def _restrict_to_hosts_with_its_files(fleet: Fleet, request: JobRequest, cluster: running.RunningCluster) -> JobRequest:
    """If `--cwd` is another job's folder, restricts the request to the hosts that have that folder's files."""
    owner = owner_of(fleet.inventory.name, request.cwd)
    if not owner or request.hosts or request.is_driver:
        return request
    views = fleet.ask_head(artifacts.jobs_in_folder, job=owner, first=owner)
    # The files are where the job to wait for leaves them, or else the last one that ran there.
    awaited = [view for view in views if view["id"] == request.after]
    if not (candidates := awaited or [view for view in views if view["hosts"]] or views):
        return request
    members = [member.name for member in cluster.members]
    return on_hosts_of(request, Job.model_validate(candidates[-1]), candidates[-1]["nodes"], members)


def new_id(prefix: str) -> str:
    return f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def launch(
    fleet: Fleet, request: JobRequest, cluster: running.RunningCluster, job: str, uploader: JobUploader | None = None
) -> JobResult:
    """Places a job, stages it on its hosts, and submits it to the head service."""
    is_driver = request.is_driver
    usable = left_after_exclusion(request, cluster.members)
    narrowed, findings = around_cordons(request, cluster.members, {} if request.tests_cordoned else cluster.cordons)
    placement = Placement([], 0) if is_driver else place(narrowed, cluster.members, cluster.alive)
    findings += uploader.findings if uploader else []
    # Any host may become the head of a job that recovers, or keep copies of checkpoints.
    is_everywhere = is_driver or request.is_restored
    wanted = cluster.alive if is_everywhere else {slot["host"] for slot in placement.slots}
    members = [member for member in cluster.members if member.name in wanted]
    with_its_spares = _and_spares(request, cluster, placement.slots)
    eligible = {slot["host"] for slot in with_its_spares} or wanted.difference(request.exclude)
    subnets = {member.name: member.subnet for member in cluster.members if member.name in eligible}
    outcomes = _stage(fleet, job, request, members, subnets, uploader)
    # Ray takes minutes to notice that a host is lost, and the job may fit on the others.
    silent = {host for host, failure in outcomes.failures.items() if failure.has("host-unreachable")}
    slots = [slot for slot in placement.slots if slot["host"] not in silent]
    passed_over = eligible & silent if not is_driver and len(slots) >= placement.nodes else set()
    if outcomes.failures.keys() & {*(eligible - passed_over), fleet.inventory.head}:
        raise Failure(*outcomes.findings)
    staged, members = outcomes.values, [member for member in members if member.name in outcomes.values]
    findings += (_without_a_host(cause, passed_over) for cause in outcomes.findings)
    hostnames = {member.name: staged[member.name]["hostname"] for member in members if member.name in eligible}
    if request.launcher == "mpi" and placement.nodes > 1:
        shared = overridden(namesakes(hostnames, "error"), fleet.inventory.ignore)
        if has_errors(shared):
            raise Failure(*shared)
    spec = replace(
        _spec_of(job, request, uploader),
        slots=_and_spares(request, cluster, slots),
        nodes=placement.nodes,
        folders={member.name: staged[member.name]["folder"] for member in members},
    )
    details = Job.model_validate(fleet.ask_head(submission.submit, spec=codec.encode(spec)))
    findings += [
        warning("not-recorded", [], f"{job}: {text}.", "See `raybootstrap status`.") for text in details.warnings
    ]
    findings += [
        finding for member in members for finding in _environment_warnings(request, member, staged, len(members))
    ]
    if request.may_restart and spec.borrows_its_folder and placement.nodes > 1:
        findings += _note_if_cwd_is_local(fleet, [member.name for member in members if member.name in eligible])
    if is_driver and (
        dead := [member.name for member in usable if member.name not in {*cluster.alive, *cluster.cordons}]
    ):
        message = "It is not alive in Ray, so the job can't use it."
        findings.append(warning("host-not-joined", dead, message, "Run `raybootstrap up`."))
    return JobResult(job=job, details=details, findings=merged(overridden(findings, fleet.inventory.ignore)))


def _and_spares(request: JobRequest, cluster: running.RunningCluster, slots: list[SlotRecord]) -> list[SlotRecord]:
    return with_spares(request, cluster.members, slots) if request.recover and not request.is_driver else slots


def _without_a_host(cause: Finding, passed_over: set[str]) -> Finding:
    if passed_over.intersection(cause.hosts):
        return warning("host-unreachable", cause.hosts, f"The job starts without it. {cause.message}", cause.remedy)
    return warning("not-recorded", cause.hosts, f"It can keep no copies for the job. {cause.message}", cause.remedy)


def _spec_of(job: str, request: JobRequest, uploader: JobUploader | None) -> JobSpec:
    """Makes the job's spec, as far as it is known before the job is placed."""
    return JobSpec(
        **{field.name: getattr(request, field.name) for field in fields(JobOptions)},
        id=job,
        owner=job_control.current_user(),
        packages=uploader.packages if uploader else None,
        request={**request.model_dump(mode="json"), "env": dict.fromkeys(request.env, "")},
    )


def _stage(
    fleet: Fleet,
    job: str,
    request: JobRequest,
    members: list[Member],
    subnets: dict[str, str],
    uploader: JobUploader | None,
) -> Outcomes[staging.StageResult]:
    """Stages the job on each member. Files are uploaded only to the head, and the others fetch them from there."""
    head = fleet.inventory.head
    others = [member.name for member in members if member.name != head]
    inputs = (
        uploader.bring_to_head(job, [member.name for member in members if member.name in subnets]) if uploader else []
    )
    sources = [fleet.ask_head(job_inputs.offer, what=job_input) for job_input in inputs if others]
    recipe = staging.recipe_of(_spec_of(job, request, uploader), request.env, subnets, sources)
    return fleet.call_each([head, *others], staging.stage, recipe=recipe)


def _note_if_cwd_is_local(fleet: Fleet, hosts: list[str]) -> Iterator[Finding]:
    """Yields a note that the whole `--cwd` counts as checkpoints, unless the hosts share a filesystem."""
    mounts = fleet.call_each(hosts, storage.mounted)
    views = {
        host: (answer["boot_id"], [*map(Folder.model_validate, answer["folders"])])
        for host, answer in mounts.values.items()
    }
    if not mounts.failures and not shared_among(views):
        message = "This job may restart, and all that changes in its --cwd while it runs is taken for its checkpoints."
        yield info("checkpoints-local", [], message, "If you write there too, pass --checkpoints PATH.")


def _environment_warnings(
    request: JobRequest, member: Member, staged: dict[str, staging.StageResult], host_count: int
) -> Iterator[Finding]:
    """Yields warnings about the job's variables on a host, such as one that selects the wrong interface."""
    result = staged[member.name]
    origins = {name: (value, "the inventory or the host's own settings") for name, value in result["env"].items()}
    yield from variables.harmful(member.name, origins | {k: (v, "--env") for k, v in request.env.items()})
    if host_count > 1:
        nics = [Nic.model_validate(nic) for nic in result["nics"]]
        yield from variables.interface_overrides(member.name, result["env"], nics, member.interface)
