"""Hosts that each write their own share of a job's results, and `fetch` after a restart or a lost host."""

import pytest

from raybootstrap.core.checkpoints import namesakes
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from tests.unit.local_hosts import JOB, START, codes

EXTENSION, WORK = "job-20260101-000100-bbbb", f"~/.raybootstrap/clusters/lab/jobs/{JOB}/work"


@pytest.fixture
def hosts(local_hosts):
    return local_hosts


def restored(hosts, name, role, writers):
    files = [SavedFile(name, 1, 0, 0, "", writer, writer, 1, role, sha256=writer) for writer in writers]
    with hosts.logged_in("b"):
        SnapshotStore("lab", JOB).add_left_behind(Manifest((0, 1, 1, 0), 0, [], namesakes.to_remember(files)))


@pytest.mark.parametrize(
    ("name", "role", "recover"),
    [("answers.jsonl", "report", True), ("answers.jsonl", "log", True), ("emb.npy", "save", True), ("x", "", False)],
)
def test_a_share_that_was_finished_before_a_restart_arrives_too(hosts, name, role, recover):
    hosts.ran("ab", "ab", recover=recover)
    if recover:
        restored(hosts, name, role, "ab")
    hosts.write("a", name, "share 0", 10), hosts.write("b", name, "share 1", 110)
    hosts.fetch()
    assert hosts.fetched() == {name: "share 0", f"{name}.b": "share 1"}


@pytest.mark.parametrize(("name", "role"), [("answers.jsonl", "report"), ("model.pt", "save")])
def test_the_copy_that_a_restart_gave_another_host_is_passed_over(hosts, name, role):
    hosts.ran("ab", "ab", recover=True)
    restored(hosts, name, role, "b")
    hosts.write("a", name, "old", 10), hosts.write("b", name, "new", 110)
    hosts.fetch()
    assert hosts.fetched() == {name: "new"}


@pytest.mark.parametrize(("name", "recover"), [("model", False), ("metrics.csv", True)])
def test_a_host_that_has_handed_its_rank_on_has_only_an_old_version(hosts, name, recover):
    hosts.ran("ca", "ab", recover=recover)
    hosts.write("a", name, "old", 10), hosts.write("b", name, "new", 110)
    hosts.fetch()
    assert hosts.fetched() == {name: "new"}


def test_the_results_on_a_host_that_a_driver_has_outlasted_come_from_copies(hosts):
    hosts.ran("h", launcher="ray", recover=True)
    for host, part in (("a", 0), ("b", 1), ("a", 2)):
        hosts.write(host, f"out/part-{part}.npy", f"by {host}", 10)
    hosts.snapshot(11, "hab", [("a", "out/part-0.npy"), ("b", "out/part-1.npy"), ("a", "out/part-2.npy")])
    hosts.write("b", "out/part-2.npy", "again", 50)
    hosts.give_up_on("a")
    assert codes(hosts.fetch("out"), "error") == {"outputs-missing": "a"}
    assert hosts.fetched() == {"out/part-0.npy": "by a", "out/part-1.npy": "by b", "out/part-2.npy": "again"}


def test_a_folder_that_is_called_tilde_is_the_jobs_own(hosts):
    hosts.ran("a", state="failed", recover=True)
    hosts.write("a", "~/checkpoints/model.pt", "whole", 10)
    hosts.snapshot(11, "a", [("a", "~/checkpoints/model.pt")])
    hosts.give_up_on("a")
    assert not hosts.fetch().exit_status and hosts.fetched() == {"~/checkpoints/model.pt": "whole"}


def test_a_share_that_was_finished_before_the_other_host_began_its_own_arrives_too(hosts):
    hosts.ran("ab", "ab", recover=True)
    restored(hosts, "emb.npy", "save", "a")
    hosts.write("a", "emb.npy", "share 0", 10), hosts.write("b", "emb.npy", "share 1", 110)
    hosts.fetch()
    assert hosts.fetched() == {"emb.npy": "share 0", "emb.npy.b": "share 1"}


