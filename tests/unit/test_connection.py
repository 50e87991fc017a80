"""The one kind of connection between hosts, and the services' calls over it, on the loopback."""

import contextlib
import io
import os
import queue
import random
import select
import socket
import ssl
import time
from functools import partial

import pytest

from raybootstrap.core.cluster import messages
from raybootstrap.onhost.rpc import connection as link
from raybootstrap.onhost.rpc import frames, service_calls
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.transport import keys

KEY = link.Key(keys.new_key(), "test")
ANOTHER = link.Key(keys.new_key(), "test")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server
        server.shutdown(socket.SHUT_RDWR)


def serving(listener, talk, key=KEY, **options):
    Task(lambda: link.serve(listener, key, talk, **options))
    return listener.getsockname()


def echo(connection):
    while True:
        connection.send_json(connection.receive_json())


def answering_once(listener, answer):
    def run():
        with listener.accept()[0] as stream:
            stream.sendall(answer(stream.recv(10_000)))
            stream.recv(100)

    Task(run)
    return listener.getsockname()


def test_values_make_the_round_trip(listener):
    with link.dial(serving(listener, echo), KEY, 10) as connection:
        for value in (None, {"a": [1, "é\n"]}, "x" * 3_000_000):
            connection.send_json(value)
            assert connection.receive_json() == value


def test_a_listener_with_another_key_is_told_nothing(listener):
    with pytest.raises(link.WrongPeer, match="does not have this cluster's key"):
        link.dial(serving(listener, echo), ANOTHER, 10)


@pytest.mark.parametrize("has_a_key", [False, True])
def test_a_caller_that_does_not_check_the_listener_and_lacks_the_key_is_not_served(listener, tmp_path, has_a_key):
    served, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([KEY.protocol])
    if has_a_key:
        (tmp_path / "key").write_text(ANOTHER.pem)
        context.load_cert_chain(tmp_path / "key")
    address = serving(listener, served.append)
    with contextlib.suppress(ssl.SSLError), context.wrap_socket(socket.create_connection(address, 10)) as stream:
        assert stream.recv(1) == b""
    assert not served


def test_another_service_with_the_same_key_is_named(listener):
    with pytest.raises(link.WrongPeer, match="another service, or another release"):
        link.dial(serving(listener, echo), KEY._replace(purpose="barrier"), 10)


@pytest.mark.parametrize(
    "pair",
    [(KEY.pem, keys.for_host(KEY.pem, "10.0.0.7")), (keys.derived_key("secret"), keys.derived_key("secret"))],
    ids=["of two hosts", "of one secret"],
)
def test_keys_that_were_made_apart_fit(listener, pair):
    ours, theirs = (link.Key(pem, "test") for pem in pair)
    with link.dial(serving(listener, echo, theirs), ours, 10) as connection:
        connection.send_json(1)
        assert connection.receive_json() == 1
    with pytest.raises(link.WrongKey):
        link.dial(listener.getsockname(), link.Key(keys.derived_key("another"), "test"), 10)


def test_one_thread_reads_while_another_writes(listener):
    def mirror(connection):
        while data := connection.recv(1 << 16):
            connection.sendall(data)

    data = os.urandom(20 << 20)
    with link.dial(serving(listener, mirror), KEY, 30) as connection:
        Task(lambda: connection.sendall(data))
        assert connection.read(len(data)) == data


def test_callers_that_stall_are_dropped_to_make_room(listener, monkeypatch):
    monkeypatch.setattr(link, "MOST_UNPROVEN", 3)
    address = serving(listener, echo, handshake_seconds=600)
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(10)]
        open_ones = set(stalled)
        while len(open_ones) > 3:
            dropped = select.select(open_ones, [], [], 10)[0]
            assert dropped
            open_ones -= set(dropped)
        with link.dial(address, KEY, 10) as connection:
            connection.send_json(1)
            assert connection.receive_json() == 1


def test_no_bytes_make_the_frame_parser_do_more_than_refuse():
    chance, sound = random.Random(0), frames.pack_json({"kind": "Heartbeat", "values": [1.5, None, "é"]})
    deep = frames.pack_frame(frames.JSON, b"[" * 100_000)
    refused = 0
    for _ in range(int(os.environ.get("FUZZ_RUNS", "5000"))):
        data = bytearray(chance.choices([sound, chance.randbytes(9), deep], [100, 10, 1])[0])
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        stream = io.BytesIO(data)

        def read(size, stream=stream):
            assert size <= frames.MOST_FRAME_BYTES
            return stream.read(size)

        try:
            frames.read_json(read)
        except frames.BadFrame:
            refused += 1
    assert refused


def test_another_program_is_named(listener):
    with pytest.raises(link.WrongPeer, match="something else answers"):
        link.dial(answering_once(listener, lambda greeting: b"HTTP/1.1 400 Bad Request\r\n" * 3), KEY, 10)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (frames.HEADER.pack(frames.JSON, frames.MOST_FRAME_BYTES + 1), "something else has written"),
        (frames.pack_frame(b"?", b"1"), "something else has written"),
        (frames.pack_frame(frames.JSON, b"{\xff"), "something else has written"),
        (frames.pack_frame(frames.JSON, b"1234")[:-1], "the connection ended"),
    ],
)
def test_a_bad_frame_is_a_failed_connection(listener, data, why):
    address = serving(listener, lambda connection: connection.sendall(data))
    with link.dial(address, KEY, 10) as connection, pytest.raises(frames.BadFrame, match=why):
        connection.receive_json()


