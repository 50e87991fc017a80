"""Long runs over several attempts and jobs, on hosts that come and go. The real controller picks whom to ask."""

import shutil
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord, JobRecord, JobState
from raybootstrap.onhost.checkpoints.guard import Guard
from raybootstrap.onhost.controller import checkpoints, history
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc import server
from tests.bed.records import node_record

SHARED_CWD = {"shares_cwd": True, "cwd": "/project"}
PAIR = ("out/model.pt", "out/optimizer.pt")


class Waits(Exception):
    pass


@pytest.fixture
def cluster(make_world, monkeypatch):
    def make(hosts, **options):
        job = make_world(hosts=hosts, **options)
        job.has_optimizer, job.close, job.add, records = True, lambda: None, lambda host, address: None, {}

        monkeypatch.setattr(storage, "is_remote", lambda path: job.shares_cwd)

        def wait(view, why, on_wait):
            raise Waits(why)

        monkeypatch.setattr(checkpoints, "HelperHosts", lambda *args: job)
        monkeypatch.setattr(checkpoints, "Guard", partial(Guard, clock=lambda: job.now))
        monkeypatch.setattr(checkpoints, "_await_change", wait)
        monkeypatch.setattr(
            checkpoints.Checkpoints, "_start", lambda self, guard, holders: setattr(job, "guard", guard)
        )
        monkeypatch.setattr(history.record_store, "read", lambda cluster, name: records[name])
        monkeypatch.setattr(history.job_index, "newest_first", lambda cluster: reversed(records))
        monkeypatch.setattr(history, "time", SimpleNamespace(time=lambda: job.now))
        nodes = {host: SimpleNamespace(address="127.0.0.1") for host in hosts}
        monkeypatch.setattr(
            checkpoints,
            "reservation",
            SimpleNamespace(
                connect=lambda _: None,
                alive_nodes=lambda: {host: nodes[host] for host in job.up},
                known_nodes=lambda: nodes,
            ),
        )

        def view():
            down = [host for host in job.all if host not in job.up]
            return SimpleNamespace(lost=down, silent=down)

        def start(ranks):
            job._sessions = {h: server.open_session({}, "all" if job.shared else h, h) for h in job.all}
            job.ranks, job.is_saving, job._counters, job.steps = list(ranks), False, [], []
            job.log.clear()
            warnings = job.guard.warnings if job.attempts else []
            attempt = AttemptRecord(len(job.attempts), job.ranks, job.now, epoch=1)
            state = JobState("running", attempts=[*job.attempts, attempt], checkpoint=job.safe, warnings=warnings)
            job.controller = controller = checkpoints.Checkpoints(node_record(), job.spec, job.log.append, lambda: 0)
            job.resumption = controller.begin(state, view, lambda wait: None)
            job.attempts.append(attempt)
            job._next_sample = job._next_presence = job.now
            job.idle(0.01)
            return job.read(ranks[0])

        def resubmit():
            """As `actions/jobs/resubmit.py` does: `continues` is always the first job of the chain."""
            records[job.spec.id] = JobRecord(job.spec, JobState("stopped", attempts=job.attempts, checkpoint=job.safe))
            job.spec = replace(job.spec, id=f"job{len(records) + 1}", continues="job", submitted=job.spec.submitted + 1)
            job.attempts, job.safe = [], None

        def come_back(host):
            job.reboot(host)
            job.controller._admit_new_hosts(job.guard, job.controller._holders, job, threading.Event(), {})

        job.start, job.resubmit, job.come_back = start, resubmit, come_back
        return job

    return make


def saves(job, *numbers, names=PAIR):
    for number in numbers:
        job.train(400, step=40)
        for name in names:
            job.write(job.ranks[0], name.format(number), number)
        job.train(6, step=1), job.train(40, step=10)


def cut(job, number, name=PAIR[0]):
    job.train(400, step=40), job.write(job.ranks[0], name.format(number), number), job.idle(0.3)


def whole(number):
    return dict.fromkeys(PAIR, str(number))


def start_once_it_has_waited(job, ranks, awaited):
    with pytest.raises(Waits, match=awaited):
        job.start(ranks)
    job.reboot(awaited)
    return job.start(ranks)


def test_second_resubmit_does_not_wait_for_a_healthy_host(cluster):
    job = cluster("abcd")
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    assert job.start("cd") == whole(2)
    saves(job, 3, 4, 5)
    assert not job.guard.warnings
    job.fail(), job.resubmit()
    assert job.start("ab") == whole(5), job.log


def test_second_resubmit_resumes_from_the_newest_save(cluster):
    job = cluster("abcd")
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    job.start("ab"), saves(job, 3), job.fail("a")
    job.start("cb"), saves(job, 4), job.fail("b")
    job.start("cd"), saves(job, 5, 6), job.reboot("a"), job.reboot("b")
    assert not job.guard.warnings
    job.fail(), job.resubmit()
    assert job.start("ab") == whole(6), job.log


