"""Unchanged scripts resume on hosts that share no storage, with no option, after a host has lost power."""

import re
import shutil

import pytest

from tests.bed.machine import CHECKOUT, HOME
from tests.bed.site import eventually

# Each saves after steps 20, 40 and 60. Its script, and where it is held in the middle of its third save.
SAVERS = {
    "trainer": ("by_trainer.py", "60/trainer_state.json:1"),
    "loose-shards": ("by_torch.py loose-shards", "shard1.pth.tar:3"),
    "one-file": ("by_torch.py one-file", "ckpt.pt:3"),
    "dcp-async": ("by_torch.py dcp-async", "60/.metadata.tmp:1"),
    "dcp-back-to-back": ("by_torch.py dcp-back-to-back", "60/.metadata.tmp:1"),
    "dcp-one-folder": ("by_torch.py dcp-one-folder", "__1_0.distcp:3"),
    "lightning": ("by_lightning.py", "step=60.ckpt:1"),
    "deepspeed": ("by_deepspeed.py", "rank_0_mp_rank_00_optim_states.pt:3"),
}
OPTIONS = ["-d", "--recover", "--env=OMP_NUM_THREADS=1", "--launcher=torch", "--nodes=2"]
# By saver, how a run ends that nothing disturbs.
undisturbed = {}


def outcome(site, job):
    lines = [line["text"] for line in site.json("logs", "-f", job)["lines"]]
    starts = [int(line.split()[-1]) for line in lines if line.startswith("starts at step")]
    return starts[-2:], sorted(line for line in lines if line.startswith("weights ")), "\n".join(lines)


def cut_the_power(site, savers, moment, rank, shares_cwd=False):
    _, *workers = (site.add_host() for _ in range(4))
    site.cli("up", "--no-check", site.inventory())
    sources = [*(CHECKOUT / "tests/hosts/savers").glob("*.py"), CHECKOUT / "examples/checkpoints/with_trainer.py"]
    folder = site.project({path.name: path.read_text() for path in sources})

    def submit(saver, where, hosts):
        command = ["python", "paced.py", where, *SAVERS[saver][0].split()]
        options = [*OPTIONS, f"--hosts={hosts}"]
        if shares_cwd:
            cwd = saver if where != "never" else f"undisturbed-{saver}"
            workers[2].sh(f"install -d -m 777 /opt/shared/{cwd}")
            for path in sources:
                shutil.copy(path, site.shared / cwd)
            options.append(f"--cwd=/opt/shared/{cwd}")
        return site.json("submit", *options, "--", *command, cwd=folder)["job"]

    def has_its_second_save_safe(job):
        return job["checkpoint"] and job["checkpoint"]["saved"] > (site.shared / f"step-40-{job['id']}").stat().st_mtime

    places = {"before": "59", "after": "61"}
    jobs = {saver: submit(saver, places.get(moment, SAVERS[saver][1]), "gpu02,gpu03,gpu04") for saver in savers}
    eventually(lambda: len(list(site.shared.glob("held-*"))) == len(jobs), 900)
    eventually(lambda: all(map(has_its_second_save_safe, site.json("jobs")["jobs"])), 240)
    assert "Safe save" in site.cli("jobs").stdout

    workers[rank].lose_power_in_silence()

    for saver, job in jobs.items():
        starts, weights, log = outcome(site, job)
        assert starts in ([[40, 40], [60, 60]] if moment == "after" else [[40, 40]]), log
        assert re.search("the job (resumes from|falls back to)", log) and "warning: " not in log, log
        first, second = site.json("jobs", job)["jobs"][0]["attempts"]
        assert first["resumed_from"] is None and first["started"] < second["resumed_from"] < first["ended"]
        assert first["seconds_lost"] == pytest.approx(first["ended"] - second["resumed_from"])
        if saver not in undisturbed:
            undisturbed[saver] = outcome(site, submit(saver, "never", "gpu01,gpu04"))[1]
        assert weights == undisturbed[saver] and len(weights) == 2, log
    assert not list(workers[2].home.glob(".raybootstrap/clusters/lab/jobs/*/snapshots/files/*"))
    return jobs


EVALUATES = """
import json, os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model, history = torch.nn.Linear(8, 8), pathlib.Path("history.json")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scores = json.loads(history.read_text()) if history.exists() else []
steps = torch.load("model.pt")["seen"] if os.path.exists("model.pt") else 0
for epoch in range(len(scores), 4):
    for _ in range(50):
        model(torch.ones(8)).sum().backward(), dist.all_reduce(model.weight.grad), optimizer.step(), time.sleep(0.1)
    steps += 50
    if dist.get_rank() == 0:
        torch.save({"seen": steps, **model.state_dict()}, "model.pt")
    is_cut = epoch == 2 and os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0"
    for batch in range(200 if is_cut else 40):
        dist.all_reduce(torch.ones(1)), time.sleep(0.1)
    assert not is_cut
    scores.append(0.5)
    if dist.get_rank() == 0:
        history.write_text(json.dumps(scores))
print("trained for", steps, "steps")
"""


