import compileall
import os

import pytest
from hypothesis import settings

from raybootstrap.sources.load import load_inventory
from tests.bed import thrift
from tests.bed.machine import CHECKOUT, why_unavailable
from tests.bed.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster run in one process, so that it is made once.

    So do those on a fake clock. Their process then keeps no cluster, whose idle daemons would take a fifth of a core.
    """
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        elif item.path.parent.name in ("snapshots", "simulation"):
            item.add_marker(pytest.mark.xdist_group("fake-clock"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"Skipped under CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def bed():
    if reason := why_unavailable():
        pytest.skip(reason)
    # The unprivileged login can't write bytecode into the checkout.
    compileall.compile_dir(CHECKOUT / "raybootstrap", quiet=1)
    thrift.begin()


@pytest.fixture
def site(bed):
    """A control machine, with no hosts yet."""
    with Site() as fresh:
        yield fresh


@pytest.fixture
def load(tmp_path):
    def load_text(content, name="lab.yaml", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_inventory(path, **options)

    return load_text
