"""`diagnose`: explains why a job makes no progress."""

from raybootstrap.actions import running
from raybootstrap.actions.jobs import job_control
from raybootstrap.core.findings import error, info
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import Diagnosis
from raybootstrap.onhost.stacks import diagnosis
from raybootstrap.transport.fleet import Fleet


def diagnose(fleet: Fleet, job: Job, emit: Emit) -> Diagnosis:
    if job.exit_status is not None:
        ended = job_control.verdict(job) or [info("job-ended", [], f"{job.id} has succeeded.")]
        return Diagnosis(job=job.id, details=job, findings=tuple(ended))
    if job.state != "running":
        message = f"It is {job.message or 'waiting for Ray to start it'}."
        remedy = "`raybootstrap status` shows what holds the GPUs."
        waits = (error if job.state == "waiting" else info)("waiting-for-resources", [], message, remedy)
        return Diagnosis(job=job.id, details=job, findings=(waits,))
    fleet.connect_early(() if job.launcher == "ray" else job.hosts)
    cluster = running.describe(fleet)
    hosts = {*job.folders, *cluster.alive} if job.launcher == "ray" else job.hosts
    emit(Note(f"Reading the stacks of {job.id}", passing=True))
    addresses = {member.name: member.address for member in cluster.members if member.name in hosts}
    found = diagnosis.diagnose(fleet, job.id, job.launcher, job.exited, fleet.inventory.head, addresses, job.ray_number)
    return Diagnosis(job=job.id, details=job, findings=tuple(found.findings), stacks=found.stacks)
