"""Making a save safe, and restoring it on a host that lacks it, beside scp and rsync."""

import contextlib
import json
import re

from benchmarks.files import SCALE
from benchmarks.row import JOBS, Row, timed
from tests.bed.machine import HOME, PYTHON_BIN, UID
from tests.bed.site import Site

# How many files of which size, and the peer.
LARGE, SMALL = (1, SCALE << 31, "scp -r"), (SCALE * 10_000, 2000, "rsync -a")


@contextlib.contextmanager
def two_hosts():
    with Site(2, sshd=False) as site:
        for host in site.hosts:
            host.start_sshd("Subsystem=sftp internal-sftp")
            # scp and rsync can't bear a banner.
            host.write(".bashrc", f"PATH={PYTHON_BIN}:$PATH\n")
        site.cli("up", "--no-check", site.inventory())
        yield site


def peak_megabytes(site, word):
    script = f"for pid in $(pgrep -u {UID} -f '{word}'); do grep VmHWM /proc/$pid/status; done; true"
    return max(int(size) for host in site.hosts for size in re.findall(r"\d+", host.sh(script))) >> 10


def save_and_restore(site, count, size, peer):
    """Returns the seconds from the commit until it is safe, of the restore, and of the peer."""
    options = ["-d", "--max-restarts=1", "--launcher=node", "--hosts=gpu01"]
    job = site.json("submit", *options, "--", "python", "saving.py", str(count), str(size), cwd=JOBS)["job"]
    path = f".raybootstrap/clusters/lab/jobs/{job}"
    folder = site.hosts[0].home / path

    def logged(text):
        site.await_log(job, text)
        records = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
        return next(record["time"] for record in records if text in record["text"])

    safe = logged("is copied") - min(manifest.stat().st_mtime for manifest in folder.glob("snapshots/manifests/*"))
    helper = peak_megabytes(site, " helpe[r] ")
    theirs = timed(lambda: site.control.sh(f"{peer} gpu01:{path}/work/step-1 copy", root=False))
    site.control.sh("rm -rf copy")
    (site.shared / job).touch()
    restored = logged("the job resumes from") - logged("restart 1 of 1")
    logged("restored")
    helper, controller = (
        max(helper, peak_megabytes(site, " helpe[r] ")),
        peak_megabytes(site, " controlle[r] "),
    )
    print(f"  at most {controller} MB in the controller, and {helper} MB in a helper")
    site.cli("stop", job)
    for host in site.hosts:
        host.sh(f"rm -rf {HOME}/{path}/work {HOME}/{path}/snapshots; sync")
    return safe, restored, theirs


def measure(work, which):
    def run(site, ours_first):
        seconds = save_and_restore(site, *work)
        return seconds[which], seconds[-1]

    return run


ROWS = {
    "safe": Row(two_hosts, measure(LARGE, 0), None, 1.5),
    "restore": Row(two_hosts, measure(LARGE, 1), None, 1.5),
    "safe-small": Row(two_hosts, measure(SMALL, 0), None, 2),
    "restore-small": Row(two_hosts, measure(SMALL, 1), None, 2),
}
