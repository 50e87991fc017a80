"""Files by which a script knows that a stage is over must not outlast the work that they vouch for."""

import pytest

from tests.snapshots.histories import EVERYWHERE, PAIR, PLACES, SHARED_CWD, cut, saves, whole

WHOLE_FOLDERS = pytest.mark.parametrize("place", ["own", "local-cwd", "shared-cwd"])
MARKERS = [("DONE", ""), (".stage1_complete", ""), ("_SUCCESS", ""), ("out/stage1.done", ""), ("done.json", "[1]")]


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
