"""The control machine falls silent during a check, and its connections stay open."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from raybootstrap.actions.checks import check_connections, trial_job
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.trial import GpuSlot
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.trials import mailbox, trial_files
from raybootstrap.onhost.trials.driver import TrialDriver

LEASE_SECONDS = 2
SESSION = f"""
import pathlib, sys
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.trials import mailbox

mailbox._files = lambda session, job: mailbox.TrialFiles(pathlib.Path(sys.argv[1]))
mailbox.LEASE_SECONDS, server.IDLE_TICK_SECONDS = {LEASE_SECONDS}, 0.1
server.serve({{}})
"""


class PipedHost(Hosts):
    """A real session, on pipes that are never closed."""

    def __init__(self, folder):
        self.folder, self.logins = folder, SimpleNamespace(is_open=lambda host: True)
        command = [sys.executable, "-c", SESSION, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process.stdin.write(b'{"cluster": "lab", "host": "a"}\n')

    def exchange(self, host, request, seconds):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        reply = next(line for line in self.process.stdout if line.startswith(server.REPLY_MARK))
        return json.loads(reply.removeprefix(server.REPLY_MARK))


@pytest.fixture
def host(tmp_path):
    host = PipedHost(tmp_path / "trials")
    with host.process:
        host.call("a", mailbox.take_charge, job="check")
        yield host
        host.process.kill()


def test_ranks_lose_their_director_once_the_control_machine_is_silent(host, monkeypatch):
    monkeypatch.setattr(check_connections, "KEEP_ALIVE_SECONDS", LEASE_SECONDS / 8)
    with check_connections.kept_alive(host, ["a"]):
        time.sleep(2 * LEASE_SECONDS)
        assert trial_files.process_of(trial_files.TrialFiles(host.folder).director())
    host.process.wait(60)
    assert not trial_files.process_of(trial_files.TrialFiles(host.folder).director())


def test_after_the_check_a_session_may_be_idle(host):
    host.call("a", mailbox.finish, job="check", status=0)
    time.sleep(2 * LEASE_SECONDS)
    assert host.process.poll() is None


class FlakyHosts(Hosts):
    """The `dropped` hosts miss the test's call, and the `silent` ones the ping after it."""

    def __init__(self, dropped, silent):
        self.inventory, self.logins = SimpleNamespace(head="a"), SimpleNamespace(is_open=lambda host: True)
        self.unanswered, self.finished = {"follow": dropped, "ping": silent}, set()

    def exchange(self, host, request, seconds):
        if host in self.unanswered.get(request["function"], ""):
            raise Failure(error("host-unreachable", [host], "It did not answer.", ""))
        if request["function"] == "finish":
            self.finished.add(host)
        return server.Reply(value=[], problem=None, ignored=[])


def run_check(fleet, tested, launch):
    job = trial_job.TrialJob(fleet, CheckOptions(), lambda event: None, name="check")
    job.members, job.slots = [SimpleNamespace(name=name) for name in tested], [GpuSlot(name, 0) for name in tested]
    job._make_sure_it_can_run = job._end = job._cluster = mock.Mock()
    with (
        mock.patch.object(trial_job.submit, "launch", launch),
        pytest.raises(Failure) as caught,
        job.started("gloo", TrialDriver) as driver,
    ):
        driver.await_ranks()
    return [(finding.code, "".join(finding.hosts)) for finding in caught.value.findings]


@pytest.mark.parametrize(
    ("tested", "dropped", "silent", "blamed"),
    [
        ("abc", "abc", "abc", ("host-unreachable", "")),
        ("abc", "abc", "", ("host-unreachable", "")),
        ("abc", "c", "c", ("host-lost", "c")),
        ("bc", "bc", "bc", ("host-lost", "bc")),
        ("a", "a", "a", ("host-unreachable", "a")),
    ],
    ids=["cut off", "back again", "one host died", "the head still answers", "no way to tell"],
)
def test_a_host_is_lost_only_if_it_stays_silent_while_another_answers(tested, dropped, silent, blamed):
    fleet = FlakyHosts(dropped, silent)
    assert run_check(fleet, tested, lambda *_: SimpleNamespace(findings=[])) == [blamed]
    assert fleet.finished == set(tested) - set(silent)


def test_sessions_are_released_when_the_job_is_refused():
    fleet, refusal = FlakyHosts("", ""), Failure(error("host-refused", ["a"], "No space.", ""))
    assert run_check(fleet, "ab", mock.Mock(side_effect=refusal)) == [("host-refused", "a")]
    assert fleet.finished == {"a", "b"}
