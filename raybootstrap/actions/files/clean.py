"""`clean`: shows what raybootstrap stores on the hosts, and frees what is old and can be had again."""

import posixpath
import time
from collections.abc import Mapping

from raybootstrap.actions.files.kept_jobs import kept_jobs
from raybootstrap.core.findings import Failure, Finding, error, merged
from raybootstrap.core.stored import Item, why_kept, with_jobs_alike
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.transfers import CleanResult, StoredItem, StoringHost
from raybootstrap.onhost.jobs import stored
from raybootstrap.onhost.transfer import sharing
from raybootstrap.transport.fleet import Fleet

DAYS = 7


def clean(fleet: Fleet, days: float, yes: bool, emit: Emit, outputs: bool = False) -> CleanResult:
    """Lists what is stored, and deletes what is old. With `outputs`, that includes outputs never fetched."""
    emit(Note("Measuring", passing=True))
    groups, findings = sharing.groups(fleet, dict.fromkeys(fleet.hosts, ".raybootstrap"))
    surveys = fleet.call_each([group[0] for group in groups], stored.survey)
    groups = [group for group in groups if group[0] in surveys.values]
    items, findings = with_jobs_alike(surveys.values), [*findings, *surveys.findings]
    listed = _judge(fleet, groups, items, days, outputs, findings)
    emit(listed)
    doomed = {host.name: {item.path for item in host.items if not item.kept_for} for host in listed.hosts}
    question = "Delete those, with any outputs that were never fetched?" if outputs else "Delete those?"
    if not any(doomed.values()) or not (yes or (fleet.prompt and fleet.prompt.confirm(question))):
        return listed
    # A job may have been submitted while the question was open.
    fresh = _judge(fleet, groups, items, days, outputs, findings)
    paths = {host.name: [item.path for item in host.items if not item.kept_for] for host in fresh.hosts}
    paths = {host: sorted(doomed[host].intersection(own)) for host, own in paths.items()}
    fleet.ask_head(stored.announce_deletion, paths=sorted({path for own in paths.values() for path in own}))
    done = fleet.each(paths, lambda host: fleet.call(host, stored.delete, paths=paths[host]))

    def marked(host: StoringHost) -> StoringHost:
        gone = set(paths[host.name]) if host.name in done.values else set()
        items = tuple(item.model_copy(update={"deleted": item.path in gone}) for item in host.items)
        return host.model_copy(update={"items": items})

    return CleanResult(hosts=tuple(map(marked, fresh.hosts)), findings=merged([*fresh.findings, *done.findings]))


def _judge(
    fleet: Fleet,
    groups: list[list[str]],
    items: Mapping[str, list[Item]],
    days: float,
    outputs: bool,
    findings: list[Finding],
) -> CleanResult:
    if not any(fleet.inventory.head in group for group in groups):
        message = "Only the head knows which jobs are waiting, so nothing is deleted."
        raise Failure(
            *findings, error("not-observed", [fleet.inventory.head], message, "Run it when the head answers.")
        )
    needed = _needed(fleet, groups)
    reasons = {
        (first, item["path"]): why_kept(item, needed[first], days * 86400) for first in needed for item in items[first]
    }
    old_jobs = {
        item["path"]: posixpath.basename(item["path"])
        for first in needed
        for item in items[first]
        if item["kind"] == "job" and not reasons[first, item["path"]]
    }
    # A name with a dot first is a job whose deletion was cut short.
    kept = kept_jobs(fleet, groups, [job for job in old_jobs.values() if not job.startswith(".")], outputs)
    hosts, now = [], time.time()
    for first, *others in groups:
        own = [
            StoredItem(
                kind=item["kind"],
                path=item["path"],
                bytes=item["bytes"],
                last_used=now - item["idle_seconds"],
                kept_for=reasons[first, item["path"]] or kept.reasons.get(old_jobs.get(item["path"], "")),
            )
            for item in items[first]
        ]
        hosts.append(StoringHost(name=first, shared_with=tuple(others), items=tuple(own)))
    return CleanResult(hosts=tuple(hosts), findings=merged([*findings, *kept.findings]))


def _needed(fleet: Fleet, groups: list[list[str]]) -> dict[str, dict[str, str]]:
    """Maps the first host of each home to the paths that are in use there, each with its user."""
    names = [host for group in groups for host in group]
    answers = fleet.call_each(names, stored.needed_by_jobs).or_raise().values()
    by_jobs = {path: job for own in answers for path, job in own.items()}
    live = sorted({job for own in answers for job in own.values()})
    by_host = fleet.call_each(names, stored.needed, live=live, asked=names).or_raise()
    # A job that one host needs stays on all.
    jobs = {path: user for own in by_host.values() for path, user in own.items() if path.startswith("clusters/")}
    return {
        group[0]: {path: user for host in group for path, user in by_host[host].items()} | jobs | by_jobs
        for group in groups
    }
