"""Cold starts of four hosts, one after another, beside two busy loops for each core. Each must succeed."""

import sys
import time

from benchmarks.row import loaded
from tests.bed.site import Site, blame

STARTS = int(sys.argv[1]) if sys.argv[1:] else 10

with Site(4) as site:
    for number in range(1, STARTS + 1):
        start = time.perf_counter()
        with loaded(2):
            report = site.json("up", "--no-check", site.inventory())
        assert not blame(report), report["findings"]
        print(f"start {number}: {time.perf_counter() - start:.0f} s", flush=True)
        site.cli("down")
