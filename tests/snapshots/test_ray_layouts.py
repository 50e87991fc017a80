"""The layouts of Ray Train and Ray Tune."""

import json
import shutil

import pytest

from tests.snapshots.histories import EVERYWHERE, SHARED_CWD
from tests.snapshots.test_trials import play

INDEX = "out/run/checkpoint_manager_snapshot.json"


@EVERYWHERE
@pytest.mark.parametrize("num_to_keep", [1, 3])
def test_every_checkpoint_that_its_index_lists_comes_back(cluster, options, num_to_keep):
    """Ray Train lists a new checkpoint, and then deletes the oldest."""
    job = cluster("abc", launcher="ray", **options)
    job.start("abc"), job.write("b", "out/run/.validate_storage_marker", ""), job.train(100, step=10)
    assert not job.guard.ledger.current
    kept = []
    for step in range(1, 7):
        kept.append(f"out/run/checkpoint_2027-01-02_17-{10 + 2 * step}-{step * 37 % 60:02}.{step * 123457:06}")
        job.train(100, step=10), job.write("b", f"{kept[-1]}/model.pt", step)
        job.write("b", INDEX, json.dumps(kept[-num_to_keep:]))
        if len(kept) > num_to_keep:
            shutil.rmtree(job.folder("b") / kept.pop(0))
    job.idle(0.3), job.restart("ac", lost="b")
    found = job.read("c")
    assert [found[f"{folder}/model.pt"] for folder in json.loads(found[INDEX])] == ["3", "4", "5"][-num_to_keep:]
    assert "resumes from out/run/checkpoint_2027" in job.log[-1]


@pytest.mark.parametrize("sync_seconds", [10, 37])
def test_tunes_own_files_neither_hold_up_its_trials_nor_are_lost(cluster, sync_seconds):
    job = cluster("abc", launcher="ray", **SHARED_CWD)
    job.start("abc")
    trials = {f"out/trial_e8c5e_0000{n}_{n}_lr=0.{n}_2027-01-02_18-32-49": 70 + 23 * n for n in range(3)}
    state, events = "out/experiment_state-2027-01-02_18-32-49.json", []
    for trial, period in trials.items():
        for step in range(1, 9):
            for lag, file in ((0, "model.pt"), (4, "optimizer.pt")):
                events.append((step * period + lag, "b", f"{trial}/checkpoint_{step:06}/{file}", step))
    for at in range(1, 500, sync_seconds):
        synced = [state, state.replace("experiment_state", "searcher-state").replace("json", "pkl")]
        synced += [f"{trial}/{file}" for trial in trials for file in ("params.pkl", "params.json", "result.json")]
        events += [(at, "a", name, at) for name in synced]
    play(job, events, until=423)
    assert not job.guard.warnings
    found = job.restart("ac", lost="b")
    for trial, newest in zip(trials, (5, 4, 3), strict=True):
        assert max(name for name in found if name.startswith(f"{trial}/c")).endswith(f"{newest}/optimizer.pt")
    assert 423 - 2 * sync_seconds <= int(found[state]) <= 420 and "/checkpoint_0" in job.log[-1]


def test_a_dated_file_that_is_saved_in_place_is_no_result(on_shared):
    job = on_shared()
    for step in range(1, 7):
        job.train(100, step=10), job.write("a", "net_20270102.pt", step)
    job.train(100, step=10), job.write("a", "net_20270102.pt", "cut", closes=False), job.idle(0.3)
    assert job.restart("bc", lost="a")[0] == {"net_20270102.pt": "6"}
