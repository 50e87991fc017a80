"""The lines between the control machine, the hosts and Ray."""

import dataclasses
import errno
import inspect
import re
import subprocess
import sys

import pytest

from raybootstrap import Cluster
from raybootstrap.cli import job_file
from raybootstrap.cli.options import JobOptions
from raybootstrap.core import debug
from raybootstrap.core.findings import Failure
from raybootstrap.model.jobs import JobRequest
from raybootstrap.onhost.ray_adapter import private_api
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.session import Session, operation
from tests.bed.machine import CHECKOUT

MISTAKES = """
from raybootstrap.core.jobs.protocol import Event, unhandled
from raybootstrap.core.jobs.records import JobState
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.rpc.hosts import Hosts

def use(hosts: Hosts, event: Event) -> None:
    hosts.call("a", lifecycle.stop, is_locked=True)["left"]
    hosts.call("a", lifecycle.stop, is_lokced=True)  # wrong
    hosts.call("a", lifecycle.stop, is_locked="yes")  # wrong
    hosts.call("a", lifecycle.stop)["lefts"]  # wrong
    hosts.call_each("ab", job_store.find)  # wrong
    JobState("runing")  # wrong
    if event["kind"] != "line":
        unhandled(event)  # wrong
"""
IMPORT_ALL = """
import importlib, pathlib, sys, unittest.mock
assert sys.version_info[:2] == (3, 8)
for name in "ray ray.util ray.util.placement_group ray.util.scheduling_strategies ray.exceptions".split():
    sys.modules[name] = unittest.mock.MagicMock()
sys.modules["ray._private.runtime_env.plugin"] = unittest.mock.MagicMock(RuntimeEnvPlugin=object)
for folder in ("core", "onhost", "job"):
    for file in sorted(pathlib.Path("raybootstrap", folder).rglob("[!_]*.py")):
        print(importlib.import_module(".".join(file.with_suffix("").parts)).__name__)
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.rpc.session import Session
print(*(job["state"] for job in job_store.list_jobs(Session({}, "lab", "gpu01"))))
"""


def test_a_misspelt_key_or_argument_fails_mypy(tmp_path):
    (file := tmp_path / "mistakes.py").write_text(MISTAKES)
    done = subprocess.run([sys.executable, "-m", "mypy", file], cwd=CHECKOUT, capture_output=True, text=True)
    wrong = {number for number, line in enumerate(MISTAKES.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"mistakes.py:(\d+): error", done.stdout))) == wrong, done.stdout


def test_python_3_8_imports_what_hosts_get_and_reads_their_records():
    """No supported Ray runs on 3.8, so only Ray is stood in for."""
    subprocess.run([CHECKOUT / ".ci/install-python", "3.8"], check=True)
    python, env = CHECKOUT / ".venv/pythons/3.8/bin/python3", {"HOME": "tests/released/v1/gpu01/home/trainer"}
    done = subprocess.run([python, "-BS", "-c", IMPORT_ALL], cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("succeeded failed stopped lost\n") and done.stdout.count("\n") > 90, done.stderr


def test_rays_private_api_is_used_in_one_place():
    private = re.compile(r"\bray\.(_|scripts|dashboard\b(?!_))")
    users = [file.name for file in (CHECKOUT / "raybootstrap").rglob("*.py") if private.search(file.read_text())]
    used = re.findall(r"from (ray\.\S+) import", inspect.getsource(private_api))
    # daemons.py only names modules, for the probe to try.
    assert sorted(users) == ["daemons.py", "private_api.py"]
    assert all(any(path.startswith(module) for path in private_api.NEEDED) for module in used)


def test_a_jobs_options_have_one_name_and_default_everywhere():
    only_flags = ("env_file", *job_file.ONLY_FLAGS)
    flags = {field.name: field.default for field in dataclasses.fields(JobOptions) if field.name not in only_flags}
    keywords = {name: one.default for name, one in inspect.signature(Cluster.submit).parameters.items()}
    assert keywords.keys() - {"self", "command", "detach"} == flags.keys()
    assert flags.pop("runtime_env") is keywords["runtime_env"] is None
    for name, default in flags.items():
        assert (default or None) == (keywords[name] or None) == (JobRequest.model_fields[name].default or None), name


class Here(Hosts):
    def exchange(self, host, request, seconds):
        return server.answer(Session({}, "lab", host), request)


@operation()
def misbehave(session, *, secret):
    problems = {"bug": KeyError("x"), "odd": OSError(errno.EBADF, "Bad"), "full": OSError(errno.ENOSPC, "No space")}
    if session.host in problems:
        raise problems[session.host]
    return len(secret)


def test_errors_come_back_beside_values_and_our_own_bug_is_no_hosts_fault():
    outcomes = Here().call_each(["bug", "odd", "full", "fine"], misbehave, secret="abc")
    assert outcomes.values == {"fine": 3}
    assert [(one.code, one.hosts) for one in outcomes.findings] == [
        ("internal-error", ()),
        ("internal-error", ()),
        ("host-refused", ("full",)),
    ]
    with pytest.raises(Failure, match="KeyError"):
        outcomes.or_raise()


def test_the_debug_log_has_calls_and_ignored_errors_but_no_secrets(monkeypatch):
    lines = []
    monkeypatch.setattr(debug, "_listeners", [lines.append])
    Here().call("fine", misbehave, secret="hunter2")
    with debug.ignoring(OSError, because="it is a test"):
        raise OSError("can't reach http://me:hunter2@proxy:3128")
    assert "fine: test_boundaries.misbehave(secret=...) answered" in lines[0]
    assert lines[1] == "ignored OSError: can't reach http://(hidden)@proxy:3128 (it is a test)"
