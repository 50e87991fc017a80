"""Scripts that save every few seconds, so that their first saves may be taken for one."""

import pytest

from tests.snapshots.test_epochs import world_of

LAYOUTS = {
    "pairs": ["out/G_{epoch}.pth", "out/D_{epoch}.pth"],
    "scores in a numbered run": ["runs/r50/model_{epoch}_0.{epoch}1.pt", "runs/r50/optim.pt"],
    "results": ["out/emb_{epoch}.npy", "out/progress.json"],
}


@pytest.mark.parametrize("trains", [False, True], ids=["silent", "printing"])
@pytest.mark.parametrize("seconds", [4.5, 7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_save_comes_back_whole(make_world, layout, seconds, trains):
    job, names = world_of(make_world, 2), LAYOUTS[layout]
    for epoch in range(1, 26):
        job.idle(seconds, runs=True, trains=trains, step=seconds / 4)
        for name in names[: 1 if epoch == 25 else 2]:
            job.write("a", name.format(epoch=epoch), epoch)
    job.idle(1, runs=True, step=0.5)
    files = job.restart("cb", lost="a")[0]
    newest = max(map(int, files.values()))
    assert newest >= 23
    assert [files.get(name.format(epoch=newest)) for name in names] == [str(newest)] * 2
