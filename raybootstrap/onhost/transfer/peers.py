"""Moves files between two hosts, on the cluster's own network and with no SSH."""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import Callable, TypedDict, TypeVar

from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import in_words
from raybootstrap.onhost.rpc.connection import Connection, Key, WrongPeer, dial, serve
from raybootstrap.onhost.rpc.frames import BadFrame
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.onhost.transfer import sender
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import STALL_SECONDS, Broken, Report, Wire

T = TypeVar("T")
# An offer's port closes when nobody has dialled it for this long, and with its process.
OPEN_SECONDS, CONNECT_SECONDS = 120, 15
REMEDY = "Try again. `raybootstrap plan` tests the path between the hosts."


class Offer(TypedDict):
    address: str
    port: int
    # Tells it from a later offer at the same port. It is no secret.
    id: str
    # Of the whole tree, where that is known. It travels with the offer, and not on the path of the files.
    digest: str | None


def offer(tree: Tree, address: str, key: str, digest: str | None = None, *, once: bool = False) -> Offer:
    """With `once` it serves one caller, and so need not keep a large tree in memory while its port stays open."""
    trees = [tree]
    return listen(lambda wire: sender.serve(wire, trees.pop() if once else trees[0]), address, key, digest)


def listen(talk: Callable[[Wire], object], address: str, key: str, digest: str | None = None) -> Offer:
    """Opens a port at which `talk` answers each receiver."""
    server = socket.create_server((address, 0), backlog=1024)
    made = Offer(address=address, port=server.getsockname()[1], id=os.urandom(8).hex(), digest=digest)
    Task(partial(_accept, server, Key(key, made["id"]), talk))
    return made


def pull(source: Offer, key: str, take: Callable[[Wire], T]) -> T:
    try:
        with _dial(source, key) as connection:
            return _wire(connection).run(take)
    except Broken as problem:
        raise Refusal(f"it could not fetch files from {source['address']}: {problem}", REMEDY) from None


def require_whole(report: Report, digest: str | None) -> None:
    if report["failed"]:
        raise Refusal(f"these did not arrive:{in_words(report['failed'])}", "Fix that, and retry.", "transfer-failed")
    if digest not in (None, report["digest"]):
        raise Refusal("the files changed on their way from another host", "Try again.", "transfer-failed")


def _dial(source: Offer, key: str) -> Connection:
    try:
        return dial((source["address"], source["port"]), Key(key, source["id"]), CONNECT_SECONDS)
    except (WrongPeer, BadFrame):
        raise Broken("another machine answered") from None
    except OSError as error:
        raise Broken(str(error)) from None


def _accept(server: socket.socket, key: Key, talk: Callable[[Wire], object]) -> None:
    with server:
        server.settimeout(OPEN_SECONDS)
        serve(server, key, partial(_send, talk), handshake_seconds=STALL_SECONDS)


def _send(talk: Callable[[Wire], object], connection: Connection) -> None:
    with ignoring(Broken, because="the other end reports it"):
        talk(_wire(connection))


def _wire(connection: Connection) -> Wire:
    connection.settimeout(STALL_SECONDS)
    return Wire(connection.read, connection.sendall)
