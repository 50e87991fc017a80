"""Moves files between two hosts, on the cluster's own network and with no SSH."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
from functools import partial
from typing import Callable, Iterator, TypedDict, TypeVar

from raybootstrap.core.debug import ignoring
from raybootstrap.core.file_entries import in_words
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.onhost.transfer import sender
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import BLOCK_BYTES, STALL_SECONDS, Broken, Report, Wire

T = TypeVar("T")
# An offer's port closes when nobody has dialled it for this long, and with its process.
OPEN_SECONDS, CONNECT_SECONDS = 120, 15
REMEDY = "Try again. `raybootstrap plan` tests the path between the hosts."


class Offer(TypedDict):
    address: str
    port: int
    # The one who dials says the ticket, and the answer is the nonce.
    ticket: str
    nonce: str
    # Of the whole tree, where that is known. It travels with the offer, and not on the path of the files.
    digest: str | None


def offer(tree: Tree, address: str, digest: str | None = None) -> Offer:
    server = socket.create_server((address, 0), backlog=1024)
    ticket, nonce = os.urandom(16).hex(), os.urandom(16).hex()
    made = Offer(address=address, port=server.getsockname()[1], ticket=ticket, nonce=nonce, digest=digest)
    Task(lambda: _accept(server, made, tree))
    return made


def pull(source: Offer, take: Callable[[Wire], T]) -> T:
    try:
        with _dial(source) as wire:
            return wire.run(take)
    except Broken as problem:
        raise Refusal(f"it could not fetch files from {source['address']}: {problem}", REMEDY) from None


def require_whole(report: Report, digest: str | None) -> None:
    if report["failed"]:
        raise Refusal(f"these did not arrive:{in_words(report['failed'])}", "Mend that, and retry.", "transfer-failed")
    if digest not in (None, report["digest"]):
        raise Refusal("the files changed on their way from another host", "Try again.", "transfer-failed")


@contextlib.contextmanager
def _dial(source: Offer) -> Iterator[Wire]:
    with socket.socket() as connection, connection.makefile("rb", BLOCK_BYTES) as stream:
        try:
            connection.settimeout(CONNECT_SECONDS)
            connection.connect((source["address"], source["port"]))
            connection.sendall(source["ticket"].encode())
            answer = stream.read(len(source["nonce"]))
        except OSError as error:
            raise Broken(str(error)) from None
        if answer != source["nonce"].encode():
            raise Broken("another machine answered")
        _ready(connection)
        yield Wire(stream.read, connection.sendall)


def _accept(server: socket.socket, made: Offer, tree: Tree) -> None:
    server.settimeout(OPEN_SECONDS)
    with server, contextlib.suppress(socket.timeout):
        while True:
            Task(partial(_answer, server.accept()[0], made, tree))


def _answer(connection: socket.socket, made: Offer, tree: Tree) -> None:
    with connection, connection.makefile("rb") as stream, ignoring(OSError, Broken, because="the other end reports it"):
        _ready(connection)
        if hmac.compare_digest(stream.read(len(made["ticket"])), made["ticket"].encode()):
            connection.sendall(made["nonce"].encode())
            sender.serve(Wire(stream.read, connection.sendall), tree)


def _ready(connection: socket.socket) -> None:
    connection.settimeout(STALL_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
