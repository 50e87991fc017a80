"""Stores and transfers a job's inputs: its files as submitted, and its extra packages. Neither changes later.

Files arrive in a mirror of the folder that they came from, so that the next job sends only what has changed. A job's
own copy is made of hard links to the mirror.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import Iterator, Literal, TypedDict
from urllib.parse import quote

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system.files import cluster_dir, list_dir, make_folder_once, make_private_dir
from raybootstrap.onhost.transfer import peers, trees
from raybootstrap.onhost.transfer.operations import take_over
from raybootstrap.onhost.transfer.receiver import Receiver
from raybootstrap.onhost.transfer.wire import Wire

SECONDS = 1800


class Input(TypedDict):
    kind: Literal["files", "packages"]
    job: str
    # Identifies the folder that the files came from, or the packages and their versions.
    key: str


class Source(TypedDict):
    input: Input
    offer: peers.Offer


def of_job(job: str, packages: str | None, origin: str = "any") -> list[Input]:
    """Lists a job's inputs: its files, and its packages if it has any."""
    inputs = [Input(kind="files", job=job, key=origin)]
    return [*inputs, Input(kind="packages", job=job, key=packages)] if packages else inputs


def folder_of(cluster: str, what: Input) -> Path:
    is_files = what["kind"] == "files"
    return job_files.submitted_dir(cluster, what["job"]) if is_files else job_files.packages_dir(what["key"])


@operation()
def has(session: Session, *, what: Input) -> bool:
    return folder_of(session.cluster, what).exists()


@operation()
def receive(session: Session, *, what: Input, sync: bool) -> None:
    """Receives an input from the control machine, over the agent's stream."""
    node_state.require(session)
    take_over(session, lambda wire: _receive_input(session, what, wire, None, sync))


@operation(SECONDS, is_long=True)
def offer(session: Session, *, what: Input) -> Source:
    """Offers an input to other hosts, and returns what they need to fetch it."""
    tree = trees.scan(folder_of(session.cluster, what), without=["__pycache__"])
    node = node_state.require(session)
    return Source(input=what, offer=peers.offer(tree, node["address"], node_state.key(node), trees.digest_of(tree)))


@operation(SECONDS, is_long=True)
def take_files_of(session: Session, *, old: str, job: str) -> None:
    """Gives `job` the submitted files of the job `old`, as hard links."""
    tree = trees.scan(job_files.submitted_dir(session.cluster, old))
    make_folder_once(job_files.submitted_dir(session.cluster, job), lambda draft: trees.clone(tree, draft, links=True))


@operation(SECONDS, is_long=True)
def take_from(session: Session, *, source: Source) -> None:
    """Fetches an input that another host offers."""
    pull(session, source, sync=False)


def pull(session: Session, source: Source, sync: bool) -> None:
    # On a shared home, the head's copy is ours.
    if not has(session, what=source["input"]):
        peers.pull(
            source["offer"],
            node_state.key(node_state.require(session)),
            lambda wire: _receive_input(session, source["input"], wire, source["offer"]["digest"], sync),
        )


def _receive_input(session: Session, what: Input, wire: Wire, digest: str | None, sync: bool) -> None:
    mirror = cluster_dir(session.cluster) / "sent" / quote(session.host, safe="") / f"{what['kind']}-{what['key']}"
    with _locked(Path(node_state.require(session)["temp_dir"], f"{mirror.name}.lock"), wire):
        _create_mirror(mirror, what["kind"], wire)
        receiver = Receiver(wire, mirror, is_mirror=True)
        peers.require_whole(receiver.take(receiver.listing()), digest)
        tree, sync = trees.scan(mirror, beat=wire.beat), sync or what["kind"] == "packages"
        make_folder_once(
            folder_of(session.cluster, what),
            lambda draft: trees.clone(tree, draft, links=True, sync=sync, beat=wire.beat),
        )
        os.utime(mirror)
    receiver.finish()


def _create_mirror(mirror: Path, kind: str, wire: Wire) -> None:
    """Creates the mirror if it is missing, as a copy of the latest one: two checkouts share most of their files."""
    if mirror.exists():
        return
    others = [mirror.with_name(name) for name in list_dir(mirror.parent) if name.startswith(kind)]
    make_private_dir(mirror)
    with ignoring(OSError, because="what is missing is sent"):
        if others:
            latest = trees.scan(max(others, key=os.path.getmtime), beat=wire.beat)
            trees.clone(latest, mirror, links=True, beat=wire.beat)


@contextlib.contextmanager
def _locked(path: Path, wire: Wire) -> Iterator[None]:
    """Holds a file lock, and keeps the connection alive while it waits for it."""
    with open(path, "w") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            wire.beat()
            time.sleep(0.05)
        yield
