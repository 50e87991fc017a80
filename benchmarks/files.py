"""`fetch` and `push`, beside scp and rsync."""

import contextlib
import os
import sys

from benchmarks.row import Row, timed
from tests.bed.machine import HOME, PYTHON_BIN
from tests.bed.site import CONTROL_ENV, Site

# Ten times the sizes show that memory does not grow with them.
SCALE = int(os.environ.get("SCALE", 1))
MAKE = f"""
import os
os.makedirs("large")
with open("large/file", "wb") as file:
    for _ in range({SCALE} * 1024):
        file.write(os.urandom(1 << 20))
for number in range({SCALE} * 10_000):
    os.makedirs(f"small/{{number // 100}}", exist_ok=True)
    with open(f"small/{{number // 100}}/{{number}}", "wb") as file:
        file.write(os.urandom(2000))
"""
WITH_MEMORY = """
import atexit, resource
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10))
from raybootstrap.cli.main import main
main()
"""
SLOW_MBIT, SLOW_MEGABYTES = 100, 128


@contextlib.contextmanager
def one_host():
    with Site(1, sshd=False) as site:
        site.hosts[0].start_sshd("Subsystem=sftp internal-sftp")
        # scp and rsync can't bear a banner.
        site.hosts[0].write(".bashrc", f"PATH={PYTHON_BIN}:$PATH\n")
        site.cli("up", "--no-check", site.inventory())
        site.job = site.json("submit", f"--cwd={HOME}", "--", "python", "-c", MAKE)["job"]
        site.control.run([sys.executable, "-c", MAKE])
        yield site


@contextlib.contextmanager
def eight_hosts_far_away():
    with Site(8) as site:
        site.cli("up", "--no-check", site.inventory())
        site.control.sh(f"head -c {SLOW_MEGABYTES}M /dev/urandom > large", root=False)
        site.control.sh(f"tc qdisc add dev wlan0 root tbf rate {SLOW_MBIT}mbit burst 256kb latency 100ms")
        yield site


def afresh(site, task):
    for machine in [site.control, *site.hosts]:
        machine.sh("rm -rf copy; sync")
    return timed(task)


def ours(*words):
    def run(site):
        command = [PYTHON_BIN / "python", "-c", WITH_MEMORY, *(word.format(site=site) for word in words)]
        done = site.control.run(command, env=CONTROL_ENV)
        assert done.returncode == 0, done.stderr
        print(f"  {words[0]}: {done.stdout.split()[-1]} MB at most")

    return lambda site: afresh(site, lambda: run(site))


def peer(line):
    return lambda site: afresh(site, lambda: site.control.sh(line, root=False))


def to_the_head_alone(site):
    inventory = site.control.write("one/lab.yaml", "hosts: [gpu01]")
    return ours("push", "-i", inventory, "large", "copy")(site)


ROWS = {
    "fetch": Row(one_host, ours("fetch", "{site.job}", "large", "--to=copy"), peer("scp -r gpu01:large copy"), 1.5),
    "push": Row(one_host, ours("push", "large", "copy"), peer("scp -r large gpu01:copy"), 1.5),
    "fetch-small": Row(
        one_host, ours("fetch", "{site.job}", "small", "--to=copy"), peer("rsync -a gpu01:small copy"), 2
    ),
    "push-small": Row(one_host, ours("push", "small", "copy"), peer("rsync -a small gpu01:copy"), 2),
    "push-8": Row(eight_hosts_far_away, ours("push", "large", "copy"), to_the_head_alone, 1.3),
}
