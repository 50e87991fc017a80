"""What `push` says when files do not arrive."""

import os

import pytest

from raybootstrap.actions.files import push, push_check
from raybootstrap.core.findings import Failure
from raybootstrap.model.events import Progress
from tests.unit.local_hosts import codes
from tests.unit.test_transfer import make, read

FILES = {"one": b"1", "two": b"2"}


@pytest.fixture
def states():
    """Maps each host to the last thing that was said of it."""
    return {}


@pytest.fixture
def run(local_hosts, states, tmp_path, monkeypatch):
    monkeypatch.setattr(push, "_addresses", lambda fleet, emit: (dict.fromkeys(fleet.hosts, "127.0.0.1"), []))
    source = make(tmp_path / "source", FILES)

    def emit(event):
        if isinstance(event, Progress):
            states[event.host] = event.text, event.succeeded

    return lambda destination="data": push.push(local_hosts, source, destination, emit)


@pytest.mark.parametrize(("blocked", "state"), [(["one"], "partly copied"), (["one", "two"], "not copied")])
def test_what_the_head_can_not_write_is_its_fault_and_is_copied_nowhere(local_hosts, run, states, blocked, state):
    for name in blocked:
        (local_hosts.root / "h/data" / name).mkdir(parents=True)
    [finding] = run().findings
    assert (finding.code, finding.hosts) == ("transfer-failed", ("h",))
    assert "one: a folder has its name" in finding.message and finding.remedy.startswith("Fix that on h")
    assert states == dict.fromkeys("abc", (state, False))
    assert read(local_hosts.root / "a/data").keys() == FILES.keys() - blocked


def test_a_file_that_can_not_be_read_here_blames_no_host(run, states, tmp_path, monkeypatch):
    monkeypatch.setattr(push_check, "check", lambda *_: os.unlink(tmp_path / "source/one") or [])
    result = run()
    assert codes(result, "error") == {"transfer-failed": ""}
    assert "one: it was deleted meanwhile" in result.findings[0].message
    assert states == dict.fromkeys("abc", ("partly copied", False))


def test_a_worker_that_can_not_write_fails_alone(local_hosts, run, states):
    (local_hosts.root / "b/data/one").mkdir(parents=True)
    assert codes(run(), "error") == {"transfer-failed": "b"}
    assert states == {"a": ("copied", True), "b": ("not copied", False), "c": ("copied", True)}


def test_a_file_in_the_folders_place_on_the_head_is_named(local_hosts, run, states):
    make(local_hosts.root / "h/data", {"file": b"in the way"})
    with pytest.raises(Failure, match="h/data/file is not a folder") as caught:
        run("data/file/set")
    assert codes(caught.value, "error") == {"host-refused": "h"}
    assert states == dict.fromkeys("abc", ("not copied", False))
