"""Ranks meet at their job's barrier server, on the loopback."""

from functools import partial

import pytest

from raybootstrap.core.jobs.ranks import RENDEZVOUS_VARIABLE
from raybootstrap.core.names import NODE_DIR_VARIABLE
from raybootstrap.job import sync
from raybootstrap.job.identity import Identity
from raybootstrap.onhost.controller.barrier_server import BarrierServer, key_of
from raybootstrap.onhost.rpc.frames import MOST_FRAME_BYTES
from raybootstrap.onhost.system.timeouts import in_parallel
from raybootstrap.transport import keys


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    (tmp_path / "tls.pem").write_text(keys.new_key())
    monkeypatch.setenv(NODE_DIR_VARIABLE, str(tmp_path))
    monkeypatch.setenv(RENDEZVOUS_VARIABLE, BarrierServer("127.0.0.1", key_of(str(tmp_path))).at)


def arrive(name, rank, size, value):
    return sync._ask({"round": name, "rank": rank, "size": size, "host": "a", "value": value, "seconds": 60}, 90)


def be_rank_0(monkeypatch, size):
    identity = Identity("group", 0, size, "a", lambda arrived: {"b": sorted(set(range(size)) - set(arrived))})
    monkeypatch.setattr(sync, "identify", lambda: identity)


def test_every_rank_leaves_each_round_with_all_values():
    def rank(number):
        return [arrive(name, number, 8, f"{name}{number}")["values"] for name in "xy"]

    expected = [[f"{name}{number}" for number in range(8)] for name in "xy"]
    assert in_parallel([partial(rank, number) for number in range(8)], 60) == [expected] * 8


def test_the_values_together_may_exceed_the_limit_of_other_frames():
    value = "x" * (MOST_FRAME_BYTES // 2)
    replies = in_parallel([partial(arrive, "large", rank, 2, value) for rank in range(2)], 90)
    assert [list(map(len, reply["values"])) for reply in replies] == [[len(value)] * 2] * 2


def test_a_value_comes_back_as_it_was(monkeypatch):
    be_rank_0(monkeypatch, 1)
    assert sync.all_gather({1: b"\n"}) == [{1: b"\n"}]


def test_a_time_out_names_the_missing(monkeypatch):
    be_rank_0(monkeypatch, 3)
    with pytest.raises(sync.BarrierTimeout, match="rank 1, 2 on b"):
        sync.barrier(timeout=0.05)


def test_a_rank_with_another_key_is_turned_away(tmp_path):
    (tmp_path / "tls.pem").write_text(keys.new_key())
    with pytest.raises(ConnectionError, match=r"meeting point on the head.*this cluster's key"):
        arrive("x", 0, 1, None)
