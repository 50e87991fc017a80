import compileall
import os

import pytest
from hypothesis import settings

from tests.bed.machine import CHECKOUT, why_unavailable
from tests.bed.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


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


@pytest.fixture
def site(bed):
    """A control machine, with no hosts yet."""
    with Site() as fresh:
        yield fresh
