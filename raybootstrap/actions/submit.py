"""`submit`: ready the hosts, and hand the job to Ray."""

import base64
import secrets
import time
from collections.abc import Iterator
from typing import Any

from raybootstrap.actions import running
from raybootstrap.checks import variables
from raybootstrap.core.findings import Finding, merged, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.model.catalogue import overridden
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.facts import Nic
from raybootstrap.model.jobs import Job, JobRequest
from raybootstrap.model.plan import Member
from raybootstrap.model.results import JobResult
from raybootstrap.onhost.system.files import JOB_PREFIX
from raybootstrap.planning.placement import Placement, left_after_exclusion, place
from raybootstrap.transport.fleet import CALL_SECONDS, Fleet

SLOWEST_UPLOAD_BYTES_A_SECOND = 100_000


def submit(fleet: Fleet, request: JobRequest, emit: Emit) -> JobResult:
    fleet.connect_early(request.hosts)
    archive = b""
    if request.working_dir:
        from raybootstrap.actions.shipping import pack

        archive = pack(request.working_dir)
    result = launch(fleet, request, running.look(fleet), archive, new_id(JOB_PREFIX))
    for finding in result.findings:
        emit(finding)
    folders: dict[str, list[str]] = {}
    for name, folder in result.details.folders.items():
        folders.setdefault(folder, []).append(name)
    emit(Note(f"Submitted {result.job}."))
    for folder, names in folders.items():
        emit(Note(f"Its folder on {fold(names)}: {folder}"))
    return result


def new_id(prefix: str) -> str:
    return f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def launch(fleet: Fleet, request: JobRequest, cluster: running.Running, archive: bytes, job: str) -> JobResult:
    is_driver = request.launcher == "ray"
    usable = left_after_exclusion(request, cluster.members)
    placement = Placement([], 0) if is_driver else place(request, cluster.members, cluster.alive)
    wanted = cluster.alive if is_driver else {slot.host for slot in placement.slots}
    members = [member for member in cluster.members if member.name in wanted]
    staged = _stage(fleet, job, request, members, archive)
    spec = {
        **request.model_dump(exclude={"env", "working_dir", "hosts"}),
        "id": job,
        "slots": [slot.model_dump() for slot in placement.slots],
        "nodes": placement.nodes,
        "folders": {member.name: staged[member.name]["folder"] for member in members},
    }
    details = Job.model_validate(fleet.ask_head("jobs.job_store.submit", spec=spec))
    findings = [finding for member in members for finding in _warnings(request, member, staged, len(members))]
    if is_driver and (dead := [member.name for member in usable if member.name not in cluster.alive]):
        message = "It is not alive in Ray, so the job can't use it."
        findings.append(warning("host-not-joined", dead, message, "Run `raybootstrap up`."))
    return JobResult(job=job, details=details, findings=merged(overridden(findings, fleet.inventory.ignore)))


def _stage(fleet: Fleet, job: str, request: JobRequest, members: list[Member], archive: bytes) -> dict[str, Any]:
    """The files cross this machine's link once: the other hosts fetch them from the head."""
    head, subnets = fleet.inventory.head, {one.name: one.subnet for one in members if one.name not in request.exclude}
    others = [member.name for member in members if member.name != head]
    patience = CALL_SECONDS + len(archive) / SLOWEST_UPLOAD_BYTES_A_SECOND
    common = {"job": job, "env": request.env, "is_driver": request.launcher == "ray", "cwd": request.cwd}

    def stage(name: str, **more: Any) -> Any:
        return fleet.call(name, "jobs.staging.stage", patience, **common, subnets=subnets, **more)

    if not archive:
        return fleet.each([head, *others], stage).or_raise()
    on_head = stage(head, archive=base64.b64encode(archive).decode(), share=bool(others))
    return {head: on_head, **fleet.each(others, lambda name: stage(name, source=on_head["source"])).or_raise()}


def _warnings(request: JobRequest, member: Member, staged: dict[str, Any], count: int) -> Iterator[Finding]:
    seen = staged[member.name]
    origins = {name: (value, "the inventory or the host's own settings") for name, value in seen["env"].items()}
    yield from variables.harmful(member.name, origins | {k: (v, "--env") for k, v in request.env.items()})
    if count > 1:
        nics = [Nic.model_validate(nic) for nic in seen["nics"]]
        yield from variables.interface_overrides(member.name, seen["env"], nics, member.interface)
