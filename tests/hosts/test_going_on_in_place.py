"""Going on after jobs that could not restart, on local disks, and after a host's loss."""

from tests.bed.machine import HOME

# Only rank 0 saves. It keeps one numbered folder beside `ckpt.txt`, and deletes the one before.
EXTENDS = """
import glob, os, pathlib, shutil, time
saved = pathlib.Path("ckpt.txt")
step = int(saved.read_text()) if saved.exists() else 0
print("found", step, flush=True)
time.sleep(3)
if os.environ["NODE_RANK"] == "0":
    old = glob.glob("out/*")
    os.makedirs(f"out/step-{step + 100}")
    pathlib.Path(f"out/step-{step + 100}/model.bin").write_text("weights")
    saved.write_text(str(step + 100))
    [shutil.rmtree(folder) for folder in old]
"""
IS_CUT = """
import glob, os, pathlib, sys
if glob.glob("out/*"):
    sys.exit(print("newest", max(glob.glob("out/*"))))
for step, text in ((100, "weights"), (200, "")):
    os.makedirs(f"out/checkpoint-{step}")
    pathlib.Path(f"out/checkpoint-{step}/model.pt").write_text(text)
sys.exit(1)
"""
CUTS_ITS_ONLY_SAVE = """
import os, pathlib, sys
saved = pathlib.Path("ckpt.bin")
if os.environ["NODE_RANK"] == "0":
    is_extended = saved.exists()
    saved.write_text("cut" if is_extended else "whole")
    sys.exit(is_extended)
"""


def test_every_rank_goes_on_from_the_last_whole_save_and_fetch_brings_no_deleted_one(site):
    site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    job = site.detach(EXTENDS, "--launcher=node", "--nodes=2")
    cut = site.detach(IS_CUT, "--launcher=node", "--nodes=1")
    only = site.detach(CUTS_ITS_ONLY_SAVE, "--launcher=node", "--nodes=2")
    site.cli("logs", "-f", only), site.cli("resubmit", "--in-place", only, expect=1)
    said = str(site.cli("fetch", only, "ckpt.bin", "--to", f"{HOME}/only"))
    assert "the save that the job began with" in said and "outputs-unconfirmed" in said
    fetched = {path.name: path.read_text() for path in (site.control.home / "only").iterdir()}
    assert fetched == {"ckpt.bin": "cut", "ckpt.bin.safe": "whole"}
    site.cli("logs", "-f", job), site.cli("logs", "-f", cut, expect=None)
    assert "newest out/checkpoint-100" in site.cli("resubmit", "--in-place", cut).stdout
    for step in (100, 200):
        assert site.cli("resubmit", "--in-place", job).stdout.count(f"found {step}") == 2
    site.cli("fetch", job, "out", "--to", f"{HOME}/got")
    got = site.control.home / "got/out"
    assert sorted(str(path.relative_to(got)) for path in got.rglob("*")) == ["step-300", "step-300/model.bin"]


def test_a_job_starts_without_a_host_that_was_lost_a_moment_ago(site):
    site.add_host(), site.add_host()
    site.cli("up", "--no-check", site.inventory())
    site.hosts[1].cut_power()
    for options in ([], ["--recover"]):
        done = site.cli("submit", "--launcher=node", "--nodes=1", "--cwd=/tmp", *options, "--", "echo", "it ran")
        assert "it ran" in done.stdout and "starts without it" in done.stderr
    assert "host-unreachable" in site.cli("submit", "--launcher=node", "--cwd=/tmp", "--", "true", expect=1).stderr