@pytest.mark.parametrize(("writers", "older"), [("ab", {"emb.npy": "old"}), ("a", {})])
def test_a_drivers_older_file_is_a_share_only_if_hosts_had_different_ones(hosts, writers, older):
    hosts.ran("h", "h", launcher="ray", recover=True)
    restored(hosts, "emb.npy", "save", writers)
    hosts.write("a", "emb.npy", "old", 10), hosts.write("b", "emb.npy", "new", 110)
    hosts.fetch()
    assert hosts.fetched() == {**older, "emb.npy.b" if older else "emb.npy": "new"}


@pytest.mark.parametrize("away", ["", "c"])
def test_the_last_whole_save_arrives_beside_a_cut_one_after_a_restart(hosts, away):
    hosts.ran("cb", "ab", state="failed", recover=True)
    hosts.write("c", "ckpt.pt", "whole", 10), hosts.write("b", "ckpt.pt", "whole", 10)
    hosts.snapshot(11, "cb", [("c", "ckpt.pt")], keepers="b")
    hosts.write("a", "ckpt.pt", "cut", 150)
    hosts.give_up_on(away)
    assert "a" in codes(hosts.fetch(), "warning")["outputs-unconfirmed"]
    assert hosts.fetched() == {"ckpt.pt": "cut", "ckpt.pt.safe": "whole"}


def test_a_safe_version_is_named_after_its_own_hosts_file(hosts):
    hosts.ran("ab", state="failed", recover=True)
    hosts.write("a", "shard.pt", "of a", 10), hosts.write("b", "shard.pt", "of b", 11)
    hosts.snapshot(12, "ab", [("a", "shard.pt"), ("b", "shard.pt")], keepers="ab")
    hosts.write("b", "shard.pt", "cut", 20)
    hosts.fetch()
    assert hosts.fetched() == {"shard.pt": "of a", "shard.pt.b": "cut", "shard.pt.b.safe": "of b"}


@pytest.mark.parametrize(("at", "plain", "other"), [(60, "b", "a"), (11, "a", "b")])
def test_the_latest_of_a_checkpoint_that_a_driver_has_moved_keeps_its_name(hosts, at, plain, other):
    hosts.ran("h", launcher="ray")
    for name in ("out/model.pt", "out/meta.json"):
        hosts.write("a", name, "a", 10), hosts.write("b", name, "b", at)
    hosts.fetch("out")
    assert hosts.fetched() == {
        **dict.fromkeys(["out/model.pt", "out/meta.json"], plain),
        **dict.fromkeys([f"out/model.pt.{other}", f"out/meta.json.{other}"], other),
    }


@pytest.mark.parametrize(("later_workers", "status"), [("hbc", 0), ("habc", 1)])
def test_a_host_that_a_drivers_last_attempt_did_without_is_not_missed(hosts, later_workers, status):
    hosts.ran("h", "h", launcher="ray", recover=True, workers=["habc", later_workers])
    hosts.write("b", "model.pt", "new", 110)
    hosts.give_up_on("a")
    assert hosts.fetch("model.pt").exit_status == status and hosts.fetched() == {"model.pt": "new"}


@pytest.mark.parametrize("later", ["takes snapshots", "takes none"])
def test_the_save_of_a_finished_run_is_the_safe_one_only_if_its_extension_is_protected(hosts, later):
    hosts.ran("a")
    hosts.ran("a", job=EXTENSION, state="failed", first=1, continues=JOB, cwd=WORK, recover=later == "takes snapshots")
    hosts.write("a", "ckpt.pt", "whole", 10)
    # As the extension's restore stores it.
    hosts.snapshot(10, "a", [("a", "ckpt.pt")], keepers="ab", order=(0, (START + 99) * 1000, 0, 0))
    hosts.write("a", "ckpt.pt", "cut", 150)
    hosts.fetch(job=EXTENSION)
    assert hosts.fetched() == {"ckpt.pt": "cut", **({"ckpt.pt.safe": "whole"} if later == "takes snapshots" else {})}
