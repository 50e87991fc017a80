"""The leader's connections to the workers of a Slurm or SageMaker job, on the loopback."""

import os
import queue
import socket
import threading
import time

import pytest

from raybootstrap.actions.managed.lifeline import Lifeline
from raybootstrap.actions.managed.verdict import Verdict
from raybootstrap.actions.managed.worker import Worker
from raybootstrap.core.findings import Failure
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.transfer.operations import is_folder
from raybootstrap.transport.peers import LIFELINE, PeerFleet, Peers

INVENTORY = Inventory(name="lab", hosts=tuple(Host(name=name, hostname="127.0.0.1") for name in "ab"), head="a")


@pytest.fixture(autouse=True)
def only_on_the_loopback(monkeypatch):
    create = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda address: create(("127.0.0.1", address[1])))


@pytest.fixture
def workers_peers(tmp_path):
    peers = Peers(INVENTORY, "key", {}, {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}, "node")
    yield peers
    peers.close()


def leader(port, key="key"):
    return Peers(INVENTORY, key, dict.fromkeys("ab", port), None, "node")


def test_the_agent_runs_over_a_workers_shell(workers_peers, tmp_path):
    (tmp_path / "there").mkdir()
    with PeerFleet(leader(workers_peers.serve("b", 0, None, print)), "a") as fleet:
        assert [fleet.call("b", is_folder, path=path) for path in ("there", "absent")] == [True, False]


def test_a_shell_has_no_time_limit_and_ends_when_the_worker_closes(workers_peers, monkeypatch):
    monkeypatch.setattr("raybootstrap.transport.peers.HANDSHAKE_SECONDS", 2)
    fleet = PeerFleet(leader(workers_peers.serve("b", 0, None, print)), "a")
    with fleet.open_stream(fleet.hosts["b"]).channel as shell:
        threading.Timer(2.5, shell.sendall, [b"echo late; cat\n"]).start()
        assert shell.read(5) == b"late\n"
        shell.settimeout(10)
        shell.sendall(b"hello")
        assert shell.recv(5) == b"hello"
        workers_peers.close()
        assert shell.recv(1) == b""


@pytest.mark.parametrize(("key", "name"), [("another", "b"), ("key", "a")])
def test_another_job_or_another_host_is_not_taken_for_the_worker(workers_peers, key, name):
    fleet = PeerFleet(leader(workers_peers.serve("b", 0, None, print), key), None)
    with pytest.raises(Failure, match="what answers there is not that host of this job"):
        fleet.open_stream(Host(name=name, hostname="127.0.0.1"))


def test_only_the_named_caller_is_answered(workers_peers, monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname_ex", lambda name: (name, [], ["127.0.0.9"]))
    with pytest.raises(ConnectionError):
        leader(workers_peers.serve("b", 0, "head", print)).dial("b", LIFELINE)


def test_the_lifeline_carries_signals_and_the_verdict(workers_peers):
    at_worker, at_leader, losses = queue.Queue(), queue.Queue(), queue.Queue()
    worker = Worker(workers_peers, "b", "a", lambda event: None, at_worker.put)
    worker.pass_on(10)
    lifeline = Lifeline(leader(worker.listen(0, None)), "b")
    in_background(lambda: lifeline.hold(lambda: None, at_leader.put, losses.put))
    assert at_leader.get(timeout=10) == 10
    lifeline.pass_on(12)
    assert [at_worker.get(timeout=10) for _ in range(2)] == [10, 12]
    lifeline.announce(Verdict(3, "it failed"))
    result = worker.run(10)
    assert (result.exit_status, result.findings[0].message) == (3, "it failed")
    assert losses.get(timeout=10).code == "host-lost"


@pytest.mark.parametrize(("pause", "cause"), [(0, "the connection was closed"), (2, "it was silent for 1 s")])
def test_a_worker_says_how_it_lost_the_head(workers_peers, monkeypatch, pause, cause):
    for module in ("worker", "lifeline"):
        monkeypatch.setattr(f"raybootstrap.actions.managed.{module}.SILENCE_SECONDS", 1)
    worker = Worker(workers_peers, "b", "a", lambda event: None)
    with leader(worker.listen(0, None)).dial("b", LIFELINE) as connection:
        connection.send_json({})
        assert connection.receive_json() == {"terminating": False, "signals": []}
        time.sleep(pause)
    assert worker.run(10).findings[0].message == f"The head, a, died: {cause}."
