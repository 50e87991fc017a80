"""Ray drivers whose tasks save on other hosts, one of which loses power."""

import re

from tests.bed.machine import HOME
from tests.bed.site import eventually

DRIVER = """
import os, pathlib, time, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
ray.init(%s)
def run_on(host, work, *arguments):
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeName"] == host]
    near = {"scheduling_strategy": NodeAffinitySchedulingStrategy(nodes[0], soft=True)} if nodes else {}
    return ray.get(ray.remote(work).options(num_cpus=0, **near).remote(*arguments))
def train(is_done):
    path = pathlib.Path("model.pt")
    step = int(path.read_text() or 0) if path.exists() else 0
    print("starts at", step, flush=True)
    while not is_done():
        for _ in range(12):
            print("training", time.time(), flush=True), time.sleep(0.5)
        step += 1
        path.write_text(str(step))
    time.sleep(1)
"""
TRAINS = """
host = "gpu03" if os.environ["RAYBOOTSTRAP_ATTEMPT"] != "0" else "gpu02"
run_on(host, train, lambda: os.uname().nodename != "gpu02")
"""
EMBEDS = """
run_on("gpu02", lambda: pathlib.Path("part-0.npy").write_text("result"))
while not os.path.exists("/opt/shared/finish"):
    print("working", time.time(), flush=True), time.sleep(0.5)
"""
DIES = """
def train_and_die():
    train(lambda: os.path.exists("/opt/shared/die"))
    pathlib.Path("model.pt").write_text("")
    os.kill(os.getpid(), 9)
attempt = os.environ["RAYBOOTSTRAP_ATTEMPT"]
run_on("gpu03", *([train_and_die] if attempt == "0" else [train, lambda: attempt == "2"]))
"""
IN_RAYS_FOLDER = 'run_on("gpu03", train, lambda: os.path.exists("/opt/shared/finish"))'


def test_a_lost_host_or_worker_costs_a_driver_neither_its_checkpoint_nor_its_results(site):
    hosts = [site.add_host() for _ in range(3)]
    site.cli("up", "--no-check", site.inventory())
    trains, embeds, dies = (site.detach(DRIVER % "" + script, "--recover") for script in (TRAINS, EMBEDS, DIES))
    unprotected = site.detach(DRIVER % 'runtime_env={"working_dir": "."}' + IN_RAYS_FOLDER, "--recover")
    site.await_log(trains, "is copied"), site.await_log(embeds, "is copied")
    site.await_log(unprotected, "nothing of its work is protected")
    site.cli("stop", unprotected), site.await_log(dies, "is copied")

    (site.shared / "die").touch()
    site.await_log(dies, "the job resumes from")
    site.await_log(dies, "is copied", site.cli("logs", dies).stdout.partition("resumes from")[0].count("is copied") + 2)
    with hosts[2].out_of_memory():
        site.await_log(dies, "Ray killed a worker that had saved model.pt on gpu03")
    log = site.cli("logs", "-f", dies).stdout
    assert "a worker that had saved model.pt died on gpu03" in log, log
    assert int(re.findall(r"starts at (\d+)", log)[-1]) > 1, log

    hosts[1].lose_power_in_silence()

    log = site.cli("logs", "-f", trains).stdout
    assert "gpu02 was lost: the job had saved model.pt there" in log, log
    assert int(re.findall(r"starts at (\d+)", log)[-1]) > 0, log
    assert site.json("fetch", trains, "model.pt", cwd=HOME)["files"] == ["model.pt"]
    (site.shared / "finish").touch()
    eventually(lambda: site.json("jobs", embeds)["jobs"][0]["state"] == "succeeded", 120)
    assert len(site.json("jobs", embeds)["jobs"][0]["attempts"]) == 1
    fetched = site.json("fetch", embeds, "part-0.npy", cwd=HOME, expect=1)
    assert fetched["files"] == ["part-0.npy"] and (site.control.home / "part-0.npy").read_text() == "result", fetched
