"""`resubmit --in-place` after a job that has no snapshots, since it succeeded or could not restart."""

import shutil
from dataclasses import replace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord
from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import (
    DEEPSPEED,
    EVERYWHERE,
    FOLDERS,
    PAIR,
    SHARDED_TRAINER,
    TRAINER,
    cut,
    saves,
    sharded,
    spread_saves,
    start_once_it_has_waited,
    stop,
    succeed,
    whole,
)


def save_and_exit(job, number, names=PAIR):
    job.train(400, step=40), [job.write(job.ranks[0], name.format(number), number) for name in names]


@EVERYWHERE
@pytest.mark.parametrize("has_restarted", [False, True])
def test_every_host_gets_the_last_save_of_a_job_that_succeeded(cluster, options, has_restarted):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2)
    if has_restarted:
        job.restart("ab")
    save_and_exit(job, 3), succeed(job)
    assert not job.copies("a") + job.copies("b")
    job.reboot("a"), job.start("ab")
    assert [job.read(host) for host in "ab"] == [whole(3)] * 2 and not job.resumption.setback


@EVERYWHERE
def test_that_save_outlasts_a_cut_in_the_next(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), save_and_exit(job, 3), succeed(job)
    job.start("ab"), cut(job, 4), job.train(20, step=1)
    assert job.restart("cb", lost="a") == whole(3)


@FOLDERS
def test_a_run_can_be_extended_again_and_again(cluster, options):
    job = cluster("abc", **options)
    job.start("ab")
    for number, end in enumerate([succeed, stop, succeed, succeed], 1):
        saves(job, number), end(job), job.start("ab")
        assert job.read("b") == whole(number)


def test_a_job_that_never_began_does_not_break_the_chain(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), succeed(job), job.resubmit()
    assert job.start("cb") == whole(2)


