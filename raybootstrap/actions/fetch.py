"""`fetch`: brings a job's outputs back from all its hosts, merged into one tree."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from raybootstrap.core.findings import Failure, bad_usage, error, info, merged
from raybootstrap.core.host_ranges import fold
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import FetchResult
from raybootstrap.onhost.jobs import artifacts
from raybootstrap.onhost.jobs.artifacts import digest
from raybootstrap.transport.fleet import Fleet

BATCH_BYTES, BATCH_FILES = 4 << 20, 500


class Remote(NamedTuple):
    host: str
    base: str
    name: str
    size: int


def fetch(fleet: Fleet, job: Job, path: str, destination: Path, force: bool) -> FetchResult:
    hosts = [name for name in (job.folders if job.launcher == "ray" else job.hosts) if name in fleet.hosts]
    listed = fleet.each(hosts, lambda host: fleet.call(host, artifacts.list_files, job=job.id, cwd=job.cwd, path=path))
    files = [Remote(host, got["base"], *item) for host, got in listed.values.items() for item in got["sizes"].items()]
    if not files:
        message = f"{job.id} has no files at {path} on {fold(listed.values) or 'any host'}."
        raise Failure(*listed.findings, error("output-not-found", [], message, "Paths start in the job's folder."))
    targets = _targets(fleet, files, destination)
    wanted = {target: file for target, file in targets.items() if not _is_here(fleet, file, target)}
    if not force and (clashes := [str(target) for target in wanted if target.exists()]):
        message = f"Fetching would overwrite {', '.join(clashes[:5])}{' and more' if clashes[5:] else ''}."
        raise bad_usage(message, "Choose another folder with --to, or pass --force.")
    sources = dict.fromkeys(file.host for file in wanted.values())
    copied = fleet.each(sources, lambda host: _copy(fleet, {t: f for t, f in wanted.items() if f.host == host}))
    findings = [*listed.findings, *copied.findings]
    if differing := [file.host for target, file in targets.items() if target != destination / file.name]:
        message = "Hosts have different files of the same name. This one's copies end in its name."
        findings.append(info("outputs-differ", differing, message))
    arrived = {target: file for target, file in targets.items() if target not in wanted or file.host in copied.values}
    size = sum(file.size for file in arrived.values())
    return FetchResult(job=job.id, files=tuple(map(str, arrived)), bytes=size, findings=merged(findings))


def _targets(fleet: Fleet, files: list[Remote], destination: Path) -> dict[Path, Remote]:
    copies: dict[str, list[Remote]] = {}
    for file in files:
        if PurePosixPath(file.name).is_absolute() or ".." in PurePosixPath(file.name).parts:
            raise Failure(error("host-refused", [file.host], f"It listed a file outside: {file.name}", "Check it."))
        copies.setdefault(file.name, []).append(file)
    digests = _digests(fleet, [file for file in files if len(copies[file.name]) > 1])
    targets = {}
    for name, versions in copies.items():
        distinct = {digests.get(file): file for file in reversed(versions)}
        for file in distinct.values():
            targets[destination / (name if file == versions[0] else f"{name}.{file.host}")] = file
    return targets


def _digests(fleet: Fleet, files: list[Remote]) -> dict[Remote, str]:
    def of_host(host: str) -> dict[Remote, str]:
        own = [file for file in files if file.host == host]
        sums = fleet.call(host, artifacts.digests, base=own[0].base, names=[f.name for f in own])
        return dict(zip(own, sums, strict=True))

    found = fleet.each({file.host for file in files}, of_host).or_raise()
    return {file: value for sums in found.values() for file, value in sums.items()}


def _is_here(fleet: Fleet, file: Remote, target: Path) -> bool:
    return target.is_file() and target.stat().st_size == file.size and digest(target) == _digests(fleet, [file])[file]


def _copy(fleet: Fleet, files: dict[Path, Remote]) -> None:
    """A file gets its real name only once it is whole."""
    host, base, *_ = next(iter(files.values()))
    for batch in _batches(files):
        pieces = [(files[target].name, offset, length) for target, offset, length in batch]
        contents = fleet.call(host, artifacts.read_pieces, base=base, pieces=pieces)
        for (target, offset, length), encoded in zip(batch, contents, strict=True):
            content, draft = base64.b64decode(encoded), target.with_name(f".{target.name}.part")
            if len(content) != length:
                message = f"{files[target].name} shrank while it was being fetched."
                raise Failure(error("output-not-found", [host], message, "Fetch it again."))
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("ab" if offset else "wb") as file:
                file.write(content)
            if offset + length == files[target].size:
                os.replace(draft, target)


def _batches(files: dict[Path, Remote]) -> Iterator[list[tuple[Path, int, int]]]:
    batch: list[tuple[Path, int, int]] = []
    for target, file in files.items():
        for offset in range(0, max(1, file.size), BATCH_BYTES):
            batch.append((target, offset, min(BATCH_BYTES, file.size - offset)))
            if sum(length for *_, length in batch) >= BATCH_BYTES or len(batch) == BATCH_FILES:
                yield batch
                batch = []
    if batch:
        yield batch
