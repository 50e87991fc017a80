import errno
import os
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.snapshots.histories import SHARED_CWD, cluster_maker
from tests.snapshots.world import World


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    return partial(World, tmp_path, monkeypatch)


@pytest.fixture
def job(make_world):
    world = make_world()
    assert world.start("ab") == [{}, {}]
    return world


@pytest.fixture
def on_shared(make_world, monkeypatch):
    """The project is on shared storage, and the homes on another disk."""
    link = os.link

    def begin(has_links=True, home_bytes=None, **options):
        def link_within_a_disk(source, target):
            if not has_links or "/.raybootstrap/" in str(target):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            link(source, target)

        monkeypatch.setattr(os, "link", link_within_a_disk)
        job = make_world(**{"shares_cwd": True, "cwd": "/project", **options})
        job.has_optimizer = True
        job.disk_bytes = dict.fromkeys([*job.all, "all"], home_bytes) if home_bytes else {}
        job.start(job.all[:2])
        return job

    return begin


@pytest.fixture
def cluster(make_world, monkeypatch):
    return cluster_maker(make_world, monkeypatch)


@pytest.fixture(params=[{}, SHARED_CWD], ids=["own", "shared-cwd"])
def driver(cluster, request):
    job = cluster("abc", launcher="ray", **request.param)
    job.start("abc")
    return job


@pytest.fixture
def scratch(tmp_path):
    other_disk = "/var/tmp" if os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=other_disk) as folder:
        assert os.stat(folder).st_dev != tmp_path.stat().st_dev
        yield Path(folder)
