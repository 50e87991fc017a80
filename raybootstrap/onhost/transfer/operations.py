"""A host's part in copying a tree into a folder, and in passing it on."""

from __future__ import annotations

import fcntl
import os
from functools import partial
from pathlib import Path
from typing import IO, Callable

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.rpc.server import problem_of
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.system.files import write_and_flush
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.onhost.transfer import peers, trees
from raybootstrap.onhost.transfer.receiver import Receiver, make_folder
from raybootstrap.onhost.transfer.relay import Arrivals
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import STALL_SECONDS, Kind, Report, Wire

F_SETPIPE_SZ, PIPE_BYTES = 1031, 1 << 20


class LastTree:
    """The files that a session last listed or received, to be sent on."""

    tree: Tree | None = None
    digest: str | None = None
    # Of the next files that it receives, if they have been offered already.
    arrivals: Arrivals | None = None
    received_bytes = 0

    def count(self, size: int) -> None:
        self.received_bytes += size


def take_over(session: Session, talk: Callable[[Wire], object]) -> None:
    """After this reply, the session's stream carries frames until `talk` returns. An error ends the session."""

    def run(requests: IO[bytes], replies: IO[bytes]) -> None:
        for stream in (requests, replies):
            with ignoring(OSError, because="it is no pipe, or may not grow, and only the speed suffers"):
                fcntl.fcntl(stream, F_SETPIPE_SZ, PIPE_BYTES)
        wire = Wire(requests.read, partial(write_and_flush, replies))
        try:
            wire.run(talk)
        except Exception as error:
            wire.send(Kind.PROBLEM, problem_of(error))
            # The stream may be what has stalled.
            Task(wire.flush).wait(STALL_SECONDS)
            raise SystemExit from None

    session.takeover = run


def in_home(path: str) -> Path:
    return Path.home() / os.path.expanduser(path)


@operation()
def is_folder(session: Session, *, path: str) -> bool:
    return in_home(path).is_dir()


@operation()
def receive(session: Session, *, folder: str, mode: int = 0) -> None:
    """`mode` is for the folder itself, if it is new."""
    take_over(session, lambda wire: _take(session, wire, folder, mode))


@operation(600, is_long=True)
def choose_to_offer(session: Session, *, folder: str, only: str) -> int:
    """Takes a folder, or one name in it, as if it had just been received. Returns its size."""
    last = session.state(LastTree)
    last.tree, last.digest = trees.scan(in_home(folder), only, without=["__pycache__"]), None
    return last.tree.size


@operation()
def offer_received(session: Session, *, address: str, key: str) -> peers.Offer:
    """`key` is the command's own, since files are pushed before there is a cluster too."""
    last = session.state(LastTree)
    assert last.tree
    return peers.offer(last.tree, address, key, last.digest)


@operation(ENDLESS_SECONDS, is_long=True)
def pull(session: Session, *, folder: str, mode: int, source: peers.Offer, key: str) -> Report:
    report = peers.pull(source, key, lambda wire: _take(session, wire, folder, mode))
    peers.require_whole(report, source["digest"])
    return report


@operation()
def received_bytes(session: Session) -> int:
    """Says how far this session's latest transfer has come."""
    return session.state(LastTree).received_bytes


@operation()
def offer_arriving(session: Session, *, address: str, key: str) -> peers.Offer:
    """Offers the files that this session receives next, as they come."""
    arrivals = session.state(LastTree).arrivals = Arrivals()
    return peers.listen(arrivals.serve, address, key)


@operation(ENDLESS_SECONDS, is_long=True)
def pull_arriving(session: Session, *, folder: str, mode: int, source: peers.Offer, key: str) -> Report:
    """Only the report's digest shows whether all has come, and the caller must compare that."""
    arrivals = session.state(LastTree).arrivals or Arrivals()
    try:
        return peers.pull(source, key, lambda wire: _take(session, wire, folder, mode))
    finally:
        arrivals.end()


def _make_destination(path: Path, mode: int) -> None:
    try:
        make_folder(path, mode)
    except (FileExistsError, NotADirectoryError):
        in_the_way = next(place for place in (path, *path.parents) if os.path.lexists(place))
        raise Refusal(f"{in_the_way} is not a folder", "Move it away there, or choose another folder.") from None


def _take(session: Session, wire: Wire, folder: str, mode: int) -> Report:
    last, path = session.state(LastTree), in_home(folder)
    arrivals, last.arrivals = last.arrivals or Arrivals(), None
    last.received_bytes = 0
    try:
        _make_destination(path, mode)
        receiver = Receiver(wire, path, advance=last.count, on_settled=arrivals.settle)
        entries = receiver.listing()
        arrivals.begin(Tree(str(path), entries, [], []))
        report = receiver.take(entries)
    finally:
        arrivals.end()
    receiver.finish()
    failed = {name for name, _ in report["failed"]}
    last.tree = Tree(str(path), [entry for entry in entries if entry.name not in failed], [], [])
    last.digest = report["digest"]
    return report