def test_a_checkpoint_that_the_job_deleted_at_its_end_does_not_come_back(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.restart("ab"), job.write("a", "out/final.pt", 3)
    [(job.folder("a") / name).unlink() for name in PAIR]
    succeed(job), job.start("ab")
    assert [job.read(host) for host in "ab"] == [{"out/final.pt": "3"}] * 2


def test_older_saves_and_results_are_not_spread(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.write("a", "out/part-7.npy", 1), succeed(job)
    assert len(job.start("ab")) == 10
    assert job.read("b") == {name.format(3): "3" for name in TRAINER}


def test_each_host_keeps_its_own_file_of_one_name(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "shard.pt", 1, 2), job.restart("ab")
    job.write("a", "shard.pt", "a"), job.write("b", "shard.pt", "b"), succeed(job), job.start("ac")
    assert [job.read(host) for host in "ac"] == [{"shard.pt": "a"}, {"shard.pt": "b"}]


@FOLDERS
def test_what_a_user_has_changed_since_counts_or_is_left_alone(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), job.restart("ab"), saves(job, 3), succeed(job)
    [job.write("a", name, "mine", by="user") for name in (*PAIR, "other/net.pt")]
    assert job.start("ab") == {**whole("mine"), "other/net.pt": "mine"}
    assert job.read("b") == whole("mine")


def test_a_host_that_missed_the_end_brings_no_old_snapshot_back(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.restart("cb", lost="a"), saves(job, 3), succeed(job), job.reboot("a")
    assert job.start("ab") == whole(3)


def test_it_waits_for_the_host_that_has_the_files(cluster):
    job = cluster("abc")
    job.start("a"), saves(job, 1, 2), succeed(job), job.up.remove("a")
    assert start_once_it_has_waited(job, "b", "a") == whole(2)


def test_a_job_that_could_not_restart_hands_its_checkpoint_to_one_that_can(cluster):
    job = cluster("abc")
    job.write("a", "train.py", "shipped"), job.write("c", "train.py", "shipped")
    job.now += 10
    job.spec, job.attempts = replace(job.spec, recover=False, submitted=job.now), [AttemptRecord(0, ["a"], job.now)]
    [job.write("a", name, 2) for name in PAIR]
    job.resubmit()
    job.spec = replace(job.spec, recover=True, cwd="~/.raybootstrap/clusters/lab/jobs/job/work")
    job.start("a"), job.train(20, step=1)
    assert job.restart("c", lost="a") == {**whole(2), "train.py": "shipped"}


def run_unprotected(job, hosts):
    """Begins a job that can't restart. Returns what goes on in its place, after it has failed."""
    job.now += 10
    job.ranks = list(hosts)
    job.spec = replace(job.spec, recover=False, submitted=job.now)
    job.attempts = [AttemptRecord(0, job.ranks, job.now)]

    def resubmit():
        job.resubmit("failed")
        job.spec = replace(job.spec, recover=True, cwd="~/.raybootstrap/clusters/lab/jobs/job/work")

    return resubmit


def write_saves(job, names, *numbers):
    for number in numbers:
        job.now += 400
        [job.write("a", name.format(number), number) for name in names]


NAMED_WITH_DIGITS = [
    ["checkpoints/train_state_{}000.msgpack"],
    ["state_{}000.pkl"],
    ["resnet50.h5"],
    ["ppo_{}0000.zip"],
    ["gpt2.bin", "optimizer.bin"],
    ["ema_99_{}00.pt", "ema_999_{}00.pt"],
]


@pytest.mark.parametrize("names", NAMED_WITH_DIGITS, ids=str)
@pytest.mark.parametrize("was_protected", [False, True])
def test_a_checkpoint_with_digits_in_its_name_is_no_result(cluster, names, was_protected):
    job = cluster("abc")
    if was_protected:
        job.start("ab"), saves(job, 2, 3, 4, names=names), succeed(job)
    else:
        resubmit = run_unprotected(job, "ab")
        write_saves(job, names, 2, 3, 4), resubmit()
    job.start("ab")
    assert job.read("b") == {name.format(4): "4" for name in names}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("earlier", [(2,), (1, 2)], ids=str)
def test_a_numbered_save_that_an_unprotected_job_did_not_finish_is_set_aside(cluster, count, earlier):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, TRAINER, *earlier), write_saves(job, TRAINER[:count], 3)
    if count == len(TRAINER):
        job.write("a", TRAINER[-1].format(3), '{"step": 3')
    resubmit(), job.start("ab")
    assert job.read("b") == {name.format(2): "2" for name in TRAINER}
    assert set(job.set_aside("a")) == {name.format(3) for name in TRAINER[:count]}


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [(PAIR[1], "", "out/optimizer.pt on a was cut short"), (PAIR[0], 3, "optimizer.pt on a is of an earlier save")],
)
def test_a_mixture_that_an_unprotected_job_left_is_refused_until_it_is_repaired(cluster, name, text, fault):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, PAIR, 1, 2)
    job.now += 400
    job.write("a", name, text), resubmit()
    left = job.read("a")
    with pytest.raises(Unresumable, match=fault):
        job.start("ab")
    assert job.read("a") == left
    write_saves(job, PAIR, 2), job.resubmit("failed"), job.start("ab")
    assert job.read("b") == whole(2)


def test_models_that_an_unprotected_job_saved_at_other_times_are_no_mixture(cluster):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, ["out/best.pt"], 1), write_saves(job, PAIR, 2), write_saves(job, ["out/final_model.pt"], 3)
    resubmit(), job.start("ab")
    assert job.read("b") == {**whole(2), "out/best.pt": "1", "out/final_model.pt": "3"}


@pytest.mark.parametrize("layout", [SHARDED_TRAINER, DEEPSPEED], ids=["trainer", "deepspeed"])
@pytest.mark.parametrize("kept", [0, 2])
def test_the_other_hosts_part_of_a_save_that_rank_0_deleted_does_not_come_back(cluster, layout, kept):
    job = cluster("abc")
    job.start("ab"), spread_saves(job, layout, 2, 3, 4), job.write("a", "final/model.bin", 5)
    for folder in (job.folder("a") / "out").iterdir():
        if not folder.name.endswith(f"{kept}00"):
            shutil.rmtree(folder)
    succeed(job), job.start("ab")
    expected = {"final/model.bin": "5", **{name.format(kept): str(kept) for _, name in layout if kept}}
    assert [job.read(host) for host in "ab"] == [expected] * 2


