"""Ordinary jobs that restart in a `--cwd`. Each has a folder of its own."""

import time

import pytest

from tests.bed.machine import HOME
from tests.bed.site import Site


@pytest.fixture(scope="module")
def lab():
    with Site(2) as site:
        site.cli("up", "--no-check", site.inventory())
        yield site


def project(site, name, files):
    site.hosts[0].sh(f"install -d -m 777 /opt/shared/{name}")
    for file, text in files.items():
        (site.shared / name / file).write_text(text)
    return site.shared / name


def submit(site, name, *command, options=("--recover", "--nodes=1")):
    return site.json("submit", "-d", "--launcher=node", f"--cwd=/opt/shared/{name}", *options, "--", *command)["job"]


def log_of(site, job):
    return site.cli("logs", "-f", job, expect=None).stdout


FIRST = "import os, time, json, sys\nfirst = os.environ['RAYBOOTSTRAP_ATTEMPT'] == '0'\n"
TORN = (
    FIRST
    + """
os.makedirs("out", exist_ok=True)
for n in range(6):
    if os.path.exists(f"out/{n:04}.json"):
        continue
    with open(f"out/{n:04}.json", "w") as file:
        file.write("["), file.flush(), time.sleep(0.5)
        if n == 4 and first:
            os._exit(1)
        file.write("1]")
    for _ in range(8):
        print("step", n), time.sleep(0.25)
print("results", [open(f"out/{n:04}.json").read() for n in range(6)])
"""
)
MEMMAP = (
    FIRST
    + """
import numpy
os.makedirs("out", exist_ok=True)
done = json.load(open("progress.json")) if os.path.exists("progress.json") else 0
rows = numpy.lib.format.open_memmap("out/emb.npy", "r+" if os.path.exists("out/emb.npy") else "w+", "f4", (40,))
print("starts at", done)
for n in range(done, 40):
    rows[n] = 1
    rows.flush()
    with open("progress.json", "w") as file:
        json.dump(n + 1, file)
    print("step", n), time.sleep(0.5 * first)
    if n == 30 and first:
        raise RuntimeError("CUDA error")
print("rows filled", int(rows.sum()))
"""
)
READS_DATA = (
    FIRST
    + """
import numpy, glob
files = sorted(glob.glob("data/*.bin"))
print("found", len(files), "data files")
for name in files if first else ():
    numpy.memmap(name, dtype="u1").sum()
time.sleep(1)
sys.exit(first)
"""
)
TWO_FILES = (
    FIRST
    + """
if not first:
    sys.exit(print("found", open("out/model.pt").read(), open("out/meta.json").read()))
os.makedirs("out", exist_ok=True)
for step in (1, 2, 3):
    open("out/meta.json", "w").write(str(step))
    if step == 3:
        os._exit(1)
    open("out/model.pt", "w").write(str(step))
    for _ in range(28):
        print("step", step), time.sleep(0.25)
"""
)


@pytest.fixture(scope="module")
def batch(lab):
    scripts = {"torn": TORN, "memmap": MEMMAP, "data": READS_DATA, "path": TWO_FILES}
    for name, script in scripts.items():
        project(lab, name, {"job.py": script})
    lab.hosts[0].sh("cd /opt/shared/data; mkdir data; for n in $(seq 2040); do echo x > data/$n.bin; done", root=False)
    commands = {"path": ["sh", "-c", "PYTHONPATH=. python job.py"]}
    return {name: submit(lab, name, *commands.get(name, ["python", "job.py"])) for name in scripts}


def test_a_half_written_result_does_not_stay(lab, batch):
    assert "results " + str(["[1]"] * 6) in log_of(lab, batch["torn"])


def test_a_memory_mapped_result_stays_with_its_progress(lab, batch):
    assert "rows filled 40" in log_of(lab, batch["memmap"])


def test_data_that_is_only_read_is_not_set_aside(lab, batch):
    assert log_of(lab, batch["data"]).count("found 2040 data files") == 2


def test_a_command_that_sets_pythonpath_is_protected(lab, batch):
    assert "found 2 2" in log_of(lab, batch["path"])


# It makes its vocabulary as it starts, as every run of the sweep does. Each run saves in a folder of its own.
SWEEP = (
    FIRST
    + """
run = sys.argv[1]
os.makedirs(run, exist_ok=True)
if os.path.exists(f"{run}/model.pt"):
    sys.exit(print("found", open(f"{run}/model.pt").read(), open(f"{run}/optim.pt").read()))
open("vocab.pkl", "w").write("vocab")
for step in range(1, int(sys.argv[2])):
    for _ in range(20):
        print("step", step), time.sleep(0.25)
    open(f"{run}/model.pt", "w").write(str(step))
    if step == 3:
        print("is saving", flush=True), time.sleep(600)
    open(f"{run}/optim.pt", "w").write(str(step))
"""
)


