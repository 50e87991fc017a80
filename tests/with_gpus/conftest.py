import pytest

from tests.bed.site import Site


@pytest.fixture(scope="package")
def lab(bed):
    """Hosts with 4 and 2 stand-in GPUs, which Ray schedules, under a head with none."""
    with Site(3) as site:
        site.hosts[1].give_gpus(4)
        site.hosts[2].give_gpus(2)
        site.up_report = site.json("up", site.inventory(), expect=1)
        yield site
