"""The DDP example under random faults, with nobody's help. It must end as an undisturbed run does.

python -m benchmarks.soak [FAULTS] [SEED]
"""

import random
import sys
import time

import torch

from benchmarks.row import JOBS
from tests.bed import steps
from tests.bed.machine import CHECKOUT, HOME, UID
from tests.bed.site import CONTROL_ENV, Site, eventually

FAULTS = int(sys.argv[1]) if sys.argv[1:] else 30
SEED = int(sys.argv[2]) if sys.argv[2:] else 1
HOSTS, RANKS, STEPS_A_FAULT = 4, 2, 60
# The job counts as going on once it has taken steps for this long.
STEADY_SECONDS, PATIENCE_SECONDS = 8, 600
# Words in their command lines.
OWN_PROCESSES = (
    *(" controller ", " supervisor", " helper ", " service ", " keeper ", " jobs_entrypoint ", " nvml_sampler "),
    *("raylet/raylet ", "gcs_server/gcs_server", "dashboard/dashboard.py", "ray::"),
)


class Soak:
    def __init__(self, site, chance):
        self.site, self.chance, self.job = site, chance, None
        self.start_supervise()

    def start_supervise(self):
        line = f"exec raybootstrap supervise {self.site.inventory()} 2>> supervise.log"
        self.site.control.start(["sh", "-c", line], env=CONTROL_ENV)

    def kill_supervise(self):
        self.site.control.sh("pkill -9 -f 'raybootstrap supervis[e]'")

    def submit(self):
        """It saves in its own folder, in place, so that only snapshots bring it to another host."""
        files = {path.name: path.read_text() for path in (JOBS / "paced.py", CHECKOUT / "examples/ddp/train.py")}
        script = ["paced.py", "train.py", f"--steps={FAULTS * STEPS_A_FAULT}", "--checkpoint=ckpt.pt"]
        options = ["--detach", "--recover", "--launcher=torch", f"--nodes={RANKS}"]
        self.job = self.site.json("submit", *options, "--", "python", *script, cwd=self.site.project(files))["job"]

    def latest_attempt(self):
        attempts = steps.spans(self.site, self.job)
        return list(attempts[max(attempts)].values()) if attempts else []

    def await_steps(self):
        now = time.time()

        def is_steady():
            ranks = self.latest_attempt()
            return len(ranks) == RANKS and all(last - max(first, now) > STEADY_SECONDS for _, first, last in ranks)

        eventually(is_steady, PATIENCE_SECONDS)

    def head(self):
        return next((host for host in self.site.hosts if host.processes("gcs_server/gcs_server")), self.site.hosts[0])

    def victim(self):
        """Mostly a host that matters."""
        in_use = [host for host in self.site.hosts if host.name in [name for name, _, _ in self.latest_attempt()]]
        host = self.chance.choice([*in_use, *in_use, self.head(), self.chance.choice(self.site.hosts)])
        return host, f"{host.name}{', the head' * (host is self.head())}"

    def power_cut(self):
        (host, name), seconds = self.victim(), self.chance.randint(5, 45)
        yield f"{name}: no power for {seconds} s"
        host.lose_power_in_silence()
        time.sleep(seconds)
        if self.chance.random() < 0.5:
            host.empty_tmp()
        self.site.reboot(host)

    def network_cut(self):
        (host, name), seconds = self.victim(), self.chance.randint(5, 45)
        match = self.chance.choice(["iifname != lo", f"iifname {host.fast_nic}"])
        yield f"{name}: {match} is dropped for {seconds} s"
        host.drop(match)
        time.sleep(seconds)
        host.restore_links()

    def gpu_fault(self):
        host, name = self.victim()
        yield f"{name}: an ECC error and Xid 48, until it is rebooted"
        host.change_gpus(faults={0: "ecc"})
        host.raise_xid(0, 48)
        time.sleep(self.chance.randint(10, 25))
        host.lose_power_in_silence()
        host.change_gpus()
        self.site.reboot(host)

    def kill(self):
        if self.chance.random() < 0.1:
            yield "supervise is killed, and started again"
            self.kill_supervise()
            self.start_supervise()
            return
        host, name = self.victim()
        rows = host.sh(f"ps -ww -u {UID} -o pid=,args=").splitlines()
        pids = {word: row.split()[0] for word in OWN_PROCESSES for row in rows if word in f"{row} "}
        word = self.chance.choice(sorted(pids)) if pids else "nothing"
        yield f"{name}: {word.strip()} is killed"
        host.sh(f"kill -9 {pids.get(word, '')} || true")

    def disturb(self):
        kinds = [self.power_cut, self.network_cut, self.gpu_fault, self.kill, self.kill] * FAULTS
        for number, fault in enumerate(self.chance.sample(kinds[:FAULTS], FAULTS), 1):
            start = time.monotonic()
            for words in fault():
                print(f"{time.strftime('%H:%M:%S')} {number:2} {words}", flush=True)
            self.await_steps()
            print(f"{'':12}it trains after {time.monotonic() - start - STEADY_SECONDS:.0f} s", flush=True)

    def finish(self, name):
        (self.site.shared / "hurry").touch()
        details = self.site.json("logs", "-f", self.job)["details"]
        assert details["state"] == "succeeded", details
        steps.assert_no_overlap(self.site, self.job)
        resumed = [attempt["resumed_from"] or 0 for attempt in details["attempts"]]
        assert all(resumed[1:]), f"an attempt started from nothing: {resumed}"
        self.site.cli("fetch", self.job, "ckpt.pt", f"--to={HOME}/{name}")
        return details["attempts"]

    def is_whole(self):
        status = self.site.json("status", expect=None)
        return status["ok"] and all(host["state"] == "alive" and not host["cordoned"] for host in status["hosts"])


with Site(HOSTS) as site:
    for host in site.hosts:
        host.give_cuda(1)
        host.give_nvml()
    site.cli("up", "--no-check", site.inventory())
    soak = Soak(site, random.Random(SEED))
    soak.submit()
    soak.await_steps()
    site.await_log(soak.job, "is copied")
    soak.disturb()
    causes = [attempt["cause"] for attempt in soak.finish("disturbed")]
    print(f"{len(causes)} attempts, none overlapping: {', '.join(map(str, causes))}", flush=True)
    eventually(lambda: time.sleep(3) or soak.is_whole(), PATIENCE_SECONDS)
    print("every host is back, and none is cordoned", flush=True)

    soak.submit()
    assert len(soak.finish("undisturbed")) == 1
    ours, theirs = (torch.load(site.control.home / name / "ckpt.pt") for name in ("disturbed", "undisturbed"))
    assert ours["step"] == theirs["step"] == FAULTS * STEPS_A_FAULT
    assert all(torch.equal(weights, theirs["model"][name]) for name, weights in ours["model"].items())
    print("the weights are the same, bit for bit", flush=True)
    site.cli("down")
    # Long enough for `supervise` to start the cluster again, which it must not.
    time.sleep(20)
    soak.kill_supervise()
    time.sleep(5)
    assert not site.processes(), site.processes()
    print("no process is left")