@pytest.mark.long
def test_another_runs_vocabulary_brings_no_mixture(lab):
    project(lab, "sweep", {"job.py": SWEEP})
    job = submit(lab, "sweep", "python", "job.py", "low", "9")
    lab.await_log(job, "is saving")
    lab.cli("stop", job)
    log_of(lab, submit(lab, "sweep", "python", "job.py", "high", "1"))
    again = lab.cli("resubmit", "--in-place", job, expect=None).stdout
    assert "found 2 2" in again, again


# It logs the GPUs' state by a subprocess, as many scripts do.
WITH_A_SUBPROCESS = (
    FIRST
    + """
import subprocess
if not first:
    sys.exit(print("found", sorted(os.listdir(".")), open("config.yaml").read()))
step = 0
while not os.path.exists("/opt/shared/crash-push"):
    step += 1
    with open("gpu.log", "a") as log:
        log.write(subprocess.check_output(["cat", "/proc/meminfo"], text=True) * 4)
    if step % 20 == 1:
        open("model.pt", "w").write(str(step))
    print("step", step), time.sleep(0.3)
sys.exit(1)
"""
)


@pytest.mark.long
def test_settings_that_the_user_pushes_stay_the_users(lab):
    host = lab.hosts[0]
    host.write("local/job.py", WITH_A_SUBPROCESS), host.write("local/config.yaml", "lr: 1")
    job = lab.json(
        "submit", "-d", "--launcher=node", "--recover", "--hosts=gpu01", "--cwd=local", "--", "python", "job.py"
    )["job"]
    lab.await_log(job, "step 30")

    def push(name, text):
        lab.control.write(name, text)
        lab.cli("push", "--yes", name, f"local/{name}", cwd=HOME)

    push("config.yaml", "lr: 2")
    time.sleep(12)
    push("config.yaml", "lr: 3")
    push("next.yaml", "lr: 4")
    (lab.shared / "crash-push").touch()
    log = log_of(lab, job)
    assert (host.home / "local/config.yaml").read_text() == "lr: 3" and (host.home / "local/next.yaml").exists(), log


TRAIN = """
def train(seconds):
    for _ in range(int(seconds * 4)):
        print("step"), time.sleep(0.25)
"""
# As `booster.save_model("model.json")` does, it opens the file in C.
COMPILED = """
import ctypes
libc = ctypes.CDLL(None)
def save_model(name, text):
    file = libc.creat(name.encode(), 0o644)
    libc.write(file, text.encode(), len(text)), libc.close(file)
if not first:
    sys.exit(print("found", open("model.json").read().strip(), open("progress.json").read()))
for step in (1, 2, 3, 4):
    save_model("model.json", str(step) + " " * 200000)
    if step == 4:
        time.sleep(0.2), os._exit(1)
    open("progress.json", "w").write(str(step))
    train(8)
"""
IN_STEP = """
run = sys.argv[1]
def read():
    return [open(f"{run}/{name}.pt").read().strip() for name in ("model", "optim")]
if not first:
    open("/opt/shared/low-is-back", "w")
    sys.exit(print("found", *read()))
os.makedirs(run), open(f"/opt/shared/{run}-began", "w")
while not all(os.path.exists(f"/opt/shared/{one}-began") for one in ("low", "high")):
    time.sleep(0.01)
for step in (1, 2, 3, 4, 5):
    train(6)
    # Both runs have the same pace, and they began together.
    time.sleep(-time.time() % 2)
    open(f"{run}/model.pt", "w").write(str(step) + " " * 100000)
    if (run, step) == ("low", 5):
        time.sleep(0.5), os._exit(1)
    open(f"{run}/optim.pt", "w").write(str(step) + " " * 100000)
while not os.path.exists("/opt/shared/low-is-back"):
    train(1)
print("high has", *read())
"""


def test_a_model_that_compiled_code_saves_is_no_mixture(lab):
    project(lab, "compiled", {"job.py": FIRST + TRAIN + COMPILED})
    assert "found 3 3" in (log := log_of(lab, submit(lab, "compiled", "python", "job.py"))), log


@pytest.mark.long
def test_runs_with_their_own_pythonpath_that_save_at_one_moment_are_told_apart(lab):
    project(lab, "in-step", {"job.py": FIRST + TRAIN + IN_STEP})
    low, high = (
        submit(lab, "in-step", "sh", "-c", f"PYTHONPATH=. python job.py {run}", options=["--recover", "--hosts=gpu01"])
        for run in ("low", "high")
    )
    assert "high has 5 5" in log_of(lab, high)
    assert "found 4 4" in (log := log_of(lab, low)), log


def test_fetch_needs_no_absent_host_for_a_shared_folder(lab):
    project(lab, "outputs", {})
    job = submit(lab, "outputs", "sh", "-c", "echo 1 > scores.json", options=("--recover", "--nodes=2"))
    log_of(lab, job)
    lab.hosts[1].stop_sshd()
    try:
        fetched = lab.json("fetch", job, "scores.json", cwd=HOME)
    finally:
        lab.hosts[1].start_sshd()
    assert fetched["files"] == ["scores.json"] and not fetched["findings"], fetched
