"""Lists and deletes what raybootstrap keeps in this host's home, for `clean`. Other hosts may share that home."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Iterator

from raybootstrap.core.cluster.messages import StopCopying
from raybootstrap.core.debug import ignoring
from raybootstrap.core.stored import Item, Kind
from raybootstrap.onhost.jobs import job_status, unfetched
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state, record_store
from raybootstrap.onhost.store.shared_copies import SharedCopies
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import list_dir, read_text, state_root
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import trees

SECONDS = 3600
# A submission that is under way has files and no record yet.
SUBMISSION_SECONDS = 3600
OURS = re.compile(r"\.raybootstrap/((?:code|packages|runtimes)/[\w.-]+|clusters/[^/]+/jobs/[\w.-]+)")
# A path that is relative, or made from variables, still has the job's id in it.
JOB_ID = re.compile(r"[a-z]+-\d{8}-\d{6}-[0-9a-f]{4}")


@operation(120)
def needed(session: Session, *, live: list[str], asked: list[str]) -> dict[str, str]:
    """The paths that are named by this login's processes here, by its nodes, and by jobs that have not ended.

    `live` are this cluster's jobs, and `asked` its hosts that answer this too.
    """
    texts: dict[str, list[str]] = {}
    for process in processes.all_processes():
        seen = [read_text(f"/proc/{process.pid}/{file}") for file in ("cmdline", "environ")]
        with ignoring(OSError, because="it has ended, or is another user's"):
            seen.append(os.readlink(f"/proc/{process.pid}/cwd"))
        texts.setdefault(f"a process on {session.host}", []).extend(seen)
    answering = {node_state.record_path(session.cluster, host) for host in asked}
    for record in state_root().glob("clusters/*/nodes/*.json"):
        own = texts.setdefault(f"cluster {record.parents[1].name}", [])
        own.append(read_text(record))
        # A node that has this home, and can't be asked what it runs.
        if record not in answering:
            own += (str(path) for kind in ("code", "packages") for path in state_root().glob(f"{kind}/*"))
    for node in node_state.running_here():
        for record in Path(node["temp_dir"], "jobs").glob("*/staged.json"):
            job = record.parent.name
            if job in live if node["cluster"] == session.cluster else _may_be_live(node["cluster"], job):
                texts[job] = [_with_jobs_spelt_out(node["cluster"], read_text(record))]
    return {path: user for user, own in texts.items() for text in own for path in OURS.findall(text)}


@operation()
def needed_by_jobs(session: Session) -> dict[str, str]:
    """Maps the paths that live jobs use or name to such a job. Only the head knows those that don't recover."""
    paths: dict[str, str] = {}
    own = {}
    live = [
        *job_status.live(session),
        *(record for record in record_store.live(session.cluster) if record.spec.recover),
    ]
    for spec in (record.spec for record in live):
        used = [job_files.job_dir(session.cluster, job) for job in (spec.id, spec.after, spec.continues) if job]
        restaging = record_store.read_restaging(session.cluster, spec.id)
        named = [spec.cwd, spec.checkpoints, *spec.command, *(restaging.env.values() if restaging else ())]
        text = " ".join(map(str, [*used, job_files.packages_dir(spec.packages or ""), *named]))
        paths.update(dict.fromkeys(OURS.findall(_with_jobs_spelt_out(session.cluster, text)), spec.id))
        # The caller learns which jobs are live from the values, so no other job's mention may replace this one.
        own[f"clusters/{session.cluster}/jobs/{spec.id}"] = spec.id
    return {**paths, **own}


@operation(SECONDS, is_long=True)
def survey(session: Session) -> list[Item]:
    counted: set[int] = set()
    items = []
    for kind, path in _places(session):
        size, used = _measure(path, counted)
        idle = max(0, time.time() - used)
        is_arriving = kind == "job" and idle < SUBMISSION_SECONDS and list_dir(path) == ["files"]
        name, user = str(path.relative_to(state_root())), "a submission" if is_arriving else None
        is_copy = kind == "job" and {"files", "work"}.isdisjoint(list_dir(path))
        items.append(Item(kind=kind, path=name, bytes=size, idle_seconds=idle, needed_by=user, is_copy=is_copy))
    return items


@operation()
def announce_deletion(session: Session, *, paths: list[str]) -> None:
    """On the head: keeps its service from copying these jobs back from a host that is slower to delete them."""
    node = job_status.running_head(session)
    jobs = [Path(path).name for path in paths if Path(path).parent.name == "jobs"]
    if jobs and node and node_state.service_settings(node):
        with ignoring(Unanswered, because="at worst a record comes back, for the next `clean`"):
            ServiceClient.call_head(node, StopCopying(jobs))


@operation(SECONDS, is_long=True)
def delete(session: Session, *, paths: list[str]) -> None:
    for _, path in _places(session):
        if str(path.relative_to(state_root())) in paths:
            # Out of the way first, so that nothing takes a half of it for the whole.
            doomed = path if path.name.startswith(".") else path.rename(path.with_name(f".{path.name}.deleted"))
            (doomed / "job.json").unlink(missing_ok=True)
            SharedCopies(doomed / "snapshots").keep_only(())
            trees.remove(doomed)


def _places(session: Session) -> Iterator[tuple[Kind, Path]]:
    root, own = state_root(), f"clusters/{session.cluster}"
    patterns: dict[str, Kind] = {
        f"{own}/sent/*/*": "sent files",
        f"{own}/jobs/*": "job",
        "packages/*": "packages",
        "runtimes/*": "runtime",
        "code/*": "code",
        "clusters/*": "other cluster",
    }
    for pattern, kind in patterns.items():
        for path in sorted(root.glob(pattern)):
            # Runtimes that stay may be made from these Pythons.
            is_item = path.is_dir() and path not in (root / own, root / "runtimes/pythons")
            if is_item and (kind != "job" or _is_a_job(path)):
                yield kind, path


def _is_a_job(folder: Path) -> bool:
    """Whether a folder is a job's. A script that saves to `../../outputs` makes another among them."""
    names = list_dir(folder)
    return folder.match(".*.deleted") or not names or any(map(unfetched.is_ours, names))


def _with_jobs_spelt_out(cluster: str, text: str) -> str:
    return " ".join([text, *(str(job_files.job_dir(cluster, job)) for job in JOB_ID.findall(text))])


def _may_be_live(cluster: str, job: str) -> bool:
    with ignoring(Refusal, because="it is then taken to be live"):
        state = job_files.read_state(job_files.job_dir(cluster, job))
        return not (state and state.has_ended)
    return True


def _measure(folder: Path, counted: set[int]) -> tuple[int, float]:
    """Its bytes, less hard links that are counted already, and when anything in it was last made or changed."""
    size, latest = 0, folder.stat().st_mtime
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            with ignoring(OSError, because="it was deleted meanwhile"):
                status = os.lstat(os.path.join(parent, name))
                latest = max(latest, status.st_mtime)
                size += status.st_blocks * 512 * (status.st_ino not in counted)
                counted.update([status.st_ino] if status.st_nlink > 1 else ())
    return size, latest
