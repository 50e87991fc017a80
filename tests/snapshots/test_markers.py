"""Files by which a script knows that a stage is over must not outlast the work that they vouch for."""

import pytest

from tests.snapshots.histories import EVERYWHERE, PAIR, PLACES, SHARED_CWD, TRAINER, cut, saves, spread_saves, whole

WHOLE_FOLDERS = pytest.mark.parametrize("place", ["own", "local-cwd", "shared-cwd"])
MARKERS = [("DONE", ""), (".stage1", ""), ("train.stamp", ""), ("out/stage1.done", ""), ("done.json", "[1]")]


@WHOLE_FOLDERS
@pytest.mark.parametrize(("marker", "text"), MARKERS)
def test_a_marker_goes_when_the_weights_go_back(cluster, place, marker, text):
    job = cluster("abc", **PLACES[place])
    job.start("ab"), saves(job, 1, 2), cut(job, 3)
    job.write("a", marker, text), job.idle(0.3)
    assert job.restart("ab", lost="c") == whole(2)


@WHOLE_FOLDERS
@pytest.mark.parametrize(("marker", "text"), MARKERS)
def test_a_marker_comes_back_with_its_save(cluster, place, marker, text):
    job = cluster("abc", **PLACES[place])
    job.start("ab"), saves(job, 1, 2), job.write("a", marker, text), job.train(120, step=5), cut(job, 3)
    assert job.restart("cb", lost="a") == {**whole(2), marker: text}


def test_a_marker_goes_with_data_that_is_set_aside_on_another_host(job):
    job.write("b", "data/train.bin", "half", closes=False), job.write("a", "data.ready", "")
    assert job.restart("ab") == [{}, {}]


def test_a_result_on_shared_storage_stays_while_no_weights_go_back(cluster):
    job = cluster("abc", **SHARED_CWD)
    job.start("ab"), saves(job, 1, 2), job.write("a", "scores.json", "[1]")
    assert job.restart("cb", lost="a") == {**whole(2), "scores.json": "[1]"}


@EVERYWHERE
def test_a_script_still_knows_that_it_has_crashed_once(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), cut(job, 3), job.write("a", "crashed", "")
    files = job.restart("ab", has_exited=True)
    assert files == {**dict.fromkeys(PAIR, "2"), "crashed": ""}


def test_a_marker_from_before_the_first_save_stays(job):
    job.write("a", "x", ""), job.idle(2), job.write("a", "model.pt", "half", closes=False)
    assert job.restart("ab", has_exited=True)[0] == {"x": ""}


def export(job):
    saves(job, 1, 2, names=TRAINER), job.train(300, step=30)
    job.write("a", "out/final/config.json", 1), job.write("a", "out/final/pytorch_model.bin", 1)


@WHOLE_FOLDERS
@pytest.mark.parametrize(
    ("name", "appends"), [("pipeline.json", False), ("completed_stages.txt", True), ("stages.jsonl", True)]
)
def test_nothing_says_that_an_export_is_done_which_is_set_aside(cluster, place, name, appends):
    job = cluster("abc", **PLACES[place])
    job.start("ab"), job.write("a", name, "prepare\n", appends=appends), export(job)
    job.write("a", name, "train\n", appends=appends), job.idle(40, runs=True, step=2)
    assert job.restart("ab", has_exited=True)[name] == "prepare\n"
    assert not (job.folder("a") / "out/final").exists()


@WHOLE_FOLDERS
def test_a_list_keeps_the_stages_that_came_before_a_cut_save(cluster, place):
    job = cluster("abc", **PLACES[place])
    job.start("ab"), saves(job, 1, 2), job.write("a", "stages.jsonl", "eval\n", appends=True), cut(job, 3)
    assert job.restart("ab", has_exited=True) == {**whole(2), "stages.jsonl": "eval\n"}


def test_half_a_table_of_data_does_not_come_back_beside_its_marker(cluster):
    job = cluster("abc")
    job.start("ab"), job.write("a", "data/train.csv", "1\n"), job.restart("cb", lost="a")
    job.write("c", "data/train.csv", "1\n2\n"), job.write("c", "data/.ready", ""), saves(job, 1, 2)
    job.fail(lost="c"), job.reboot("a")
    assert job.start("ab") == {**whole(2), "data/train.csv": "1\n2\n", "data/.ready": ""}


@pytest.mark.parametrize("name", ["results.csv", "eval_results.jsonl", "results.txt"])
def test_a_table_of_results_in_a_shared_folder_keeps_its_rows(cluster, name):
    job = cluster("abc", **SHARED_CWD)
    job.start("ab")
    for number in (1, 2, 3):
        job.train(400, step=40), job.write("a", name, f"{number}\n", appends=True)
        job.write("a", "last.pt", number, closes=number < 3), job.train(0.3 if number == 3 else 40, step=0.3)
    assert job.restart("cb", lost="a") == {"last.pt": "2", name: "1\n2\n3\n"}


def test_a_list_of_stages_in_a_shared_folder_keeps_those_from_before_the_save(cluster):
    job = cluster("abc", **SHARED_CWD)
    job.start("ab")
    for stage in "abcd":
        job.write("a", "stages.csv", f"{stage}\n", appends=True), job.train(20, step=2)
    saves(job, 1, 2), cut(job, 3), job.write("a", "stages.csv", "trained\n", appends=True), job.idle(0.3)
    assert job.restart("cb", lost="a") == {**whole(2), "stages.csv": "a\nb\nc\nd\n"}


