"""Says which versions `fetch` passed over, which may be cut short, and what absent hosts cost."""

import time
from collections.abc import Iterator, Mapping, Sequence

from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.file_entries import in_words
from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.core.wording import and_more
from raybootstrap.planning.output_copies import Substitution
from raybootstrap.planning.output_versions import HostFiles, Timeline
from raybootstrap.planning.outputs import Output

MOST_NAMED = 10
MAY_BE_CUT = "A save may have been cut short. Check them before you rely on them."


def of_choices(
    found: Sequence[Output], old: Mapping[str, set[str]], listings: Mapping[str, HostFiles], timeline: Timeline
) -> Iterator[Finding]:
    """Reports the versions that were passed over, and files that may be cut short.

    `old` has each host's names that another has since written or deleted.
    """
    for host, names in old.items():
        if written := sorted(names.difference(listings[host].shipped)):
            message = f"It has older versions of these, which were passed over:{_in_lines(written)}"
            yield info("outputs-differ", [host], message)
    runs = timeline.runs
    for host, last_run in timeline.last_run.items():
        if last_run == len(runs) - 1 or not runs[last_run].is_unfinished:
            continue
        own = (output for output in found if output.host == host and not (output.copy or output.is_shipped))
        if only_there := [output.name for output in own if output.entry.kind != "folder"]:
            message = f"The job went on without this host. These are only there:{_in_lines(only_there)}"
            yield warning("outputs-unconfirmed", [host], message, MAY_BE_CUT)


def of_writes_after(manifest: Manifest, listings: Mapping[str, HostFiles], timeline: Timeline) -> Iterator[Finding]:
    """Warns of files that changed after the last snapshot, in a job that may have ended in the middle of a save."""
    saved = {(file.name, file.size, file.mtime_ns) for file in manifest.files}
    saves = {file.name for file in manifest.saved_files}
    for host in timeline.runs[-1].hosts:
        files = listings.get(host, HostFiles([]))
        rewritten = [
            entry.name
            for entry in files.entries
            if entry.kind == "file"
            and entry.name in saves
            and entry.name not in files.shipped
            and (entry.name, entry.size, entry.mtime_ns) not in saved
        ]
        if rewritten:
            message = f"These were written again after the job's last snapshot:{_in_lines(rewritten)}"
            yield warning("outputs-unconfirmed", [host], message, MAY_BE_CUT)


def of_last_whole_versions(found: Sequence[Output], timeline: Timeline) -> Iterator[Finding]:
    if listed := sorted(output.name for output in found):
        save = "the job's last whole save" if timeline.fallback_saved is None else "the save that the job began with"
        message = f"These are from {save}, and have since been written over or deleted:{_in_lines(listed)}"
        yield info("outputs-from-copies", [], message)


def of_absences(
    path: str, away: Mapping[str, str], substitution: Substitution, listings: Mapping[str, HostFiles]
) -> Iterator[Finding]:
    remedy = "Fetch again when it answers, and is in the inventory."
    for host, why in away.items():
        if host in substitution.uncovered:
            message = f"It may have files at {path} that no copy covers. {why}"
            yield error("outputs-missing", [host], message, remedy)
        else:
            message = f"Its files come from copies, so what it wrote after its last save is not here. {why}"
            yield warning("outputs-from-copies", [host], message, "")
    if missing := substitution.missing:
        listing = in_words((file.name, f"{file.writer} wrote it") for file in missing)
        message = f"No host that answered has these, or a copy of them:{listing}"
        yield error("outputs-missing", away, message, remedy)
    if substitution.saved is None:
        return
    taken = {(file.name, file.size, file.mtime_ns) for file, _ in substitution.taken}
    later = {
        entry.name
        for host, files in listings.items()
        for entry in files.entries
        if entry.kind == "file"
        and entry.name in substitution.withheld[host]
        and entry.name not in files.shipped
        and (entry.name, entry.size, entry.mtime_ns) not in taken
    }
    saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(substitution.saved))
    message = f"This is the snapshot that was saved at {saved}."
    if later:
        message += f" Other hosts' versions of these are no part of it, and stay there:{_in_lines(sorted(later))}"
    yield warning("outputs-from-copies", [], message, "")


def _in_lines(names: list[str]) -> str:
    return "".join(f"\n  {name}" for name in names[:MOST_NAMED]) + and_more(len(names) - MOST_NAMED, "\n  ")
