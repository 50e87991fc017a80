"""For `up`: readies every host for the jobs that recover, and gives a controller to those that have none."""

from collections.abc import Mapping

from raybootstrap.core.findings import Failure, Finding, warning
from raybootstrap.core.jobs.records import JobCopy, age_of
from raybootstrap.model.events import Emit, Note
from raybootstrap.onhost.jobs import job_inputs, resumption
from raybootstrap.onhost.jobs.resumption import Held
from raybootstrap.transport.fleet import Fleet


def resume_jobs(fleet: Fleet, emit: Emit) -> list[Finding]:
    listed = fleet.call_each(fleet.hosts, resumption.not_ended)
    jobs = sorted({job for own in listed.values.values() for job in own})
    asked = fleet.call_each(listed.values, resumption.held, jobs=jobs)
    troubles, by_job = [*listed.findings, *asked.findings], dict[str, dict[str, Held]]()
    for host, own in asked.values.items():
        for one in own:
            by_job.setdefault(one["copy"]["spec"]["id"], {})[host] = one
    newest = {job: _newest(held) for job, held in by_job.items()}
    for job, copy in sorted(newest.items(), key=lambda pair: pair[1]["spec"]["submitted"]):
        behind = [host for host, one in by_job[job].items() if age_of(one["copy"]["state"]) < age_of(copy["state"])]
        troubles += fleet.call_each(behind, resumption.keep, copy=copy).findings
        if copy["state"]["exit_status"] is None:
            troubles += _stage(fleet, copy, by_job[job], [*asked.values])
            try:
                if fleet.ask_head(resumption.resume, job=job):
                    emit(Note(f"Resumed {job}."))
            except Failure as failure:
                troubles += failure.findings
    return [
        warning("job-not-resumed", one.hosts, f"A job that recovers can't use it. {one.message}", one.remedy)
        for one in troubles
    ]


def _newest(held: Mapping[str, Held]) -> JobCopy:
    return max((one["copy"] for one in held.values()), key=lambda copy: age_of(copy["state"]))


def _stage(fleet: Fleet, copy: JobCopy, held: Mapping[str, Held], hosts: list[str]) -> list[Finding]:
    due = [host for host in hosts if host not in held or not held[host]["is_staged"]]
    holders = {what["kind"]: (host, what) for host, one in held.items() for what in one["inputs"]}

    def restage(host: str) -> None:
        own = held[host]["inputs"] if host in held else []
        sources = [
            fleet.call(holder, job_inputs.offer, what=what) for holder, what in holders.values() if what not in own
        ]
        fleet.call(host, resumption.restage, copy=copy, sources=sources)

    return fleet.each(due, restage).findings
