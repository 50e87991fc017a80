"""Ray Train's layout: it lists a new checkpoint in its index, and then deletes the oldest."""

import json
import shutil

import pytest

from tests.snapshots.histories import EVERYWHERE

INDEX = "out/run/checkpoint_manager_snapshot.json"


@EVERYWHERE
@pytest.mark.parametrize("num_to_keep", [1, 3])
def test_every_checkpoint_that_its_index_lists_comes_back(cluster, options, num_to_keep):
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
