import pytest

from tests.bed.site import Site, eventually


@pytest.fixture(scope="package")
def lab(bed):
    """Four hosts without GPUs, brought up as the README says. One has tcsh for a login shell."""
    with Site(3) as site:
        site.add_host(shell="/usr/bin/tcsh")
        site.hosts[1].sh("prlimit --nofile=1024: --pid $(cat /run/sshd.pid)")
        site.up_report = site.json("up", "inventories/example.yaml")
        yield site
        site.cli("down", "--force")
        eventually(lambda: not site.processes())
