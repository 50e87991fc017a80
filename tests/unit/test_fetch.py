"""Which version of each file `fetch` brings, and what it says of those that it can't get."""

import json
import os
import shutil

import pytest

from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.file_entries import Entry
from raybootstrap.core.findings import Failure
from raybootstrap.onhost.jobs.path_patterns import PathPattern
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.transfer import room
from raybootstrap.planning.output_versions import HostFiles, Run, Timeline, superseded
from raybootstrap.render.storage_view import files_view
from tests import released
from tests.unit.local_hosts import JOB, START, LocalHosts, codes

SHARDS = [("a", "out/shard0"), ("b", "out/shard1")]


@pytest.fixture
def hosts(local_hosts):
    return local_hosts


def save(hosts, text, at):
    for host, name in SHARDS:
        hosts.write(host, name, f"{text} of {host}", at)


def test_a_rewritten_file_beats_the_shipped_one_and_hosts_of_one_attempt_all_arrive(hosts):
    hosts.ran("ab", shipped={"results.json": "old", "train.py": "code"})
    hosts.write("b", "results.json", "new", 10)
    hosts.write("a", "log", "0", 20)
    hosts.write("b", "log", "1", 20)
    assert not hosts.fetch().exit_status
    assert hosts.fetched() == {"results.json": "new", "train.py": "code", "log": "0", "log.b": "1"}


@pytest.mark.parametrize("skew", [{}, {"a": 3000}, {"c": -3000}, {"h": 3000}, {"a": -3000, "b": 3000}])
def test_after_a_restart_the_newest_written_keeps_the_name_whatever_the_clocks(hosts, skew):
    # Attempts' times are by the head's clock, so a head that is ahead is the same as hosts that are behind.
    hosts.ran("ab", "bc")
    hosts.skew = skew
    stamp = -skew.get("h", 0)
    hosts.write("a", "model", "first", stamp + 50)
    hosts.write("a", "early", "only on a", stamp + 10)
    hosts.write("b", "model", "first", stamp + 50, clock="a")
    hosts.write("c", "model", "later", stamp + 150)
    result = hosts.fetch()
    assert hosts.fetched() == {"model": "later", "early": "only on a"}
    assert codes(result, "warning") == {"outputs-unconfirmed": "a"} and not result.exit_status


def test_a_restored_file_from_a_clock_that_is_ahead_loses_to_a_rewritten_one():
    timeline = Timeline([Run(("a", "b"), 0, True), Run(("b", "c"), 100, False)])
    restored = HostFiles([Entry("f", "file", 1, 9000 * 10**9)], arrived_ns={"f": 101 * 10**9})
    rewritten = HostFiles([Entry("f", "file", 2, 150 * 10**9)])
    assert superseded({"b": restored, "c": rewritten}, {}, timeline) == {"b": {"f"}, "c": set()}


def test_the_cut_file_of_a_host_that_came_back_loses_to_the_one_that_the_job_resumed_from(hosts):
    hosts.ran("a", "c")
    hosts.write("a", "ckpt.pt", "cut", 80)
    hosts.write("c", "ckpt.pt", "whole", 50)
    hosts.fetch("ckpt.pt")
    assert hosts.fetched() == {"ckpt.pt": "whole"}


def test_a_link_follows_the_later_attempt(hosts):
    hosts.ran("a", "c")
    for host, step, at in (("a", "step-1", 10), ("c", "step-2", 110)):
        path = hosts.write(host, f"out/{step}/w", step, at)
        (link := path.parents[1] / "latest").symlink_to(step)
        os.utime(link, (path.stat().st_mtime,) * 2, follow_symlinks=False)
    hosts.fetch("out")
    assert sorted(os.listdir(hosts.to / "out")) == ["latest", "step-1", "step-2"]
    assert os.readlink(hosts.to / "out/latest") == "step-2"


