"""tests/gpu/run, as far as it goes without a GPU."""

import sys

from tests.bed.machine import CHECKOUT


def test_it_refuses_a_machine_without_gpus_and_its_harness_works_on_gloo(site):
    refused = site.control.run([CHECKOUT / "tests/gpu/run"], env={"PYTHON": sys.executable})
    assert refused.returncode == 1 and "no working GPU" in refused.stderr

    script = (
        "import pathlib; from tests.gpu.on_real_gpus import collective_test as test;"
        "test(pathlib.Path('/tmp'), 'pair', [{}, {}], 'gloo', ['--max-bytes=4096'])"
    )
    assert "pair: passed on gloo; 5 results" in site.control.run([sys.executable, "-c", script], cwd=CHECKOUT).stdout