def test_a_crash_in_an_evaluation_does_not_part_the_weights_from_their_history(site):
    site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    done = site.submit(EVALUATES, "--launcher=torch", "--max-restarts=1", "--env=OMP_NUM_THREADS=1")
    assert done.stdout.count("trained for 200 steps") == 2, done.stdout


IN_A_TABLE = (
    EVALUATES.replace("history.json", "history.csv")
    .replace("json.loads(history.read_text())", "history.read_text().split()")
    .replace("history.write_text(json.dumps(scores))", "print(epoch, file=history.open('a'), flush=True)")
)


@pytest.mark.parametrize("cut_epoch", [2, pytest.param(0, marks=pytest.mark.long)])
def test_nor_from_the_rows_by_which_the_script_counts_its_epochs(site, cut_epoch):
    site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    script = IN_A_TABLE.replace("epoch == 2", f"epoch == {cut_epoch}")
    done = site.submit(script, "--launcher=torch", "--max-restarts=1", "--env=OMP_NUM_THREADS=1")
    assert done.stdout.count("trained for 200 steps") == 2, done.stdout
    assert "history.csv" in done.stdout + done.stderr


def test_the_trainer_and_loose_shards_outlive_a_power_cut_in_the_middle_of_a_save(site):
    jobs = cut_the_power(site, ["trainer", "loose-shards"], "during", rank=1)
    aside = f".raybootstrap/clusters/lab/jobs/{jobs['loose-shards']}/set-aside/*/runs/shard0.pth.tar"
    assert list(site.hosts[1].home.glob(aside))
    # The lost host had nothing that the job did not get back.
    fetched = site.json("fetch", jobs["trainer"], ".", "--to=results", cwd=HOME)["files"]
    assert {f"results/out/checkpoint-80/rng_state_{rank}.pth" for rank in (0, 1)} <= set(fetched)

    # Of two jobs that protect nothing, only the one that saves to a local disk is warned.
    script = "import sys, time\nwhile True: open(sys.argv[1], 'w').write('weights'); time.sleep(1)"
    on_two = ["-d", "--launcher=node", "--hosts=gpu01,gpu02", "--max-restarts=1", "--notify=cat >> /opt/shared/told"]

    def submit(path, *options):
        return site.json("submit", *on_two, *options, "--", "python", "-c", script, path, cwd=site.project({"a": ""}))[
            "job"
        ]

    shared, typo = submit("/opt/shared/ckpt.pt"), submit("ckpt.pt", "--checkpoints=chekpoints")
    site.await_log(typo, "nothing of its work is protected")
    eventually(lambda: (site.shared / "told").exists() and '"unsafe"' in (site.shared / "told").read_text())
    warnings = {job["id"]: job["warnings"] for job in site.json("jobs")["jobs"]}
    assert "work/ckpt.pt" in warnings[typo][0] and not warnings[shared]


# Rank 0 alone saves. Its first attempt is cut between the two files of its fourth save.
IN_A_CWD = """
import os, pathlib, time
note, weights = pathlib.Path("meta.yaml"), pathlib.Path(".runs/model.pt")
if note.exists():
    print("found", note.read_text(), weights.read_text(), pathlib.Path("config.yaml").read_text())
    print("shell wrote", pathlib.Path("by-shell.yaml").read_text())
    raise SystemExit
for step in range(1, 5):
    if os.environ["NODE_RANK"] == "0":
        note.write_text(str(step))
        os.system(f"echo {step} > by-shell.yaml")
        if step == 4:
            os._exit(1)
        weights.parent.mkdir(exist_ok=True)
        weights.write_text(str(step))
    for _ in range(20):
        print("step", step)
        time.sleep(0.25)
"""


A_DRIVER = """
import os, ray, time
@ray.remote(resources={"node:10.78.0.2": 0.01})
def train():
    if os.path.exists("actor.yaml"):
        return print("found", open("actor.yaml").read(), open("checkpoint.pt").read(), flush=True) or time.sleep(2)
    with open("actor.yaml", "w") as settings, open("checkpoint.pt", "w") as weights:
        settings.write("its own"), weights.write("weights")
    while True:
        print("step", time.time(), flush=True), time.sleep(0.25)
ray.get(train.remote())
"""