@pytest.mark.parametrize("job", [JOB, "job-2"])
def test_a_job_and_its_resubmission_in_place_have_one_set_of_outputs(hosts, job):
    hosts.ran("a", state="failed")
    hosts.ran("b", job="job-2", first=1, cwd=f"~/.raybootstrap/clusters/lab/jobs/{JOB}/work")
    hosts.write("a", "model", "first", 10)
    hosts.write("a", "early", "early", 10)
    hosts.write("b", "model", "second", 110)
    hosts.fetch(job=job)
    assert hosts.fetched() == {"model": "second", "early": "early"}


@pytest.mark.parametrize("how", ["silent", "left", "wiped"])
@pytest.mark.parametrize("attempts", [["ab"], ["ab", "bc"]])
def test_a_host_that_is_away_with_no_copies_is_an_error_and_the_rest_arrives(hosts, how, attempts):
    hosts.ran(*attempts)
    save(hosts, "save", 10)
    if how == "wiped":
        shutil.rmtree(hosts.job_dir("a"))
    else:
        hosts.give_up_on("a") if how == "silent" else hosts.remove_from_inventory("a")
    assert codes(hosts.fetch("out"), "error") == {"outputs-missing": "a"}
    assert hosts.fetched() == {"out/shard1": "save of b"}


def test_one_file_that_a_later_attempt_wrote_needs_no_earlier_host(hosts):
    hosts.ran("a", "c")
    hosts.write("c", "out/model", "final", 150)
    hosts.give_up_on("a")
    assert not hosts.fetch("out/model").exit_status and hosts.fetch("out").exit_status


def test_a_host_that_is_away_is_not_missed_if_its_home_is_shared(hosts):
    hosts.ran("ab")
    hosts.write("b", "shard0", "0", 10)
    (nodes := hosts.job_dir("b").parents[1] / "nodes").mkdir()
    (nodes / "a.json").touch()
    hosts.give_up_on("a")
    assert not hosts.fetch().findings and hosts.fetched() == {"shard0": "0"}


@pytest.mark.parametrize(("state", "status"), [("failed", 0), ("stopped", 1)])
def test_copies_give_one_snapshot_and_none_of_the_survivors_later_shards(hosts, state, status):
    hosts.ran("ab", state=state, recover=True, shipped={"train.py": "code"})
    save(hosts, "step 1", 10)
    hosts.write("a", "a.log", "1", 10)
    hosts.write("b", "b.log", "1", 10)
    hosts.snapshot(11, "ab", [*SHARDS, ("a", "a.log"), ("b", "b.log")], roles={"a.log": "log", "b.log": "log"})
    save(hosts, "step 2", 20)
    hosts.write("b", "b.log", "1 2", 20)
    hosts.write("b", "out/step-3/shard1", "half of a save", 30)
    hosts.give_up_on("a")
    result = hosts.fetch()
    assert hosts.fetched() == {
        "out/shard0": "step 1 of a",
        "out/shard1": "step 1 of b",
        "a.log": "1",
        "b.log": "1 2",
        "train.py": "code",
    }
    assert not (hosts.to / "out/step-3").exists() and "out/step-3/shard1" in str(result.findings)
    # A job that was stopped may have written more on the host that is away.
    assert result.exit_status == status
    assert hosts.fetch().files == result.files
    assert codes(hosts.fetch("out/step-3"), "error") == {"outputs-missing": "a"}


def test_no_snapshot_takes_the_place_of_what_a_job_left_when_it_succeeded(hosts):
    hosts.ran("ab", recover=True)
    save(hosts, "step 1", 10)
    hosts.snapshot(11, "ab", SHARDS)
    save(hosts, "end", 20)
    hosts.give_up_on("a")
    assert codes(hosts.fetch(), "error") == {"outputs-missing": "a"} and hosts.fetched() == {"out/shard1": "end of b"}


