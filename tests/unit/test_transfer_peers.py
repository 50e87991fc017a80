"""Files from one host to another, on the loopback."""

import os
import socket

import pytest

from raybootstrap.onhost.rpc.frames import HEADER
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import peers, trees
from raybootstrap.onhost.transfer.receiver import Receiver
from raybootstrap.onhost.transfer.wire import Broken, Wire
from raybootstrap.transport import keys

KEY = keys.new_key()
FILES = {"large": os.urandom(3 << 20), "small": b"1", "empty": b""}


@pytest.fixture
def offer(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, content in FILES.items():
        (source / name).write_bytes(content)
    return peers.offer(trees.scan(source), "127.0.0.1", KEY)


def pull(offer, folder, key=KEY):
    def take(wire):
        receiver = Receiver(wire, folder)
        report = receiver.take(receiver.listing())
        receiver.finish()
        return report

    return peers.pull(offer, key, take)


def test_an_offer_serves_several_hosts(offer, tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert pull(offer, folder)["failed"] == []
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == FILES


@pytest.mark.parametrize(
    ("changes", "key"), [({"id": "an earlier offer"}, KEY), ({}, keys.new_key())], ids=["id", "key"]
)
def test_a_caller_for_another_offer_gets_nothing(offer, tmp_path, changes, key):
    with pytest.raises(Refusal, match=r"could not fetch files from 127\.0\.0\.1: another machine answered"):
        pull({**offer, **changes}, tmp_path / "to", key)


def test_a_closed_port_is_named(offer, tmp_path):
    with socket.socket() as closed, pytest.raises(Refusal, match="refused"):
        closed.bind(("127.0.0.1", 0))
        pull({**offer, "port": closed.getsockname()[1]}, tmp_path / "to")


def test_a_sender_that_falls_silent_is_given_up(offer, tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(peers, "_send", lambda tree, connection: connection.read(1 << 20))
    with pytest.raises(Refusal, match="nothing has moved"):
        pull(peers.offer(trees.scan(tmp_path / "source"), "127.0.0.1", KEY), tmp_path / "to")


@pytest.mark.parametrize(
    ("pieces", "why"),
    [
        ([b"Welco"], "something else has written"),
        ([HEADER.pack(b"?", 10)], "something else has written"),
        ([HEADER.pack(b"d", 10), b"short"], "the connection ended"),
    ],
)
def test_a_stream_that_is_not_frames_is_broken(pieces, why):
    with pytest.raises(Broken, match=why):
        Wire(lambda size: pieces.pop(0), len).receive()
