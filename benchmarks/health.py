"""Whether `check-gpus` ever blames a healthy GPU, how soon a fault cordons its host, and what watching costs."""

import re
import sys
import time

from benchmarks.row import loaded, timed
from tests.bed.site import Site, blame, eventually

HEALTHY_CHECKS, WATCHED_SECONDS = 20, 60


def healthy(site):
    with loaded():
        for number in range(1, HEALTHY_CHECKS + 1):
            start, report = time.perf_counter(), site.json("check-gpus", "--seconds", "3", expect=None)
            print(f"healthy check {number}: {time.perf_counter() - start:.0f} s {blame(report)}", flush=True)


def faults(site):
    by_nvml, by_nvidia_smi = site.hosts
    for title, begin in (
        ("an Xid 79", lambda: by_nvml.raise_xid(1, 79)),
        ("a pending reset", lambda: by_nvidia_smi.change_gpus(readings={0: {"remapped_rows.pending": "Yes"}})),
    ):
        begin()
        print(f"{title} cordons its host after {timed(lambda: eventually(site.cordons)):.0f} s", flush=True)
        by_nvidia_smi.change_gpus()
        site.cli("uncordon", *site.cordons())


def cost(site):
    def use(host):
        """Ticks of the service and of all that it has started, and in kB the memory of what stays."""
        [pid] = host.sh("pgrep -f ' servic[e] [0-9]*$'").split()
        pids = [pid, *host.sh(f"pgrep -P {pid} -f ' nvml_sample[r] ' || true").split()]
        stats = host.sh(" ".join(["cat", *(f"/proc/{one}/stat" for one in pids)])).splitlines()
        memory = host.sh(" ".join(["cat", *(f"/proc/{one}/smaps_rollup" for one in pids)]))
        sizes = (sum(map(int, re.findall(rf"(?m)^{kind}: *(\d+)", memory))) for kind in ("Rss", "Anonymous"))
        return sum(int(ticks) for line in stats for ticks in line.split()[13:17]), *sizes

    before = [use(host) for host in site.hosts]
    time.sleep(WATCHED_SECONDS)
    for host, source, (then, *_) in zip(site.hosts, ("NVML, on the head", "nvidia-smi"), before, strict=True):
        ticks, resident, own = use(host)
        share = (ticks - then) / WATCHED_SECONDS
        print(f"{source}: {share:.2f}% of a core, {resident / 1000:.0f} MB resident, {own / 1000:.0f} MB its own")


with Site(2) as site:
    for host in site.hosts:
        host.give_cuda(2)
    site.hosts[0].give_nvml()
    site.cli("up", "--no-check", site.inventory())
    for part in (cost, faults, healthy):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part(site)