def test_a_drivers_cut_file_loses_to_the_one_that_it_resumed_from(hosts):
    hosts.ran("h", "h", launcher="ray", recover=True)
    hosts.write("a", "ckpt.pt", "whole", 10)
    hosts.snapshot(11, "habc", [("a", "ckpt.pt")])
    hosts.write("a", "ckpt.pt", "cut", 80)
    hosts.write("b", "ckpt.pt", "whole", 10)
    hosts.fetch()
    assert hosts.fetched() == {"ckpt.pt": "whole"}


def test_a_snapshot_that_was_never_copied_gives_way_to_the_one_before(hosts):
    hosts.ran("ab", state="failed", recover=True)
    save(hosts, "step 1", 10)
    hosts.snapshot(11, "ab", SHARDS)
    save(hosts, "step 2", 20)
    hosts.snapshot(21, "ab", SHARDS, keepers="")
    hosts.give_up_on("a")
    assert not hosts.fetch("out/sh*").exit_status
    assert hosts.fetched() == {"shard0": "step 1 of a", "shard1": "step 1 of b"}


def test_hosts_files_of_one_name_both_come_from_one_keeper(hosts):
    hosts.ran("ab", state="failed", recover=True)
    hosts.write("a", "rng", "0", 10)
    hosts.write("b", "rng", "1", 10)
    hosts.snapshot(11, "ab", [("a", "rng"), ("b", "rng")], keepers="c")
    hosts.give_up_on("ab")
    assert not hosts.fetch().exit_status and hosts.fetched() == {"rng": "0", "rng.b": "1"}


@pytest.mark.parametrize("attempts", [["ab"], ["ab", "cb"]])
def test_a_file_of_a_snapshot_that_has_no_copy_is_named(hosts, attempts):
    hosts.ran(*attempts, state="failed", recover=True)
    save(hosts, "step 2", 20)
    hosts.write("a", "out/old", "step 1", 10)
    hosts.snapshot(21, "ab", [*SHARDS, ("a", "out/old")], roles={"out/old": "older"})
    hosts.give_up_on("a")
    [missing] = [finding for finding in hosts.fetch("out").findings if finding.severity == "error"]
    assert "out/old: a wrote it" in missing.message
    assert hosts.fetched() == {"out/shard0": "step 2 of a", "out/shard1": "step 2 of b"}


def test_a_job_that_went_on_from_a_snapshot_does_not_miss_the_host_that_it_lost(hosts):
    hosts.ran("ab", "cb", recover=True)
    save(hosts, "step 1", 10)
    hosts.write("a", "out/step-1/rotated-away", "step 1", 10)
    hosts.snapshot(11, "ab", [*SHARDS, ("a", "out/step-1/rotated-away")])
    hosts.write("c", "out/shard0", "end of c", 150)
    hosts.write("b", "out/shard1", "end of b", 150)
    hosts.remove_from_inventory("a")
    assert not hosts.fetch("out").exit_status
    assert hosts.fetched() == {"out/shard0": "end of c", "out/shard1": "end of b"}


def test_after_a_success_a_lost_host_is_missed_only_where_files_from_its_time_remain(hosts):
    hosts.ran("ab", "cb", recover=True)
    hosts.write("b", "out/step-1/shard1", "old", 10)
    hosts.write("c", "out/final/model", "end", 150)
    hosts.give_up_on("a")
    assert not hosts.fetch("out/final").exit_status
    assert codes(hosts.fetch("out"), "error") == {"outputs-missing": "a"}


def test_a_job_that_goes_on_in_a_folder_of_the_users_has_the_first_jobs_copies(hosts):
    hosts.ran("ab", state="failed", recover=True, cwd="project")
    hosts.ran("ab", job="job-2", state="failed", first=1, recover=True, cwd="project", continues=JOB)
    (hosts.root / "b/project").mkdir()
    save(hosts, "step 1", 110)
    hosts.snapshot(111, "ab", SHARDS)
    hosts.give_up_on("a")
    assert not hosts.fetch("out", "job-2").exit_status
    assert hosts.fetched() == {"out/shard0": "step 1 of a", "out/shard1": "step 1 of b"}


