"""Counting writes with the kernel's inotify."""

import collections
import time
import zipfile

from raybootstrap.onhost.checkpoints.rewrites import Rewrites


def save(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "weights")


def test_writes_are_counted_in_a_folder_that_is_made_with_the_first(tmp_path):
    rewrites, counts = Rewrites(lambda path: False), collections.Counter()
    rewrites.watch([str(tmp_path)])
    (folder := tmp_path / "runs/1").mkdir(parents=True)
    for name in ("shard0.pt", "shard1.pt", "notes.txt", "shard0.pt", "draft"):
        save(folder / name)
        counts += rewrites.take().counts
        time.sleep(0.01)
    (folder / "draft").rename(folder / "shard0.pt")
    assert counts + rewrites.take().counts == {str(folder / "shard0.pt"): 3, str(folder / "shard1.pt"): 1}
