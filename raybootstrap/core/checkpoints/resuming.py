"""Chooses the snapshot that an attempt starts from, and what each of its hosts gets of it."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Collection, Iterable, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id, order_of
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import AttemptRecord, SafeSnapshot

# A snapshot is suspected when so many attempts in a row have exited this soon after they resumed from it.
SUSPECT_ATTEMPTS, SUSPECT_SECONDS = 2, 120
# Fewer files than this are a job's settings, and no series of results.
LEAST_RESULTS = 3
MISSING_FILE = re.compile(r"FileNotFoundError|No such file")


class Choice(NamedTuple):
    # None if the job starts from nothing, waits, or fails.
    manifest: Manifest | None
    # Why it is not the newest, or why there is none.
    why: str = ""
    waits_for: Sequence[str] = ()
    is_hopeless: bool = False
    # The orders of later snapshots that are of no use to the job, and must not push this one out.
    passed_over: Collection[tuple[int, ...]] = ()


def choose(
    manifests: Sequence[Manifest],
    available: Collection[str],
    answering: Collection[str],
    recorded: SafeSnapshot | None,
    attempts: Sequence[AttemptRecord],
) -> Choice:
    """`manifests` are the newest first. `available` has the ids of the files that an answering host can supply."""
    # The latest word on each save counts.
    standings = {manifest.saved: manifest.standing for manifest in reversed(manifests)}
    parts = [manifest for manifest in manifests if standings[manifest.saved] == "part"]
    manifests = [manifest for manifest in manifests if standings[manifest.saved] != "part"]
    if recorded and standings.get(recorded.saved) == "part":
        recorded = None
    whole = [manifest for manifest in manifests if all(file.id in available for file in manifest.needed)]
    newest = whole[0].order if whole else ()
    lacks_recorded = bool(recorded and order_of(recorded.id) > newest)
    if recorded and lacks_recorded and (away := [host for host in recorded.hosts if host not in answering]):
        return Choice(None, waits_for=away)
    missed = [file for manifest in manifests if manifest.order > newest for file in manifest.needed]
    missed = [file for file in missed if file.id not in available]
    away = sorted({file.writer for file in missed}.difference(answering))
    why = ""
    if away:
        why = f"{fold(away)} was lost before {missed[0].name} was copied"
    elif missed or lacks_recorded:
        why = f"{missed[0].name if missed else 'its newest snapshot'} has been deleted or changed, and no copy is left"
    elif parts and parts[0].order > newest:
        why = f"{headline(parts[0])} was only a part of its first save, which was cut short"
    elif attempts and attempts[-1].has_missed_saves:
        why = "none of its later saves could be proven whole"
    has_weights = bool(whole) and _has_weights(whole[0].needed)
    if not has_weights and not away and any(attempt.has_missed_saves for attempt in attempts):
        return Choice(None, "it has saved, but none of its saves could be proven whole", is_hopeless=True)
    # To go back from weights to the settings that the job wrote as it started is to start from nothing.
    has_files = bool(whole and whole[0].saved_files)
    saves = (file for file in missed if names.is_named_as_save(file.name) or not has_files)
    if not whole or (not has_weights and _has_weights(saves)):
        has_saved = lacks_recorded or _has_weights(missed)
        return Choice(None, why, away, is_hopeless=has_saved and not away)
    earlier = next((manifest for manifest in whole if manifest.saved != whole[0].saved), None)
    if earlier and (_has_weights(earlier.needed) or not has_weights) and _fails_at_once(whole[0], attempts):
        return Choice(earlier, f"{SUSPECT_ATTEMPTS} attempts failed as soon as they had resumed from the newest")
    if whole[0].standing == "first" and _first_save_fails(whole[0], attempts):
        # An earlier snapshot with weights would be a smaller part of the same save.
        return Choice(None, f"it failed as soon as it had resumed from {headline(whole[0])}, perhaps a part of a save")
    return Choice(whole[0], why)


def _has_weights(files: Iterable[SavedFile]) -> bool:
    return any(names.is_state(file.name, file.size) and not file.has_its_own_pace for file in files)


def has_only_settings(manifest: Manifest) -> bool:
    """Whether it has nothing but files like `config.json` and logs, as that of a job which saves elsewhere."""
    numbered = {file.name for file in manifest.needed if names.kind_of(names.base_name(file.name), 1).steps}
    # `config_7.json` may be the result for one setting of a sweep.
    return (
        bool(manifest.needed)
        and len(numbered) < LEAST_RESULTS
        and all(
            names.may_be_a_note(file.name, file.size)
            and names.SETTINGS.search(names.base_name(file.name).lower())
            and not names.is_state(file.name)
            for file in manifest.needed
        )
    )


def has_another_save_to_try(attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the next attempt would try the save before the one that the last ones resumed from."""
    latest = attempts[-1].resumed_from
    return latest is not None and _fails_at_once(Manifest((), latest, [], []), attempts)


