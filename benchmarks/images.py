"""`image`, on rootless Podman: spreading an image, and what an unchanged `up` costs inside containers."""

import contextlib
import json
import re
import shutil
import time

from benchmarks.files import SLOW_MBIT
from benchmarks.row import Row, timed
from raybootstrap.core.names import image_folder
from tests.bed.engines import BORROWED, PODMAN, give_podman, make_image
from tests.bed.site import Site

MEGABYTES = 1024
LOADED = re.compile(r"(?m)^debug +(\S+) \S+ images\.load\(.* answered after (\S+) s$")


@contextlib.contextmanager
def eight_hosts_far_away():
    with Site(8) as site:
        for host in site.hosts:
            give_podman(host)
        make_image(site.hosts[0], "localhost/made", "large", megabytes=MEGABYTES)
        site.hosts[0].sh(f"{PODMAN} save -o made.tar localhost/made", root=False)
        shutil.move(site.hosts[0].home / "made.tar", site.control.home / "train.tar")
        site.control.sh(f"tc qdisc add dev wlan0 root tbf rate {SLOW_MBIT}mbit burst 256kb latency 100ms")
        yield site


def spread_to(count):
    """Times `up` until the image has reached every host, and prints when their engines had unpacked it.

    No Ray is started. Test hosts unpack on the same two cores, which real ones would do side by side.
    """

    def run(site):
        for host in site.hosts:
            host.sh(f"{PODMAN} rmi --all --force; rm -rf {image_folder('')}; sync", root=False)
        names = [host.name for host in site.hosts[:count]]
        # The engine refuses this argument, which ends `up` there.
        inventory = site.inventory(hosts=names, gpus=0, image={"name": "train.tar", "args": "--stop-here"})
        start = time.perf_counter()
        done = site.cli("up", "--json", "--verbose", inventory, expect=1)
        seconds, last = time.perf_counter() - start, json.loads(done.stdout)["findings"][-1]
        loads = [(float(end), float(length)) for end, length in LOADED.findall(done.stderr)]
        assert (last["code"], last["hosts"], len(loads)) == ("container-failed", names, count)
        print(f"  unpacked on {count} after {seconds:.0f} s")
        return seconds - (max(end for end, _ in loads) - max(end - length for end, length in loads))

    return run


@contextlib.contextmanager
def four_in_containers_and_four_bare():
    with Site(8) as site:
        names = [host.name for host in site.hosts]
        for host in site.hosts[:4]:
            give_podman(host)
        make_image(site.hosts[0], "localhost/train", "small")
        site.inside = site.inventory("inside", hosts=names[:4], image={"name": "localhost/train", "mounts": BORROWED})
        site.outside = site.inventory("outside", hosts=names[4:])
        for inventory in (site.inside, site.outside):
            site.cli("up", "--no-check", inventory)
        yield site


ROWS = {
    "image-8": Row(eight_hosts_far_away, spread_to(8), spread_to(1), 1.3),
    "image-again": Row(
        four_in_containers_and_four_bare,
        lambda site: timed(lambda: site.cli("up", "--no-check", site.inside)),
        lambda site: timed(lambda: site.cli("up", "--no-check", site.outside)),
        None,
    ),
}
