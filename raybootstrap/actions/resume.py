"""For `up`: readies every host for the jobs that recover, and gives a controller to those that have none."""

from collections.abc import Mapping

from raybootstrap.core.findings import Failure, Finding, warning
from raybootstrap.core.jobs.records import JobCopy, age_of
from raybootstrap.model.events import Emit, Note
from raybootstrap.onhost.jobs import resumption
from raybootstrap.onhost.jobs.resumption import Held
from raybootstrap.transport.fleet import Fleet


def resume_jobs(fleet: Fleet, emit: Emit) -> list[Finding]:
    asked = fleet.call_each(fleet.hosts, resumption.held)
    troubles, by_job = asked.findings, dict[str, dict[str, Held]]()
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
    lacking = {host for host in due if host not in held or not held[host]["has_files"]}
    having = [host for host, one in held.items() if one["has_files"]]
    try:
        source = fleet.call(having[0], resumption.offer_files, job=copy["spec"]["id"]) if lacking and having else None
    except Failure as failure:
        return list(failure.findings)

    def restage(host: str) -> None:
        fleet.call(host, resumption.restage, copy=copy, source=source if host in lacking else None)

    return fleet.each(due, restage).findings
