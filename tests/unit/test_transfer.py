"""A sender and a receiver, over a socket in one process."""

import os
import socket
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybootstrap.core.file_entries import Entry
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.transfer import sender, trees
from raybootstrap.onhost.transfer.receiver import Receiver
from raybootstrap.onhost.transfer.wire import Broken, Wire
from raybootstrap.planning import outputs

NAMES = st.sampled_from(["a", "b", "a.y", "é f", "-rf", "\n", "x" * 255, "é" * 126, os.fsdecode(b"\xff"), ".a.part"])
# Bytes are a file, text is a link, and a dict is a folder.
NODES = st.recursive(
    st.sampled_from([b"", b"1", b"2", b"12" * 200_000, "a", "..", "/etc", "../../out"]),
    lambda inside: st.dictionaries(NAMES, inside, max_size=4),
    max_leaves=10,
)
TREES = st.dictionaries(NAMES, NODES, max_size=4)
LARGE = os.urandom(9 << 20)


def make(path, node):
    if isinstance(node, dict):
        path.mkdir()
        for name, inside in node.items():
            make(path / name, inside)
    elif isinstance(node, bytes):
        path.write_bytes(node)
    else:
        path.symlink_to(node)
    return path


def read(path):
    if path.is_symlink():
        return os.readlink(path)
    return {one.name: read(one) for one in path.iterdir()} if path.is_dir() else path.read_bytes()


def move(tree, to, entries=None, renamed=None, on_sent=lambda count: None, spoil=lambda data: data, **options):
    ours, theirs = socket.socketpair()

    def serve():
        with theirs, theirs.makefile("rb") as stream:
            sender.serve(Wire(stream.read, lambda data: theirs.sendall(spoil(data))), tree, on_sent)

    in_background(serve)
    with ours, ours.makefile("rb") as stream:
        receiver = Receiver(Wire(stream.read, ours.sendall), to, **options)
        report = receiver.take(receiver.listing() if entries is None else entries, renamed or {})
        receiver.finish()
    return report


@given(TREES, TREES)
@settings(max_examples=60)
def test_a_mirror_becomes_any_tree_whatever_it_was_and_nothing_is_sent_twice(before, after):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        make(root / "deep", {"out": {}, "mirror": before})
        tree = trees.scan(make(root / "source", after))
        report = move(tree, root / "deep/mirror", is_mirror=True)
        assert read(root / "deep") == {"out": {}, "mirror": after} and not report["failed"]
        assert report["digest"] == trees.digest_of(tree)
        assert move(tree, root / "deep/mirror", is_mirror=True)["moved"] == 0


@given(st.lists(TREES, min_size=2, max_size=3))
@settings(max_examples=60)
def test_merging_hosts_loses_no_file_and_takes_none_twice(nodes):
    with tempfile.TemporaryDirectory() as name:
        found = {host: trees.scan(make(Path(name, host), node)) for host, node in zip("xyz", nodes, strict=False)}
        listings = {host: tree.entries for host, tree in found.items()}
        alike = outputs.to_compare(listings)
        digests = {host: {one: trees.digest(found[host].path(one)) for one in own} for host, own in alike.items()}
        shares, merged = outputs.merge(listings, digests), Path(name, "merged")
        reports = [move(found[host], merged, *share) for host, share in shares.items()]
        assert not any(report["failed"] for report in reports)
        for host, tree in found.items():
            for one in (one for one in tree.entries if one.kind != "folder"):
                assert read(merged / shares[host].renamed.get(one.name, one.name)) == read(Path(tree.path(one.name)))
        assert len(trees.scan(merged).entries) == sum(len(share.entries) for share in shares.values())
        assert not shares["x"].renamed


def test_no_name_writes_outside(tmp_path):
    make(tmp_path / "root", {"secret": b"s", "out": {}, "to": {"mine": "../out"}})
    root, names = tmp_path / "root", ["../out/a", "/tmp/a", "mine/a", "link/a", "a/../../out/a", "a\0"]
    entries = [Entry("link", "link", target="../out"), *(Entry(name, "file", 1) for name in names)]
    report = move(trees.Tree("", entries, [], [], dict.fromkeys(names, str(root / "secret"))), root / "to")
    assert [name for name, _ in report["failed"]] == names and read(root / "out") == {}


