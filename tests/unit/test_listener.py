"""The network test's listener and its dials, on the loopback."""

import select
import socket

import pytest

from raybootstrap.model import facts
from raybootstrap.onhost.network import dial, listener
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system.timeouts import Task

SESSION = Session({}, "lab", "a")


@pytest.fixture
def target():
    session = Session({}, "lab", "b")
    own = session.state(listener.Listener)
    yield dial.at("127.0.0.1", {"port": own.listen("127.0.0.1"), "key": own.key})
    listener.close_ports(session)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def outcome(target, **changes):
    return dial.greet(SESSION, targets=[{**target, **changes}])[0]["outcome"]


def test_many_peers_are_greeted_at_once_while_one_says_nothing(target):
    with socket.create_connection(("127.0.0.1", target["port"])):
        answers = dial.greet(SESSION, targets=[target] * 200)
    assert answers == [{"outcome": "ok", "source": "127.0.0.1", "stalled": False, "clock_ahead": 0}] * 200


def test_the_facts_hold_what_a_dial_needs():
    assert facts.Listener.model_fields.keys() == listener.Credentials.__annotations__.keys()


def test_the_speed_is_measured_only_with_the_key(target):
    assert dial.measure(SESSION, target=target) > 0
    assert dial.measure(SESSION, target={**target, "key": "another"}) == 0
    assert outcome(target) == "ok"


def test_another_listener_is_a_stranger(target):
    assert outcome(target, key="another") == "stranger"


@pytest.mark.parametrize(
    "said",
    [listener.opening("another", listener.FLOOD), listener.opening("another", listener.GREET), b"\xff" * 50, b""],
    ids=["flood", "greet", "garbage", "silence"],
)
def test_a_caller_without_the_key_gets_nothing_and_is_dropped(target, said, monkeypatch):
    monkeypatch.setattr(listener, "OPENING_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", target["port"]), 10) as stream:
        stream.sendall(said)
        assert stream.recv(1) == b""
    monkeypatch.undo()
    assert outcome(target) == "ok"


def test_a_server_that_reads_lines_is_a_stranger(target, server):
    def answer():
        with server.accept()[0] as stream, stream.makefile("rb") as lines:
            lines.readline()
            stream.sendall(b"HTTP/1.1 400 Bad Request\r\n")

    Task(answer)
    assert outcome(target, port=server.getsockname()[1]) == "stranger"


def test_silence_is_a_drop_unless_the_port_is_only_connected_to(target, server, monkeypatch):
    monkeypatch.setattr(dial, "ANSWER_SECONDS", 0.1)
    port = server.getsockname()[1]
    assert (outcome(target, port=port), outcome(dial.bare("127.0.0.1", port))) == ("dropped", "ok")


@pytest.mark.parametrize(
    ("source", "most_bytes", "expected"),
    [("127.0.0.2", 1 << 20, ("translated", False)), ("127.0.0.1", 1500, ("ok", True))],
)
def test_a_path_that_changes_the_address_or_drops_large_packets_is_seen(
    target, server, monkeypatch, source, most_bytes, expected
):
    def relay():
        with (
            server.accept()[0] as near,
            socket.create_connection(("127.0.0.1", target["port"]), 10, (source, 0)) as far,
        ):
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if len(data) <= most_bytes:
                    (far if ready is near else near).sendall(data)

    monkeypatch.setattr(dial, "ANSWER_SECONDS", 2)
    Task(relay)
    (answer,) = dial.greet(SESSION, targets=[{**target, "port": server.getsockname()[1]}])
    assert (answer["outcome"], answer["stalled"]) == expected