def _fails_at_once(manifest: Manifest, attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the latest attempts all failed as soon as they had resumed from this snapshot.

    It holds only once: if the snapshot before fails too, the fault is not in the newest.
    """
    failed = [_has_failed_at_once(attempt, manifest) for attempt in attempts]
    return sum(failed) == SUSPECT_ATTEMPTS and all(failed[-SUSPECT_ATTEMPTS:])


def _first_save_fails(manifest: Manifest, attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the first attempt to resume from it has just exited, for want of a file of a save."""
    resumed = [
        attempt for attempt in attempts if attempt.resumed_from == manifest.saved and attempt.cause != "hardware"
    ]
    if len(resumed) != 1 or resumed[0] is not attempts[-1] or not _has_failed_at_once(resumed[0], manifest):
        return False
    lines = resumed[0].failure.last_lines if resumed[0].failure else ()
    words = (word for line in filter(MISSING_FILE.search, lines) for word in re.findall(r"[\w./=-]+", line))
    return any(map(names.is_named_as_save, words))


def _has_failed_at_once(attempt: AttemptRecord, manifest: Manifest) -> bool:
    return (
        attempt.resumed_from == manifest.saved
        and attempt.failure is not None
        and attempt.failure.kind == "exit"
        and attempt.cause != "hardware"
        and (attempt.ended or 0) - attempt.started < SUSPECT_SECONDS
    )


def with_available_logs(manifest: Manifest, manifests: Sequence[Manifest], available: Collection[str]) -> Manifest:
    """Takes a log from an earlier snapshot if its host was lost before this one's version was copied."""
    if not (lost := {(file.writer, file.name) for file in manifest.files if file.id not in available}):
        return manifest
    earlier = (file for other in manifests[::-1] if other.order < manifest.order for file in other.files)
    spares = {(file.writer, file.name): file for file in earlier if file.id in available}
    files = [
        spares.get(place, file)._replace(role="log")
        if file.role == "log" and (place := (file.writer, file.name)) in lost
        else file
        for file in manifest.files
    ]
    return replace(manifest, files=files)


def as_edited(file: SavedFile, size: int, mtime_ns: int, mode: int, sha256: str) -> SavedFile:
    identity = file_id(file.writer, file.name, size, mtime_ns)
    return file._replace(size=size, mtime_ns=mtime_ns, mode=mode, target="", id=identity, sha256=sha256)


def lists_that_stay(manifest: Manifest, has_neighbours: bool) -> set[str]:
    """Names the lists that keep their newer lines: those with no results to be ahead of, or that others may add to."""
    lists = {file.name for file in manifest.files if file.role == "report" and names.may_be_a_list(file.name)}
    others = [file.name for file in manifest.files if not names.is_named_as_done(file.name)] if lists else []
    work = [file.name for file in manifest.files if not file.has_its_own_pace] if lists else []
    # Beside a checkpoint, `progress.txt` is a note.
    staying = set(filter(names.is_log, lists)) if any(map(names.is_checkpoint, work)) else lists
    if has_neighbours:
        return staying
    if sum(map(_is_surely_a_result, work)) >= LEAST_RESULTS:
        return set()
    return {name for name in staying if not names.is_named_as_done(name) or len(others) < LEAST_RESULTS}


def _is_surely_a_result(name: str) -> bool:
    """Pictures, settings and weights may as well come with a table of metrics."""
    is_a_setting = names.may_be_a_note(name, 0) and not any(map(str.isdigit, names.base_name(name)))
    return not (is_a_setting or name.endswith(streams.MEDIA) or names.WEIGHTS_SUFFIX.search(name))


def as_logs(manifest: Manifest, logs: set[str]) -> Manifest:
    """A restore takes a log in any version, and does without one that has gone."""
    files = [file._replace(role="log") if file.name in logs else file for file in manifest.files]
    return replace(manifest, files=files) if logs else manifest


def heirs(before: Sequence[str], now: Sequence[str], keeps_names: bool) -> dict[str, str]:
    """Maps each host of a snapshot to the host that has its ranks now. A driver's hosts have no order."""
    if keeps_names:
        return {host: host if host in now else now[0] for host in before}
    return {host: now[place % len(now)] for place, host in enumerate(before)}


def by_heirs(manifest: Manifest, hosts: list[str], heir_of: Mapping[str, str]) -> Manifest:
    """Lists each file under the host that has taken its writer's place."""
    files = [
        file if heir_of[file.writer] == file.writer else file._replace(writer=heir_of[file.writer])
        for file in manifest.files
    ]
    return replace(manifest, hosts=hosts, files=files)


def share_of(host: str, files: Sequence[SavedFile]) -> list[SavedFile]:
    """Every host gets the newest save, and its own older ones and logs.

    Of two files of one name it gets its own, or else the later.
    """
    chosen: dict[str, SavedFile] = {}
    for file in files:
        other = chosen.get(file.name)
        is_better = not other or (other.writer == host, other.save) < (file.writer == host, file.save)
        if is_better and (file.writer == host or file.is_needed):
            chosen[file.name] = file
    return list(chosen.values())


def spread(files: Sequence[SavedFile], held: Mapping[str, Collection[str]]) -> dict[str, list[SavedFile]]:
    """Shares out the sending of these files among the hosts that hold them. One that nobody holds is left out."""
    sent: dict[str, list[SavedFile]] = {}
    load = dict.fromkeys(held, 0)
    for file in sorted(files, key=lambda file: -file.size):
        if holders := [host for host in held if file.id in held[host]]:
            sender = min(holders, key=load.__getitem__)
            sent.setdefault(sender, []).append(file)
            load[sender] += file.size
    return sent


def main_file(manifest: Manifest) -> SavedFile | None:
    """Returns the largest weights of its latest save, or else its largest file."""
    saved = sorted(manifest.saved_files or manifest.needed, key=attrgetter("save", "size", "name"), reverse=True)

    def is_state(file: SavedFile) -> bool:
        return names.is_state(file.name, file.size)

    def is_binary(file: SavedFile) -> bool:
        return not (names.is_text(file.name, file.size) or names.TUNES_STATE.search(file.name))

    weights = filter(is_binary, filter(is_state, saved))
    return next(chain(weights, filter(is_state, saved), filter(is_binary, saved), saved), None)


def headline(manifest: Manifest) -> str:
    """Names a snapshot as its user would: by the folder or the largest file of its latest save."""
    if not (main := main_file(manifest)):
        return "its logs"
    folder = names.folder_name(main.name)
    return folder if any(map(str.isdigit, names.base_name(folder))) else main.name
