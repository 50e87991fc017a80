import json
import re

import pytest

COUNTS = """
    import os, pathlib
    mark = pathlib.Path("mark")
    mark.write_text(mark.read_text() + "x" if mark.exists() else "x")
    print("ran", mark.read_text(), os.environ["SECRET"], os.environ["WORLD_SIZE"])
"""


def test_a_job_runs_again_as_it_was_submitted_or_in_its_old_folder(lab):
    first = lab.submit(COUNTS, "--launcher=torch", "--hosts=gpu02", "--env=SECRET=hush", "--notify=exit 9")
    job = re.search(r"Submitted (\S+)\.", first.stderr)[1]
    assert "[rank 0 gpu02] ran x hush 1" in lab.cli("resubmit", job).stdout
    assert "[rank 0 gpu02] ran xx other 1" in lab.cli("resubmit", job, "--in-place", "--env=SECRET=other").stdout
    assert "--notify exited with 9, for the event `succeeded`" in lab.cli("logs", job).stdout


@pytest.mark.long
def test_a_job_that_hangs_again_with_no_progress_is_given_up(lab):
    options = ["--json", "--recover", "--launcher=node", "--nodes=1", "--hang-timeout=2"]
    details = json.loads(lab.submit("import time; time.sleep(600)", *options, expect=124).stdout)["details"]
    assert [one["cause"] for one in details["attempts"]] == ["hang"] * 2 and not lab.cordons()
    assert details["message"].endswith("the same error came again, with no new progress")


SAVES_WHEN_STOPPED = """
import os, pathlib, signal, sys, time
files = [pathlib.Path(name) for name in ("model.pt", "optimizer.pt")]
[step] = {int(file.read_text()) if file.exists() else 0 for file in files}
def save_and_exit(*_):
    if os.environ["RAYBOOTSTRAP_HOST"] == "gpu02":
        [file.write_text(str(step + 1)) for file in files]
    sys.exit()
signal.signal(signal.SIGTERM, save_and_exit)
print("starts at", step, flush=True)
save_and_exit() if step else time.sleep(600)
"""


def test_every_host_goes_on_from_what_one_saved_as_the_job_was_stopped_or_succeeded(lab):
    job = lab.detach(SAVES_WHEN_STOPPED, "--max-restarts=1", "--launcher=node", "--hosts=gpu02,gpu03")
    lab.await_log(job, "starts at 0", 2), lab.cli("stop", job)
    for step in "12":
        job = lab.json("resubmit", "--in-place", job)["job"]
        assert re.findall(r"starts at (\d+)", lab.cli("logs", job).stdout) == [step] * 2