@pytest.mark.parametrize(
    ("name", "text"),
    [("prep.done", ""), ("stage1.done", ""), ("out/embeddings.npy", "b"), ("data/tokens_gpt2.bin", "b")],
)
@pytest.mark.parametrize(("hosts", "lost"), [("ab", ""), ("ac", "b")])
def test_one_hosts_own_work_is_not_given_to_a_host_that_has_yet_to_do_it(cluster, name, text, hosts, lost):
    job = cluster("abc")
    job.start("ab"), job.train(20, step=1), job.write("b", name, text), job.train(90, step=2)
    job.restart(hosts, lost=lost)
    assert [job.read(host) for host in hosts] == [{}, {name: text}]


LEADS_WORK = pytest.mark.parametrize(("name", "text"), [("prep.done", ""), ("done", ""), ("out/embeddings.npy", "a")])


@LEADS_WORK
@pytest.mark.parametrize("collectives", [(0, 0), (7, 7), (7, 8)], ids=["independent", "met-earlier", "at-a-barrier"])
def test_rank_0s_own_work_is_not_given_to_a_host_that_is_still_at_its_share(cluster, name, text, collectives):
    job = cluster("abc")
    job.start("ab"), job.collectives.update(dict.fromkeys("ab", collectives[0]))
    job.idle(120, runs=True, step=2), job.write("a", name, text)
    job.collectives.update(a=collectives[1]), job.idle(90, runs=True, step=2)
    job.restart("ac", lost="b")
    # Ranks that make collectives must all do a stage again, or none.
    assert [job.read(host) for host in "ac"] == [{name: text} if text or not collectives[0] else {}, {}]
    job.collectives.update(a=0), job.write("c", "status.txt", 1), job.idle(90, runs=True, step=2), job.restart("ac")
    assert job.read("c") == {"status.txt": "1"}


@LEADS_WORK
@pytest.mark.parametrize("meeting", ["a-barrier", "unequal-stages", "after-the-snapshot"])
def test_what_rank_0_has_made_for_ranks_that_met_it_goes_to_every_host(cluster, name, text, meeting):
    job = cluster("abc")
    job.start("ab"), job.collectives.update(a=7, b=8), job.idle(400, runs=True, step=4), job.write("a", name, text)
    job.collectives["a"] += {"a-barrier": 1, "unequal-stages": 5, "after-the-snapshot": 0}[meeting]
    job.idle(90, step=2, runs=True, meets=meeting == "unequal-stages")
    job.train(30 * (meeting == "after-the-snapshot"), step=2), job.restart("ac", lost="b")
    assert [job.read(host) for host in "ac"] == [{name: text}] * 2


def test_a_collective_just_before_an_early_marker_is_no_meeting(cluster):
    job = cluster("abc")
    job.start("ab"), job.idle(12, runs=True, step=1), job.collectives.update(a=1, b=1), job.idle(2, runs=True)
    job.write("a", "prep.done", ""), job.idle(90, runs=True, step=2), job.restart("ab", has_exited=True)
    assert job.read("a") == job.read("b") == {} and job.set_aside("a") == {"prep.done": ""}


def test_a_barrier_at_the_start_of_a_later_attempt_is_no_meeting(cluster):
    job, own = cluster("abcd"), {"out/embeddings.npy": "a"}
    job.start("ab"), job.idle(300, runs=True, step=10), job.write("a", *own, "a"), job.idle(120, runs=True, step=2)
    job.restart("ac", lost="b"), job.idle(30, meets=True, step=5), job.idle(300, runs=True, step=10)
    job.restart("ad", lost="c")
    assert [job.read(host) for host in "ad"] == [own, {}]


@pytest.mark.parametrize("seconds", [15, 300])
def test_what_rank_0_writes_after_a_gather_goes_to_every_host(cluster, seconds):
    job = cluster("abc")
    job.start("ab")
    for task in (2, 3, 4):
        job.idle(300, runs=True, step=10), job.collectives.update(a=task, b=task)
        job.idle(seconds, runs=True, step=5), job.write("a", "results.json", task)
    job.idle(200, runs=True, step=5), job.restart("ac", lost="b")
    assert job.read("a") == job.read("c") == {"results.json": "4"}


@pytest.mark.parametrize("launcher", ["mpi", "node"])
def test_rank_0s_marker_goes_to_ranks_whose_collectives_are_not_counted(cluster, launcher):
    job = cluster("abc", launcher=launcher)
    job.may_meet_unseen = launcher == "node"
    job.start("ab"), job.idle(120, runs=True, step=10), job.write("a", "stage1.done", "")
    job.idle(120, runs=True, step=2), job.restart("ab", has_exited=True)
    assert job.read("a") == job.read("b") == {"stage1.done": ""}


def test_rank_0s_marker_goes_to_all_once_they_have_met_in_a_later_attempt(cluster):
    job = cluster("abcd")
    job.start("ab"), job.idle(120, runs=True, step=10), job.write("a", "prep.done", "")
    job.idle(120, runs=True, step=2), job.restart("ac", lost="b")
    assert job.read("c") == {}
    job.train(240, step=5), job.restart("ad", lost="c")
    assert job.read("d") == {"prep.done": ""}


def test_rank_0s_later_result_stays_with_it_and_its_marker_does_not(cluster):
    job = cluster("abc")
    job.start("ab"), job.write("a", "prep.done", ""), job.idle(90, meets=True, step=2)
    job.idle(30, runs=True, step=2), job.write("a", "out/embeddings.npy", "a")
    job.collectives["a"] += 1
    job.idle(90, runs=True, step=2), job.restart("ac", lost="b")
    assert job.read("c") == {"prep.done": ""}


def test_weights_that_only_another_rank_saves_reach_rank_0(cluster):
    job = cluster("abc")
    job.start("ab"), spread_saves(job, [(0, "out/actor.npz"), (1, "out/critic.npz")], 1, 2, 3)
    assert job.restart("ab") == {"out/actor.npz": "3", "out/critic.npz": "3"}