@pytest.mark.parametrize("has_restarted", [False, True])
def test_it_does_not_wait_for_a_host_that_wrote_only_logs(cluster, has_restarted):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.write("b", "rank1.log", "loss\n")
    if has_restarted:
        job.restart("ab")
    succeed(job), job.up.remove("b")
    assert job.start("ac") == whole(2)


def test_it_waits_for_a_host_that_wrote_only_at_the_end(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.write("b", "final/shard1.pt", 3), succeed(job), job.up.remove("b")
    assert start_once_it_has_waited(job, "ac", "b") == {**whole(2), "final/shard1.pt": "3"}


def test_a_host_that_once_had_rank_0_does_not_keep_its_old_checkpoint(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.restart("ba"), saves(job, 3), succeed(job), job.start("ba")
    assert [job.read(host) for host in "ab"] == [whole(3)] * 2


def test_logs_alone_are_not_announced_as_a_save(cluster):
    job = cluster("abc")
    job.start("ab"), job.write("a", "train.log", "loss\n"), succeed(job)
    assert job.start("ab") == {"train.log": "loss\n"}
    assert not job.log and job.resumption.saved is None


def go_on_unprotected(job, hosts="ab"):
    job.spec = replace(job.spec, recover=False, cwd="~/.raybootstrap/clusters/lab/jobs/job/work", submitted=job.now)
    return job.start(hosts)


@pytest.mark.parametrize("first", ["stopped", "succeeded", "unprotected"])
@pytest.mark.parametrize("last_recovers", [False, True])
def test_a_job_that_can_not_restart_gets_the_last_save_and_hands_on_all_that_it_wrote(cluster, first, last_recovers):
    job = cluster("abc")
    if first == "unprotected":
        resubmit = run_unprotected(job, "ab")
        write_saves(job, PAIR, 1, 2), resubmit()
    else:
        job.start("ab"), saves(job, 1, 2), (stop if first == "stopped" else succeed)(job)
    go_on_unprotected(job)
    assert job.read("b") == whole(2)
    write_saves(job, [*PAIR, "study.db", "final/model.pt"], 3), job.resubmit("failed")
    job.spec = replace(job.spec, recover=last_recovers)
    assert job.start("ab") == job.read("b") == {**whole(3), "study.db": "3", "final/model.pt": "3"}
    assert not job.set_aside("a")


def test_each_hosts_own_data_is_no_save(cluster):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    job.write("a", "data/train.bin", "a"), job.write("a", "data/images.tar", "")
    job.now += 35
    job.write("b", "data/train.bin", "b"), resubmit(), job.start("ab")
    assert [job.read(host) for host in "ab"] == [{"data/train.bin": host} for host in "ab"]


@pytest.mark.parametrize("away", ["b", "c"])
def test_a_driver_waits_only_for_the_host_that_has_its_checkpoint(cluster, away):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for number in (1, 2):
        job.train(300, step=30), job.write("c", "ckpt.pt", number), job.train(6, step=1)
    succeed(job), job.up.remove(away)
    hosts = "abc".replace(away, "")
    assert (start_once_it_has_waited(job, hosts, "c") if away == "c" else job.start(hosts)) == {"ckpt.pt": "2"}


@pytest.mark.parametrize(
    "names",
    [
        ["data/ppo/actor.pth", "data/ppo/critic.pth"],
        ["data/ppo/actor.pth", "data/ppo/critic.pth", "data/ppo/optimizer.pth"],
        ["data/run/generator.pt", "data/run/discriminator.pt"],
    ],
    ids=str,
)
@pytest.mark.parametrize("first", ["succeeded", "failed"])
def test_a_checkpoint_under_data_reaches_every_host(cluster, names, first):
    job = cluster("abc")
    if first == "failed":
        resubmit = run_unprotected(job, "ab")
        write_saves(job, names, 2, 3, 4), resubmit()
    else:
        job.start("ab"), saves(job, 2, 3, 4, names=names), succeed(job)
    job.start("ab")
    assert job.read("b") == dict.fromkeys(names, "4"), job.log


def test_a_driver_waits_for_the_host_of_the_save_that_it_made_as_it_ended(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc"), job.train(300, step=30), job.write("c", "ckpt.pt", 3), job.idle(1)
    succeed(job), job.up.remove("c")
    assert start_once_it_has_waited(job, "ab", "c") == {"ckpt.pt": "3"}