def test_copies_cover_only_what_checkpoints_names(hosts):
    hosts.ran("ab", state="failed", checkpoints="out")
    save(hosts, "step 1", 10)
    hosts.snapshot(11, "ab", SHARDS)
    hosts.write("b", "notes", "later", 20)
    hosts.give_up_on("a")
    assert not hosts.fetch("out").exit_status
    assert codes(hosts.fetch(), "error") == {"outputs-missing": "a"} and hosts.fetched()["notes"] == "later"


def test_a_copy_that_has_rotted_is_an_error_and_does_not_stay(hosts):
    hosts.ran("ab", state="failed", recover=True)
    save(hosts, "step 1", 10)
    hosts.snapshot(11, "ab", SHARDS[:1], keepers="c")
    [copy] = (hosts.job_dir("c") / "snapshots/files").iterdir()
    before = copy.stat()
    copy.write_text("step 9 of a")
    os.utime(copy, ns=(before.st_mtime_ns,) * 2)
    hosts.give_up_on("a")
    assert codes(hosts.fetch("out"), "error") == {"transfer-failed": "c"} and hosts.fetched() == {}


def test_a_save_that_a_failure_may_have_cut_is_named(hosts):
    hosts.ran("ab", state="failed", recover=True)
    save(hosts, "step 1", 10)
    hosts.snapshot(11, "ab", SHARDS, keepers="ab")
    hosts.write("b", "out/shard1", "step 2 of b", 20)
    assert codes(hosts.fetch("out"), "warning") == {"outputs-unconfirmed": "b"}
    whole = {"out/shard0": "step 1 of a", "out/shard1.safe": "step 1 of b"}
    assert hosts.fetched() == {**whole, "out/shard1": "step 2 of b"}


def test_copies_that_release_0_1_0_stored_are_fetched(tmp_path):
    job = "job-20261229-182009-a555"
    shutil.copytree(released.FOLDER / "0.1.0/gpu01/home/trainer", tmp_path / "h")
    with LocalHosts(tmp_path, "h") as hosts:
        folder = hosts.job_dir("h", job)
        (state := folder / "state.json").write_text(state.read_text().replace("gpu01", "h"))
        released.restore_times_of_copies(folder)
        (folder / "work/out/step-2").mkdir()
        (folder / "work/out/step-2/shard0").write_text("half of a save")
        saved = json.loads(next(folder.glob("copies/*/*@0/part.json")).read_text())["files"][1][3]
        os.utime(folder / "work/out/step-2/shard0", ns=(saved + 10**10,) * 2)
        assert not hosts.fetch("out", job).exit_status
        copies = {f"out/step-1/{path.name}": path.read_text() for path in folder.glob("copies/*/*/files/step-1/*")}
        assert hosts.fetched() == copies and len(copies) == 2


def test_list_shows_what_fetch_would_bring_and_brings_nothing(hosts):
    hosts.ran("ab", shipped={"train.py": "code"})
    save(hosts, "save", 10)
    result = hosts.list_files()
    assert [(file["name"], file["bytes"], file["host"], file["origin"]) for file in result.as_json()["files"]] == [
        ("out/shard0", 9, "a", "written"),
        ("out/shard1", 9, "b", "written"),
        ("train.py", 4, "a", "shipped"),
    ]
    assert next(files_view(result)).plain.endswith("a  shipped  train.py\n3 files, 22 B") and not hosts.to.exists()


