"""Decides which old jobs `clean` must keep for the sake of their outputs."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.findings import Finding, info, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.folders import owner_of
from raybootstrap.model.jobs import Job
from raybootstrap.onhost.jobs import job_store, unfetched
from raybootstrap.onhost.jobs.unfetched import JobPaths, Spare, Unfetched
from raybootstrap.planning.output_versions import runs_of
from raybootstrap.transport.fleet import Fleet


class Kept(NamedTuple):
    # Maps each job that stays to the reason.
    reasons: dict[str, str]
    findings: list[Finding]


def kept_jobs(fleet: Fleet, groups: Sequence[Sequence[str]], jobs: Collection[str], deletes_outputs: bool) -> Kept:
    """Finds which of `jobs` must stay, and why.

    `groups` are the hosts that answer, with those that share a home together.
    """
    kept = Kept({}, [])
    if not jobs:
        return kept
    views = {view["id"]: view for view in fleet.ask_head(job_store.list_jobs)}
    by_folder: dict[str, list[Job]] = {}
    for job in map(Job.model_validate, views.values()):
        for keeper in {owner_of(fleet.inventory.name, job.cwd) or job.id, job.continues or job.id}:
            by_folder.setdefault(keeper, []).append(job)
    users = {job: by_folder.get(job, []) for job in jobs}
    silent = fleet.hosts.keys() - {host for group in groups for host in group}
    for name in jobs:
        if absent := sorted(silent & _hosts(users[name])):
            kept.reasons[name] = f"{fold(absent)} has a part of it, and does not answer"
            message = "It does not answer, so the jobs that ran on it are kept on every host."
            kept.findings.append(warning("outputs-kept", absent, message, "Run `clean` again when it answers."))
    paths = {
        job: JobPaths(cwd=views.get(job, {}).get("cwd"), checkpoints=views.get(job, {}).get("checkpoints"))
        for job in jobs
        if job not in kept.reasons
    }
    for name, example in () if deletes_outputs else _with_unfetched(fleet, groups, paths, users).items():
        kept.reasons[name] = f"{example} was never fetched"
        path = "/".join(example.split("/")[:2]) if example.startswith("../") else "."
        remedy = f"Run `raybootstrap fetch {name} {shlex.quote(path)}`, or pass --outputs to delete them."
        kept.findings.append(info("outputs-kept", [], f"{name} has unfetched outputs, like {example}.", remedy))
    # Only a later job's record tells `fetch` which hosts have the newest files of the first one's folder.
    for first in (name for name in views if name not in jobs or name in kept.reasons):
        for later in (job.id for job in by_folder.get(first, ()) if job.id != first and job.id in jobs):
            kept.reasons.setdefault(later, f"it ran in the folder of {first}, which stays")
    return kept


def _with_unfetched(
    fleet: Fleet, groups: Sequence[Sequence[str]], paths: dict[str, JobPaths], users: Mapping[str, Sequence[Job]]
) -> dict[str, str]:
    """Maps each job that has outputs which were never fetched to the name of one. `users` ran in its folder."""
    firsts = [group[0] for group in groups]
    answers = fleet.call_each(firsts, unfetched.find, jobs=paths).or_raise()
    examples, spares = {}, {}
    for job in paths:
        by_host = {host: answers[group[0]][job] for group in groups for host in group}
        if names := [answer["example"] for answer in by_host.values() if answer["example"]]:
            examples[job] = min(names)
        elif own := _spares_that_count(job, by_host, users[job]):
            spares[job] = own
    replaced = fleet.call_each(firsts if spares else (), unfetched.replaced, spares=spares).or_raise()
    for job, own in spares.items():
        needless = {position for answer in replaced.values() for position in answer[job]}
        if left := [original[0] for position, (original, _) in enumerate(own) if position not in needless]:
            examples[job] = f"a saved version of {min(left)}"
    return examples


def _spares_that_count(name: str, by_host: Mapping[str, Unfetched], users: Sequence[Job]) -> list[Spare]:
    """Lists the spare copies that may be a file's only version.

    A job that succeeded, on hosts that still have its folder, has superseded its snapshots.
    """
    has_folders = all(host in by_host and by_host[host]["has_folder"] for host in _hosts(users))
    # Another job in that folder, such as an evaluation, has not gone on from them.
    states = [job.state for job in users if name in (job.id, job.continues)]
    is_superseded = has_folders and states[-1:] == ["succeeded"]
    spares = (Spare(*row) for answer in by_host.values() for row in answer["spares"])
    return [spare for spare in spares if not (spare.is_save and is_superseded)]


def _hosts(jobs: Sequence[Job]) -> set[str]:
    return {host for run in runs_of(jobs) for host in run.hosts}
