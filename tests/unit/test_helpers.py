"""The helpers through which the head asks its hosts, as real processes on the loopback."""

import json
import os
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from raybootstrap.core.cluster.messages import StartHelper
from raybootstrap.core.findings import Failure
from raybootstrap.core.names import NODE_DIR_VARIABLE
from raybootstrap.onhost.facts import network
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node import helper
from raybootstrap.onhost.node.helper_hosts import HelperHosts
from raybootstrap.onhost.rpc import connection, server, service_calls
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task
from raybootstrap.transport import keys
from tests.bed.machine import CHECKOUT
from tests.bed.site import eventually

OPERATIONS = """
import os, threading
from raybootstrap.onhost.rpc.session import operation
released = threading.Event()
pid = operation()(lambda session: os.getpid())
wait = operation()(lambda session: released.wait())
release = operation()(lambda session, text: released.set() or text)
no_json = operation()(lambda session: {1})
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    code = tmp_path / "code"
    code.mkdir()
    (code / "raybootstrap").symlink_to(CHECKOUT / "raybootstrap")
    (code / "__main__.py").write_text(code_cache.ENTRY)
    (code / "for_test.py").write_text(OPERATIONS)
    (tmp_path / "tls.pem").write_text(keys.new_key())
    monkeypatch.setenv(NODE_DIR_VARIABLE, str(tmp_path))
    monkeypatch.setattr(helper.job_files, "staged", lambda node, job: SimpleNamespace(code=code))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stored = json.loads(next((CHECKOUT / "tests/released/v1").rglob("nodes/*.json")).read_text())
        ports = {**stored["ports"], "client": listener.getsockname()[1] - 1}
        node = {**stored, "temp_dir": str(tmp_path), "address": "127.0.0.1", "ports": ports}
        (tmp_path / "node.json").write_text(json.dumps(node))

        def talk(caller):
            service_calls.answer_requests(lambda request, seconds: helper.start(node, request, caller), caller)

        Task(lambda: connection.serve(listener, service_calls.key_of(node), talk))
        with HelperHosts(node, "job", {"a": "127.0.0.1"}) as hosts:

            def ask(function, seconds=30, **arguments):
                request = server.Request(module="for_test", function=function, arguments=arguments)
                return hosts.exchange("a", request, seconds)["value"]

            yield SimpleNamespace(hosts=hosts, ask=ask, node=node)
        listener.shutdown(socket.SHUT_RDWR)


def test_a_call_that_hangs_holds_up_no_other_and_its_late_reply_is_dropped(host):
    with pytest.raises(Failure, match="did not answer"):
        host.ask("wait", seconds=0.1)
    waiting = Task(lambda: host.ask("wait"))
    assert host.ask("release", text="caf\udce9") == "caf\udce9" and waiting.wait(30) is True


def test_a_helper_that_is_killed_fails_its_calls_and_is_started_again(host):
    first = host.ask("pid")
    os.kill(first, signal.SIGSTOP)
    waiting = Task(lambda: host.ask("wait", seconds=600))
    assert waiting.wait(0.5) is None
    os.kill(first, signal.SIGKILL)
    with pytest.raises(Failure) as failure:
        waiting.wait(30)
    assert failure.value.findings[0].code == "host-unreachable" and host.ask("pid") != first


def test_calls_that_come_at_once_share_one_helper(host):
    calls = [Task(lambda: host.ask("pid")) for _ in range(4)]
    assert {call.wait(60) for call in calls} == {host.ask("pid")}


def test_a_reply_that_is_no_json_is_our_bug_and_not_the_hosts(host):
    reply = host.hosts.exchange("a", server.Request(module="for_test", function="no_json", arguments={}), 30)
    assert reply["problem"]["code"] == "internal-error"


def test_a_helper_ends_with_its_caller_and_stays_ended(host):
    pid = host.ask("pid")
    host.hosts.close()
    eventually(lambda: not processes.look_up(pid))
    with pytest.raises(Failure, match="has been ended"):
        host.ask("pid")


def test_a_helper_proves_its_caller_again_and_listens_nowhere(host):
    stream = service_calls.ServiceClient.start_helper(host.node, "127.0.0.1", StartHelper("job", 45), 30)
    with stream, pytest.raises(connection.WrongKey):
        connection.Connection(stream, connection.Key(keys.new_key(), "helper"), False, 30)
    opened = {os.readlink(path) for path in Path(f"/proc/{host.ask('pid')}/fd").iterdir()}
    assert len([name for name in opened if name.startswith("socket:")]) == 1
    assert not opened & network.listening_sockets().keys()


def test_a_helper_that_cannot_start_fails_the_call_at_once(host, tmp_path):
    (tmp_path / "code/__main__.py").write_text("raise SystemExit(1)")
    with pytest.raises(Failure, match="can't reach it"):
        host.ask("pid")


def test_two_claims_never_get_one_port_and_a_claim_ends_with_its_holder(host):
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        node = {**host.node, "ports": {"first_master": port, "last_master": port}}
        with pytest.raises(Refusal, match="all in use"):
            master_port.claim(node)
    with master_port.claim(node).lock:
        node_state.current()
        with pytest.raises(Refusal, match="all in use"):
            master_port.claim(node)
    claim = master_port.claim(node)
    with claim.lock:
        assert claim.port == port