def test_a_fetch_that_does_not_fit_is_refused_first(hosts, monkeypatch):
    hosts.ran("ab")
    save(hosts, "save", 10)
    monkeypatch.setattr(room, "free_bytes", lambda path: 17)
    with pytest.raises(Failure, match="no-room"):
        hosts.fetch()
    assert not hosts.to.exists() and not hosts.fetch("out/shard0").exit_status


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("*.pt", "a.pt"),
        ("out/step-*", "step-1/m.pt step-1/deep/n.pt step-2/o"),
        ("out/*/m.pt", "step-1/m.pt"),
        ("**/*.pt", "a.pt out/step-1/m.pt out/step-1/deep/n.pt"),
        ("out/**", "step-1/m.pt step-1/deep/n.pt step-2/o"),
        ("out/step-[2-9]/", "step-2/o"),
        ("run[1]", "run[1]/x"),
        ("./out/step-2/", "step-2/o"),
        ("*.none", ""),
    ],
)
def test_a_glob_selects_the_same_on_a_disk_and_in_a_manifest(tmp_path, path, names):
    folder = tmp_path / "odd[folder]"
    files = [folder / name for name in ["a.pt", "out/step-1/m.pt", "out/step-1/deep/n.pt", "out/step-2/o", "run[1]/x"]]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (folder / "run[1]/loop").symlink_to(".")
    pattern = PathPattern(str(folder), path)
    assert sorted(entry.name for entry in pattern.scan().entries if entry.kind == "file") == sorted(names.split())
    assert sorted(filter(None, (pattern.name_of(str(file)) for file in files))) == sorted(names.split())


def test_what_a_job_left_when_it_succeeded_beats_an_older_save_on_a_later_jobs_host(hosts):
    hosts.ran("ab", "cb", recover=True)
    hosts.ran("b", job="job-2", first=2, cwd=f"~/.raybootstrap/clusters/lab/jobs/{JOB}/work")
    hosts.write("a", "model", "restored", 10)
    hosts.write("b", "model", "restored", 10)
    hosts.write("c", "model", "final", 150)
    hosts.fetch("model")
    assert hosts.fetched() == {"model": "final"}


def link(hosts, host, name, target, at):
    (path := hosts.job_dir(host) / "work" / name).symlink_to(target)
    os.utime(path, (START + at,) * 2, follow_symlinks=False)


@pytest.mark.parametrize("is_restored_on_b", [False, True])
@pytest.mark.parametrize(("path", "start"), [("out/latest", "latest/"), ("out/latest/sh*", "")])
def test_a_link_that_one_rank_made_leads_to_the_same_folder_on_every_host(hosts, is_restored_on_b, path, start):
    hosts.ran(*["ab"] * (1 + is_restored_on_b))
    for step in (1, 2):
        hosts.write("a", f"out/step-{step}/shard0", f"{step} of a", 10 * step)
        hosts.write("b", f"out/step-{step}/shard1", f"{step} of b", 10 * step)
    link(hosts, "a", "out/latest", "step-2", 21)
    if is_restored_on_b:
        link(hosts, "b", "out/latest", "step-1", 11)
    result = hosts.fetch(path)
    assert hosts.fetched() == {f"{start}shard0": "2 of a", f"{start}shard1": "2 of b"}
    assert not result.exit_status and bool(result.findings) == is_restored_on_b


def two_saves(hosts, folder="out", at=0):
    for step in (1, 2):
        hosts.write("a", f"{folder}/step-{step}/shard0", f"{step} of a", at + 10 * step)
        hosts.write("b", f"{folder}/step-{step}/shard1", f"{step} of b", at + 10 * step)


@pytest.mark.parametrize("attempts", [1, 2])
@pytest.mark.parametrize(
    ("folder", "path"), [("out", "latest"), ("out", "latest/sh*"), ("../out", "latest"), ("../../../out", "latest")]
)
def test_links_to_different_saves_never_arrive_as_one_folder(hosts, attempts, folder, path):
    hosts.ran(*["ab"] * attempts)
    two_saves(hosts, folder, start := 100 * (attempts - 1))
    link(hosts, "a", f"{folder}/latest", "step-2", start + 21)
    link(hosts, "b", f"{folder}/latest", "step-1", start + 11)
    with pytest.raises(Failure, match=r"(?s)a: \S*out/step-2.*b: \S*out/step-1.*outputs-differ"):
        hosts.fetch(f"{folder}/{path}")
    assert not hosts.fetched()