def test_a_listener_that_says_nothing_is_given_up(listener):
    with pytest.raises(TimeoutError):
        link.dial(listener.getsockname(), KEY, 0.1)


def test_a_caller_that_says_nothing_is_dropped_and_delays_nobody(listener):
    address = serving(listener, echo, handshake_seconds=2)
    with socket.create_connection(address, 10) as silent, link.dial(address, KEY, 10) as connection:
        assert silent.recv(1) == b""
        time.sleep(0.2)
        connection.send_json(1)
        assert connection.receive_json() == 1


def test_a_caller_from_another_address_is_not_answered(listener):
    with pytest.raises(ConnectionError):
        link.dial(serving(listener, echo, admits=lambda address: address != "127.0.0.1"), KEY, 10)


def test_closing_wakes_a_thread_that_reads(listener):
    connection = link.dial(serving(listener, echo), KEY, 60)
    reading = Task(lambda: connection.read(1))
    time.sleep(0.2)
    assert Task(lambda: [connection.close()]).wait(10)
    assert reading.wait(10) == b""


def test_serving_ends_when_nobody_calls(listener):
    listener.settimeout(0.05)
    link.serve(listener, KEY, echo)


@pytest.fixture
def node(listener, tmp_path):
    (tmp_path / "tls.pem").write_text(keys.new_key())
    ports = {"client": listener.getsockname()[1] - 1}
    return {"temp_dir": str(tmp_path), "ports": ports, "address": "127.0.0.1", "head_address": "127.0.0.1:1"}


def start_service(listener, node, answer, accepted=None):
    def talk(connection):
        if accepted:
            accepted.put(connection)
        service_calls.answer_requests(answer, connection)

    serving(listener, talk, service_calls.key_of(node))


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        (messages.Heartbeat("a", "10.0.0.1", 2.0), 1.5),
        (messages.Heartbeat("a", "10.0.0.1", 2.0), None),
        (messages.HasQuorum(), False),
        (messages.ReloadMembers(), None),
        (messages.Describe(), []),
        (messages.EndProcesses("job", (1, 2)), messages.HostAfterAttempt(True, 3.0)),
        (messages.ListArchive(True, []), {"job": messages.ArchivedJob((1, 2), (0.5,), True, {"0": 7})}),
    ],
)
def test_a_request_and_its_reply_keep_their_types(listener, node, asked, reply):
    seen = []
    start_service(listener, node, lambda request, seconds: seen.append((request, seconds)) or reply)
    assert ServiceClient.call_head(node, asked) == reply
    assert seen == [(asked, 9.5)]


@pytest.mark.parametrize(
    ("error", "kind", "code", "words"),
    [
        (Refusal("No such job", "List them.", "job-unknown"), Refusal, "job-unknown", "No such job"),
        (KeyError("x"), Refusal, "internal-error", "KeyError"),
        (Unanswered("late"), Unanswered, "host-refused", "no answer within 10 s"),
    ],
)
def test_a_services_error_reaches_the_caller(listener, node, error, kind, code, words):
    def fail(request, seconds):
        raise error

    start_service(listener, node, fail)
    with pytest.raises(Refusal, match=words) as caught:
        ServiceClient.call_head(node, messages.HasQuorum())
    assert (caught.type, caught.value.code) == (kind, code)


def test_a_connection_is_kept_and_replaced_once_the_service_closes_it(listener, node):
    accepted = queue.Queue()
    start_service(listener, node, lambda request, seconds: True, accepted)
    with contextlib.closing(ServiceClient.of_head(node)) as client:
        ask = partial(client.call, messages.HasQuorum())
        assert ask() and ask() and accepted.qsize() == 1
        accepted.get().close()
        assert ask() and accepted.qsize() == 1


def test_a_silent_service_is_unanswered(node):
    with pytest.raises(Unanswered, match="timed out"):
        ServiceClient.call_head(node, messages.HasQuorum(), 0.1)


def test_another_clusters_service_is_unanswered(listener, node):
    serving(listener, echo)
    with pytest.raises(Unanswered, match="this cluster's key"):
        ServiceClient.call_head(node, messages.HasQuorum())


@pytest.mark.parametrize(("data", "error"), [(b"", type(None)), (b"j", frames.BadFrame)])
def test_a_caller_that_hangs_up_is_an_error_only_within_a_request(listener, data, error):
    outcomes = queue.Queue()

    def talk(connection):
        try:
            outcomes.put(service_calls.answer_requests(pytest.fail, connection))
        except OSError as problem:
            outcomes.put(problem)

    with link.dial(serving(listener, talk), KEY, 10) as connection:
        connection.sendall(data)
    assert isinstance(outcomes.get(timeout=10), error)
