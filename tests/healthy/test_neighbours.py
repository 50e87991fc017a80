"""Two jobs in one `--cwd` on local disks."""

import textwrap

from tests.bed.machine import HOME

TRAIN = """
    import os, pathlib, sys, time
    save, crash = pathlib.Path("mine/ckpt.pt"), pathlib.Path("/opt/shared/crash-beside-another")
    if os.environ["RAYBOOTSTRAP_ATTEMPT"] != "0":
        sys.exit(print("resumed from", save.read_text()[:5]))
    save.parent.mkdir()
    save.write_text("whole" * 100_000)
    while not crash.exists():
        print("training")
        time.sleep(0.2)
    with save.open("w") as file:
        file.write("torn!")
        raise RuntimeError("in the middle of a save")
"""
OTHER = "import time; open('theirs.pt', 'w').write('theirs' * 100_000); print('written'); time.sleep(600)"


def test_a_job_resumes_from_its_own_save_and_the_others_weights_stay(lab):
    host = lab.hosts[1]
    host.write("sweep/train.py", textwrap.dedent(TRAIN))
    there = ["--launcher=node", "--hosts=gpu02", f"--cwd={HOME}/sweep"]
    job = lab.json("submit", "-d", "--max-restarts=1", *there, "--", "python", "train.py")["job"]
    lab.await_log(job, "is copied")
    other = lab.json("submit", "-d", *there, "--", "python", "-c", OTHER)["job"]
    lab.await_log(other, "written")
    lab.await_log(job, "training", lab.cli("logs", job).stdout.count("training") + 10)
    (lab.shared / "crash-beside-another").touch()
    log = lab.cli("logs", "-f", job).stdout
    lab.cli("stop", other)
    assert "resumed from whole" in log and "theirs.pt" not in log, log
    assert (host.home / "sweep/theirs.pt").read_text() == "theirs" * 100_000
