"""Which jobs `clean` deletes."""

import os
import shutil

import pytest

from tests.unit.local_hosts import JOB, codes

FOLDER = f"~/.raybootstrap/clusters/lab/jobs/{JOB}/work"


@pytest.fixture
def hosts(local_hosts):
    return local_hosts


def test_a_job_stays_on_every_host_until_all_of_its_outputs_are_fetched(hosts):
    hosts.ran("ab", shipped={"train.py": "code"})
    hosts.write("a", "out/shard0", "0", 10)
    hosts.write("b", "out/shard1", "1", 10)
    hosts.write("b", "__pycache__/train.pyc", "", 10)
    hosts.fetch("out/shard0")
    hosts.list_files()
    assert "out/shard1" in hosts.clean().findings[0].message and hosts.holders() == "habc"
    hosts.fetch("out")
    hosts.write("a", "out/shard0", "again", 20)
    assert codes(hosts.clean(), "info") == {"outputs-kept": ""} and hosts.holders() == "habc"
    hosts.fetch("out", force=True)
    assert not hosts.clean().findings and hosts.holders() == ""


def test_outputs_deletes_what_was_never_fetched_and_a_job_with_none_needs_no_option(hosts):
    hosts.ran("a")
    hosts.write("a", "model", "m", 10)
    hosts.ran("a", job="job-2", shipped={"train.py": "code"})
    hosts.clean()
    assert (hosts.holders(), hosts.holders("job-2")) == ("habc", "")
    hosts.clean(outputs=True)
    assert hosts.holders() == ""


def test_a_file_that_did_not_arrive_does_not_count_as_fetched(hosts):
    hosts.ran("a")
    hosts.write("a", "model", "m", 10)
    (hosts.to / "model").mkdir(parents=True)
    assert hosts.fetch(force=True).exit_status
    hosts.clean()
    assert hosts.holders() == "habc"


def test_an_older_version_goes_once_the_newest_is_fetched(hosts):
    hosts.ran("a", "b")
    hosts.write("a", "model", "old", 10)
    hosts.write("b", "model", "new", 110)
    hosts.write("b", "../set-aside/restart-1/model", "cut", 80)
    hosts.fetch("model")
    hosts.clean()
    assert hosts.holders() == ""


def test_what_was_set_aside_and_never_written_again_is_an_output(hosts):
    hosts.ran("a", "a")
    hosts.write("a", "../set-aside/restart-1/step-3/model", "cut", 80)
    assert "step-3/model" in hosts.clean().findings[0].message and hosts.holders() == "habc"
    hosts.fetch("../set-aside")
    hosts.clean()
    assert hosts.holders() == ""


@pytest.mark.parametrize(("state", "holders"), [("failed", "habc"), ("succeeded", "")])
def test_a_snapshot_stays_until_it_is_fetched_while_it_may_be_the_only_whole_save(hosts, state, holders):
    hosts.ran("a", state=state, recover=True)
    hosts.write("a", "ckpt.pt", "whole", 10)
    hosts.snapshot(11, "a", [("a", "ckpt.pt")], keepers="ac")
    (hosts.job_dir("a") / "work/ckpt.pt").unlink()
    hosts.clean()
    assert hosts.holders() == holders
    if holders:
        hosts.fetch(), hosts.clean()
        assert hosts.fetched() == {"ckpt.pt": "whole"} and hosts.holders() == ""


def test_the_copies_of_a_host_that_has_left_stay_until_they_are_fetched(hosts):
    hosts.ran("a", state="failed", recover=True)
    hosts.write("a", "ckpt.pt", "whole", 10)
    hosts.snapshot(11, "a", [("a", "ckpt.pt")])
    hosts.remove_from_inventory("a")
    shutil.rmtree(hosts.job_dir("a"))
    hosts.clean()
    assert hosts.holders() == "hbc"
    hosts.fetch()
    hosts.clean()
    assert hosts.holders() == ""


def test_a_job_stays_while_one_of_its_hosts_does_not_answer(hosts):
    hosts.ran("ab")
    hosts.give_up_on("a")
    assert codes(hosts.clean(outputs=True), "warning") == {"outputs-kept": "a"} and hosts.holders() == "habc"


def test_a_job_is_as_young_as_it_is_on_any_host(hosts):
    hosts.ran("ab")
    for host in "hac":
        for path in (hosts.job_dir(host), *hosts.job_dir(host).rglob("*")):
            os.utime(path, (0, 0))
    hosts.clean(days=1)
    assert hosts.holders() == "habc"


@pytest.mark.parametrize(
    "options",
    [
        {"after": JOB},
        {"cwd": "project", "continues": JOB},
        {"cwd": f"~/.raybootstrap/clusters/lab/jobs/{JOB}/work/out"},
        {"command": ("python", "eval.py", f"--model=../../{JOB}/work/model")},
    ],
)
def test_what_a_waiting_job_names_stays(hosts, options):
    hosts.ran("a")
    hosts.ran("a", job="job-unnamed")
    hosts.ran(job="job-2", state="waiting", recover=True, **options)
    hosts.clean(outputs=True)
    assert (hosts.holders(), hosts.holders("job-unnamed")) == ("habc", "")


@pytest.mark.parametrize("name", ["../outputs/model", "../model", "../.cache/model", "../.model.0123abcd"])
def test_what_a_job_wrote_beside_its_folder_is_an_output(hosts, name):
    hosts.ran("a")
    hosts.write("a", name, "m", 10)
    hosts.write("a", "../log.33554432.jsonl.zip", "ours", 10)
    for ours in ("log.jsonl", ".log.jsonl.zip.0123abcd", ".state.json.0123abcd", ".work.0123abcd/train.py"):
        hosts.write("a", f"../{ours}", "ours", 10)
    result = hosts.clean()
    assert hosts.holders() == "habc"
    hosts.fetch(result.findings[0].remedy.split("`")[1].split()[-1])
    hosts.clean()
    assert hosts.holders() == "" and "m" in hosts.fetched().values()


@pytest.mark.parametrize("name", ["outputs/model", "outputs/.metadata", ".outputs/model"])
def test_a_folder_that_a_job_made_among_the_jobs_stays(hosts, name):
    hosts.ran("a")
    model = hosts.write("a", f"../../{name}", "m", 10)
    hosts.clean()
    assert model.exists()


def test_a_job_that_ran_in_anothers_folder_stays_as_long_as_that_does(hosts):
    hosts.ran("a", state="failed")
    hosts.ran("b", job="job-2", first=1, cwd=FOLDER, continues=JOB)
    hosts.write("a", "model", "first", 10)
    hosts.write("b", "model", "second", 110)
    hosts.clean()
    hosts.fetch()
    assert hosts.fetched() == {"model": "second"}
    hosts.clean()
    assert hosts.holders() == hosts.holders("job-2") == ""


@pytest.mark.parametrize(("continues", "holders"), [(None, "habc"), (JOB, "")])
def test_only_the_success_of_a_job_that_went_on_from_a_snapshot_supersedes_it(hosts, continues, holders):
    hosts.ran("a", state="failed", recover=True)
    hosts.write("a", "ckpt.pt", "whole", 10)
    hosts.snapshot(11, "a", [("a", "ckpt.pt")])
    hosts.write("a", "ckpt.pt", "perhaps cut", 20)
    hosts.ran("a", job="job-2", first=1, cwd=FOLDER, continues=continues)
    hosts.fetch()
    hosts.clean()
    assert hosts.holders() == holders