def test_a_link_is_not_merged_with_another_hosts_folder_of_its_name(hosts):
    hosts.ran("ab")
    two_saves(hosts)
    link(hosts, "a", "out/latest", "step-2", 21)
    hosts.write("b", "out/latest/shard1", "1 of b", 10)
    with pytest.raises(Failure, match="b: there is no link"):
        hosts.fetch("out/latest")


def test_one_ranks_link_beside_the_jobs_folder_leads_to_every_hosts_files(hosts):
    hosts.ran("ab")
    two_saves(hosts, "../out")
    link(hosts, "a", "../out/latest", "step-2", 21)
    hosts.fetch("../out/latest")
    assert hosts.fetched() == {"latest/shard0": "2 of a", "latest/shard1": "2 of b"}


@pytest.mark.parametrize(("targets", "made"), [(["nvme0", "nvme1"], -500), (["nvme0/out", "nvme1/out"], 5)])
def test_links_to_each_hosts_own_disk_are_one_folder(hosts, targets, made):
    hosts.ran("ab")
    for host, target in zip("ab", targets, strict=True):
        hosts.write(host, f"../../../{target}/{host}", host, 10)
        link(hosts, host, "out", f"../../../{target}", made)
    hosts.fetch("out")
    assert hosts.fetched() == {"out/a": "a", "out/b": "b"}


@pytest.mark.parametrize("path", ["out/*", "out/*/shard*"])
def test_a_wildcard_keeps_a_link_to_a_folder_as_a_link(hosts, path):
    hosts.ran("ab")
    two_saves(hosts)
    link(hosts, "a", "out/latest", "step-2", 21)
    link(hosts, "b", "out/latest", "step-1", 11)
    hosts.fetch(path)
    assert [os.readlink(hosts.to / name) for name in ("latest", "latest.b")] == ["step-2", "step-1"]
    assert [(hosts.to / "latest" / name).read_text() for name in ("shard0", "shard1")] == ["2 of a", "2 of b"]


@pytest.mark.parametrize("path", ["out/lat*", "*/latest/shard*"])
def test_a_wildcard_names_a_link_whose_folder_it_does_not_select(hosts, path):
    hosts.ran("ab")
    two_saves(hosts)
    link(hosts, "a", "out/latest", "step-2", 21)
    with pytest.raises(Failure, match="latest: it is a link to the folder"):
        hosts.fetch(path)


def test_a_snapshots_link_does_not_arrive_without_what_it_leads_to(hosts):
    hosts.ran("a", state="failed", recover=True)
    hosts.write("a", "epoch-3.ckpt", "whole", 10)
    hosts.snapshot(11, "a", [("a", "epoch-3.ckpt")], keepers="c")
    with hosts.logged_in("c"):
        store = SnapshotStore("lab", JOB)
        manifest = store.manifest(store.manifest_ids()[0])
        manifest.files.append(SavedFile("last.ckpt", 0, 0, 0, "epoch-3.ckpt", "a", "link"))
        store.add_manifest(manifest)
    hosts.give_up_on("a")
    with pytest.raises(Failure, match=r"epoch-3\.ckpt"):
        hosts.fetch("last.ckpt")
    assert not hosts.fetch().exit_status and hosts.fetched()["last.ckpt"] == "whole"


def test_a_glob_that_matches_one_file_still_misses_an_earlier_host(hosts):
    hosts.ran("a", "c")
    hosts.write("a", "eval-1.json", "1", 50)
    hosts.write("c", "eval-2.json", "2", 150)
    hosts.give_up_on("a")
    assert codes(hosts.fetch("*.json"), "error") == {"outputs-missing": "a"}