def test_only_what_is_on_offer_is_sent(tmp_path):
    make(tmp_path / "root", {"secret": b"s", "offered": {}})
    report = move(
        trees.scan(tmp_path / "root/offered"), tmp_path / "to", [Entry("../secret", "file")], {"../secret": "s"}
    )
    assert report["failed"] == [("../secret", "it is not on offer")]


def test_a_transfer_that_is_cut_short_leaves_no_file_and_goes_on_from_where_it_was(tmp_path):
    tree, sent = trees.scan(make(tmp_path / "source", {"large": LARGE})), []

    def cut(data):
        sent.append(len(data))
        if sum(sent) > 5 << 20:
            raise KeyboardInterrupt
        return data

    with pytest.raises(Broken):
        move(tree, tmp_path / "to", spoil=cut)
    assert not (tmp_path / "to/large").exists()
    assert move(tree, tmp_path / "to")["moved"] < 5 << 20 and read(tmp_path / "to") == {"large": LARGE}


def test_damage_on_the_way_is_named_and_leaves_the_old_file(tmp_path):
    tree, to = trees.scan(make(tmp_path / "source", {"f": b"new text"})), make(tmp_path / "to", {"f": b"old"})
    report = move(tree, to, spoil=lambda data: data.replace(b"new text", b"nez text"))
    assert report["failed"] == [("f", "it arrived damaged")] and read(to) == {"f": b"old"}


@pytest.mark.parametrize(("how", "times"), [("rename", 1000), ("in place", 1), ("in place", 1000)])
def test_a_file_that_changes_meanwhile_arrives_as_one_version_or_is_named(tmp_path, monkeypatch, how, times):
    monkeypatch.setattr(sender, "PAUSE_SECONDS", 0)
    source, versions = make(tmp_path / "source", {"f": bytes(1 << 20)}), iter(range(1, times + 1))

    def change(count):
        if count and (version := next(versions, 0)):
            (source / ("new" if how == "rename" else "f")).write_bytes(bytes([version]) * (1 << 20))
            if how == "rename":
                (source / "new").replace(source / "f")

    report = move(trees.scan(source), tmp_path / "to", on_sent=change)
    if (how, times) == ("in place", 1000):
        assert report["failed"] == [("f", "it kept changing while it was read")] and read(tmp_path / "to") == {}
    else:
        assert read(tmp_path / "to") == {"f": bytes([how == "in place"]) * (1 << 20)}


def test_a_file_that_has_grown_since_it_was_listed(tmp_path):
    tree, to = trees.scan(make(tmp_path / "source", {"log": b"one"})), make(tmp_path / "to", {"log": b"one"})
    (tmp_path / "source/log").write_bytes(b"one two")
    assert move(tree, to)["moved"] == 4 and read(to) == {"log": b"one two"}


def test_two_transfers_of_one_file_to_one_place(tmp_path):
    tree, both = trees.scan(make(tmp_path / "source", {"large": LARGE})), threading.Barrier(2)
    met = [True, True]
    runs = [
        in_background(
            lambda: move(tree, tmp_path / "to", on_sent=lambda n: met.pop() and both.wait(30) if met else None)
        )
        for _ in range(2)
    ]
    assert not any(run.result(60)["failed"] for run in runs) and read(tmp_path / "to") == {"large": LARGE}


def test_what_is_copied_of_links_and_what_is_said_to_be_left(tmp_path):
    inside = {"step-5": {"w": b"w"}, "latest": "step-5", "blob": "../blob", "data": "../data", "gone": "nowhere"}
    root = make(tmp_path / "root", {"blob": b"b", "data": {"d": b"d"}, "out": inside})
    os.mkfifo(root / "out/pipe")
    tree = trees.scan(root, "out", keeps_links=False)
    move(tree, tmp_path / "to")
    assert read(tmp_path / "to/out") == {"step-5": {"w": b"w"}, "latest": "step-5", "blob": b"b"}
    assert [name for name, _ in tree.skipped] == ["out/data", "out/gone", "out/pipe"]
    assert [one.name for one in trees.scan(root / "out", "data", keeps_links=False).entries] == ["data", "data/d"]