@pytest.mark.parametrize("options", [{}, {"cwd": "/project"}], ids=["own-folder", "local-cwd"])
def test_deleting_stale_files_on_a_host_that_the_job_has_left(cluster, options):
    job = cluster("abcde", **options)
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    job.start("cd"), saves(job, 3, 4)
    shutil.rmtree(job.folder("a") / "out")
    saves(job, 5), job.fail("c")
    assert job.start("ed") == whole(5), (job.log, job.resumption, {host: job.copies(host) for host in job.up})


def test_another_run_on_a_host_that_the_job_has_left(cluster):
    job = cluster("abcd", cwd="/project")
    job.start("ab"), saves(job, 1, 2), job.fail("a")
    job.start("cb"), saves(job, 3), job.reboot("a")
    job.write("a", PAIR[0], "another run", by="user")
    saves(job, 4, 5), job.fail("c")
    assert job.start("db") == whole(5), (job.log, job.resumption, {host: job.copies(host) for host in job.up})


@pytest.mark.parametrize("options", [SHARED_CWD, {**SHARED_CWD, "checkpoints": "out"}], ids=["cwd", "checkpoints"])
def test_a_host_that_missed_the_resubmitted_job(cluster, options):
    job = cluster("abcd", **options)
    job.start("ab"), saves(job, 1, 2), job.fail("a"), job.resubmit()
    job.start("cb"), job.reboot("a"), saves(job, 3, 4), cut(job, 5), job.fail("bc")
    assert start_once_it_has_waited(job, "ad", "c") == whole(4), job.log


def test_a_spare_that_was_off_during_the_same_attempt(cluster):
    job = cluster("ab", **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.up.remove("b")
    saves(job, 3, 4), cut(job, 5), job.fail("a"), job.reboot("b")
    assert start_once_it_has_waited(job, "b", "a") == whole(4), job.log


def test_a_spare_that_was_there_to_the_end_sees_the_users_change(cluster):
    job = cluster("ab", **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.fail("a"), job.resubmit()
    job.now += 3600
    for name in PAIR:
        job.write("z", name, "mine", by="user")
    assert job.start("b") == whole("mine"), job.log


def miss_an_attempt(job):
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), saves(job, 3, 4, 5, 6), job.fail("b"), job.reboot("a")
    return job


def test_a_host_that_missed_an_attempt_says_that_it_falls_back(cluster):
    job = miss_an_attempt(cluster("ab"))
    assert job.start("a") == whole(2) and "since b was lost before any later save" in job.resumption.setback


def test_a_host_that_missed_an_attempt_sets_no_newer_save_aside_in_a_named_folder(cluster):
    job = miss_an_attempt(cluster("ab", **SHARED_CWD, checkpoints="out"))
    assert start_once_it_has_waited(job, "a", "b") == whole(6)


@pytest.mark.parametrize("options", [{}, SHARED_CWD, {**SHARED_CWD, "shared": True}])
def test_a_host_that_comes_back_takes_copies_again(cluster, options):
    job = cluster("ab", **options)
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), saves(job, 3), job.come_back("a")
    saves(job, 4, 5, 6, 7)
    assert not job.guard.warnings
    cut(job, 8), job.fail("b")
    assert job.start("a") == whole(7) and not job.resumption.setback, job.log


def test_resubmit_on_a_host_that_came_back_during_the_last_attempt(cluster):
    job = cluster("abcd", **SHARED_CWD)
    job.start("ab"), saves(job, 1, 2), job.fail("a")
    job.start("cb"), job.reboot("a"), saves(job, 3, 4), cut(job, 5), job.fail("bc"), job.resubmit()
    assert start_once_it_has_waited(job, "ad", "c") == whole(4), job.log


def test_a_job_on_shared_storage_is_not_warned_after_its_spare_took_over(cluster):
    job = cluster("ab", shared=True, **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), job.reboot("a"), saves(job, 3, 4, 5, 6)
    assert not job.guard.warnings


def test_deleting_stale_trainer_output_on_a_host_that_the_job_has_left(cluster):
    job = cluster("abcde")
    names = [f"out/checkpoint-{{}}00/{name}" for name in ("model.bin", "optimizer.pt", "trainer_state.json")]
    job.start("ab"), job.write("a", "out/args.json", "{}"), saves(job, 1, 2, names=names), job.fail(), job.resubmit()
    job.start("cd"), saves(job, 3, 4, names=names)
    shutil.rmtree(job.folder("a") / "out")
    saves(job, 5, names=names), job.fail("c")
    assert job.start("ed").get("out/checkpoint-500/model.bin") == "5", job.log


def test_a_spare_that_was_off_for_a_while_knows_the_saves_of_that_time(cluster):
    job = cluster("ab", **SHARED_CWD)
    names = ["out/step-{}00/model.pt"]
    job.start("a"), saves(job, 1, 2, names=names), job.up.remove("b")
    saves(job, 3, 4, names=names), job.reboot("b"), job.train(100, step=10), job.fail("a")
    assert job.start("b").get("out/step-400/model.pt") == "4", job.log