def test_in_a_cwd_the_jobs_settings_go_back_and_the_users_stay(site):
    hosts = [site.add_host() for _ in range(2)]
    site.cli("up", "--no-check", site.inventory())
    for host in hosts:
        host.write("project/train.py", IN_A_CWD)
        host.write("project/config.yaml", "as-it-was")
    options = ["-d", "--launcher=node", "--max-restarts=1", "--cwd=project"]
    job = site.json("submit", *options, "--", "python", "train.py")["job"]
    site.await_log(job, "step 2")
    site.cli("exec", "--hosts=gpu01", "--", "sh", "-c", "printf edited > project/config.yaml")
    lines = [line["text"] for line in site.json("logs", "-f", job)["lines"]]
    assert sorted(line for line in lines if line.startswith("found")) == ["found 3 3 as-it-was", "found 3 3 edited"]
    assert lines.count("shell wrote 3") == 2

    driver = site.json("submit", "-d", "--max-restarts=1", "--cwd=project", "--", "python", "-c", A_DRIVER)["job"]
    site.await_log(driver, "is copied")
    site.cli("stop", driver)
    hosts[1].write("project/actor.yaml", "edited")
    again = site.cli("resubmit", "--in-place", driver).stdout
    assert "found edited weights" in again, again


# Each rank saves over its own file. In the third save, rank 1 is held until its host loses power.
ON_SHARED_STORAGE = """
import os, time, torch
rank = os.environ["NODE_RANK"]
if os.environ["RAYBOOTSTRAP_ATTEMPT"] != "0":
    raise SystemExit(print("found", [torch.load(f"out/mine{one}.pt") for one in "01"], sorted(os.listdir("out"))))
os.makedirs("out", exist_ok=True)
open(f"/opt/shared/ready{rank}", "w").close()
while not all(os.path.exists(f"/opt/shared/ready{one}") for one in "01"):
    time.sleep(0.01)
for step in (1, 2):
    torch.save(step, f"out/mine{rank}.pt")
    for _ in range(24):
        print("step", step)
        time.sleep(0.25)
if rank == "1":
    torch.save(3, "out/mine1.pt")
    torch.save(3, "out/ema.pt")
    open("/opt/shared/held", "w").close()
time.sleep(600)
"""
ANOTHER_RUN = "import time\nwhile True: open('out/theirs.pt', 'a').write('x' * 100_000); time.sleep(0.1)"


def test_in_a_shared_cwd_a_cut_save_goes_back_and_another_run_is_left_alone(site):
    _, *workers = (site.add_host() for _ in range(3))
    site.cli("up", "--no-check", site.inventory())
    workers[0].sh("install -d -m 777 /opt/shared/project /opt/shared/project/out")
    (project := site.shared / "project").joinpath("train.py").write_text(ON_SHARED_STORAGE)
    there = ["-d", "--launcher=node", "--cwd=/opt/shared/project"]
    other = site.json("submit", *there, "--hosts=gpu01", "--", "python", "-c", ANOTHER_RUN)["job"]
    job = site.json("submit", *there, "--recover", "--nodes=2", "--", "python", "train.py")["job"]
    eventually((site.shared / "held").exists, 120)
    host_of_rank_1 = site.json("jobs", job)["jobs"][0]["attempts"][0]["hosts"][1]
    next(worker for worker in workers if worker.name == host_of_rank_1).lose_power_in_silence()
    log = site.cli("logs", "-f", job).stdout
    assert log.count("found [2, 2] ['mine0.pt', 'mine1.pt', 'theirs.pt']") == 2, log
    assert "theirs.pt" not in log.partition("found")[0] and "warning" not in log, log
    site.cli("stop", other)
    eventually(lambda: not list(project.glob(".raybootstrap-claims*")))


@pytest.mark.long
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("moment", ["before", "during", "after"])
@pytest.mark.parametrize("savers", ["trainer loose-shards one-file", "dcp-async dcp-one-folder", "lightning deepspeed"])
def test_each_frameworks_own_saves_outlive_a_power_cut(site, savers, moment):
    cut_the_power(site, savers.split(), moment, rank=0)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("shares_cwd", [False, True])
def test_async_saves_with_no_pause_between_them_outlive_a_power_cut(site, shares_cwd):
    cut_the_power(site, ["dcp-back-to-back"], "during", rank=0, shares_cwd=shares_cwd)


@pytest.mark.long
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("savers", ["trainer loose-shards dcp-one-folder", "dcp-async lightning deepspeed"])
def test_the_frameworks_saves_outlive_a_power_cut_in_a_shared_cwd(site, savers):
    cut_the_power(site, savers.split(), "during", rank=0, shares_cwd=True)
