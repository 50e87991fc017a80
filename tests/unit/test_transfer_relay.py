"""Files that are passed on while they arrive: from a slow source, through one host, to another."""

import os
import threading

import pytest

from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import operations, peers, room, sender, trees
from raybootstrap.onhost.transfer.wire import Broken
from raybootstrap.transport import keys
from tests.bed.site import eventually

KEY = keys.new_key()
LARGE = os.urandom(room.RESUMED_FROM_BYTES + 12345)
FILES = {"a-small": b"1", "b-empty": b"", "c-large": LARGE, "d-last": b"2"}


@pytest.fixture
def folders(tmp_path):
    made = [tmp_path / name for name in ("source", "first", "second")]
    for folder in made:
        folder.mkdir()
    for name, content in FILES.items():
        (made[0] / name).write_bytes(content)
    return made


def relay(folders, halfway=lambda: None):
    """Returns both hosts' reports, as futures. The source calls `halfway` in the middle of the large file."""
    source, first, second = folders
    sent, has_called = [], threading.Event()

    def advance(count):
        sent.append(count)
        if sum(sent) > len(LARGE) / 2 and not has_called.is_set():
            has_called.set()
            halfway()

    def pull(session, folder, offer):
        return in_background(lambda: operations.pull_arriving(session, folder=folder, mode=0, source=offer, key=KEY))

    origin = peers.listen(lambda wire: sender.serve(wire, trees.scan(source), advance), "127.0.0.1", KEY)
    middle = Session({}, "lab", "first")
    later = pull(
        Session({}, "lab", "second"), str(second), operations.offer_arriving(middle, address="127.0.0.1", key=KEY)
    )
    return pull(middle, str(first), origin), later


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def await_a_part_on(folder):
    eventually(lambda: room.size_on_disk(room.resumable_draft(str(folder / "c-large"))) > len(LARGE) / 4)


def test_the_second_host_has_a_part_of_a_file_before_the_first_has_all(folders):
    first, second = relay(folders, lambda: await_a_part_on(folders[2]))
    assert second.result(60) == first.result(60) and content(folders[2]) == FILES


@pytest.mark.parametrize("on_the_second", [None, LARGE, LARGE[::-1]], ids=["nothing", "same", "other"])
@pytest.mark.parametrize("on_the_first", [None, LARGE, LARGE[::-1]], ids=["nothing", "same", "other"])
def test_whatever_the_hosts_had_both_end_with_the_source(folders, on_the_first, on_the_second):
    for folder, old in zip(folders[1:], (on_the_first, on_the_second), strict=True):
        if old:
            (folder / "c-large").write_bytes(old)
    first, second = relay(folders)
    assert second.result(60)["digest"] == first.result(60)["digest"] and content(folders[2]) == FILES
    assert (second.result()["moved"] < len(LARGE)) == (on_the_second == LARGE)


def test_a_file_that_is_begun_again_is_never_passed_on_mixed(folders):
    def rewrite():
        await_a_part_on(folders[2])
        with (folders[0] / "c-large").open("r+b") as file:
            file.write(b"another beginning")

    first, second = relay(folders, rewrite)
    assert first.result(60)["failed"] == [] and content(folders[1]) == content(folders[0])
    assert second.result(60)["digest"] != first.result()["digest"] and "c-large" not in content(folders[2])


def test_when_the_source_goes_no_older_file_is_passed_off_as_new(folders):
    def hang_up():
        raise Broken("the laptop is closed")

    (folders[1] / "d-last").write_bytes(b"old")
    first, second = relay(folders, hang_up)
    with pytest.raises(Refusal):
        first.result(60)
    assert [name for name, _ in second.result(60)["failed"]] == ["c-large", "d-last"]
    assert content(folders[2]).keys() == {"a-small", "b-empty"}
