"""Before a `push`: refuses one that does not fit or last, and one that would mix versions unless the user agrees."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from raybootstrap.actions.files.transfers import no_room
from raybootstrap.core.file_entries import in_words
from raybootstrap.core.findings import Failure, Finding, error, merged, warning
from raybootstrap.model.events import Emit
from raybootstrap.onhost.containers import record
from raybootstrap.onhost.jobs import artifacts
from raybootstrap.onhost.transfer import destination, room, trees
from raybootstrap.onhost.transfer.destination import Destination
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.transport.fleet import Fleet

# Loaders take every file of these kinds in a folder, or prefer one of them to the rest.
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf")
# As in `train-00001-of-00008.parquet`.
SHARD_COUNT = re.compile(r"\d[-_.]?of[-_.]?(\d+)")


def check(
    fleet: Fleet, hosts: Collection[str], tree: Tree, folder: str, only: str | None, yes: bool, emit: Emit
) -> list[Finding]:
    """Raises Failure if the push must not go ahead, and otherwise returns its warnings.

    `only` is the name of a file that is pushed by itself. A host that does not answer fails in the transfer.
    """
    if fleet.inventory.image:
        _require_mounted(fleet, hosts, folder)
    subfolders = ["", *(entry.name for entry in tree.entries if entry.kind == "folder")]
    seen = fleet.call_each(hosts, destination.survey, folder=folder, subfolders=subfolders, only=only).values
    ours = {entry.name: (entry.size, entry.mtime_ns) for entry in tree.entries if entry.kind == "file"}
    if full := [finding for host, there in seen.items() for finding in _lack_of_room(host, there, ours)]:
        raise Failure(*full)
    own_digest = functools.cache(lambda name: _digest(tree.path(name)))

    def conflicts(host: str) -> list[tuple[str, str]]:
        theirs = seen[host]["files"]
        later = [name for name, (_, mtime_ns) in ours.items() if name in theirs and theirs[name][1] > mtime_ns]
        changed = [name for name in ours if tuple(theirs.get(name, ())) != ours[name]]
        # Only its time may differ, as after a fresh checkout. Hashing is slow, so it is done only where that matters.
        at_stake = {_family(name) for name in leftovers(ours, changed, theirs)}
        doubtful = {*later, *(name for name in changed if name in theirs and _family(name) in at_stake)}
        alike = sorted(name for name in doubtful if theirs[name][0] == ours[name][0])
        digests = fleet.call(host, artifacts.digests, base=seen[host]["path"], paths=alike) if alike else []
        same = {name for name, digest in zip(alike, digests, strict=True) if digest == own_digest(name)}
        changed = [name for name in changed if name not in same]
        return [
            *((name, "it is newer there, and the push replaces it") for name in later if name not in same),
            *((name, "it is no part of this push, and stays") for name in leftovers(ours, changed, theirs)),
        ]

    message, remedy = f"Versions mix in {folder or '~'}:", "Push to a new folder, or delete the old files first."
    found = fleet.each(seen, conflicts).or_raise()
    findings = merged(
        warning("push-mixes-versions", [host], message + in_words(own), remedy) for host, own in found.items() if own
    )
    if not findings or yes:
        return list(findings)
    remedy += " To push all the same, pass --yes."
    if not fleet.prompt:
        raise Failure(*(_as_refusal(finding, remedy) for finding in findings))
    for finding in findings:
        emit(finding)
    if not fleet.prompt.confirm("Push all the same?"):
        raise Failure(error("push-mixes-versions", [], "Nothing was sent.", remedy))
    return list(findings)


def leftovers(ours: Collection[str], changed: Iterable[str], theirs: Collection[str]) -> list[str]:
    """Lists the host's other files that would be read together with those that the push changes.

    A push that only adds parts to a data set leaves none.
    """
    replaced, added_counts = set(), defaultdict(set)
    for name in changed:
        if name in theirs or name.endswith(WEIGHTS):
            replaced.add(_family(name))
        else:
            added_counts[_family(name)].add(_shard_count(name))

    def is_of_another_version(name: str) -> bool:
        return _family(name) in replaced or bool(added_counts[_family(name)] - {_shard_count(name)})

    return sorted(name for name in theirs if name not in ours and is_of_another_version(name))


def _require_mounted(fleet: Fleet, hosts: Iterable[str], folder: str) -> None:
    answers = fleet.call_each(hosts, record.ends_with_the_container, path=folder).values
    if unmounted := [host for host, ends in answers.items() if ends]:
        message = f"Nothing was sent. {folder} is not mounted in its container, and would be lost with it."
        remedy = "Push to a folder that is mounted, or add this one to `image.mounts` and run `raybootstrap up`."
        raise Failure(error("not-mounted", unmounted, message, remedy))


def _as_refusal(finding: Finding, remedy: str) -> Finding:
    return error(finding.code, finding.hosts, f"Nothing was sent. {finding.message}", remedy)


def _shard_count(name: str) -> int | None:
    found = SHARD_COUNT.search(posixpath.basename(name))
    return int(found[1]) if found else None


def _family(name: str) -> tuple[str, str]:
    """Returns a key that is the same for the shards of one file, and for all weights in one folder."""
    folder, last = posixpath.split(name)
    return folder, "" if last.endswith(WEIGHTS) else re.sub(r"\d+", "#", last)


def _lack_of_room(host: str, there: Destination, ours: Mapping[str, tuple[int, int]]) -> list[Finding]:
    sizes = {name: size for name, (size, _) in ours.items()}
    needed = room.bytes_needed(sizes, lambda name: there["files"].get(name, (0, 0))[0])
    if (free := there["free_bytes"]) is None or needed <= free:
        return []
    return [no_room([host], there["path"], needed, free, "Free some space there, or push to another disk.")]


def _digest(path: str) -> str | None:
    """None for a file that can't be read, which the transfer then names."""
    try:
        return trees.digest(path)
    except OSError:
        return None
