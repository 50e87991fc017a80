"""Today's code, on a cluster that an earlier release started."""

import json

import pytest

from tests import released
from tests.bed.site import blame, eventually

WAITS = """
import os, pathlib, time
print("started")
while not pathlib.Path("/tmp/go").exists():
    time.sleep(0.1)
print("went on")
time.sleep(600)
"""


@pytest.mark.parametrize("version", released.COMMITS)
def test_its_job_goes_on_and_every_command_works(site, version):
    site.add_host(), site.add_host()
    old = released.install(version, site.control)
    site.cli("up", "--no-check", site.inventory(), env=old)
    command = ["--detach", "--launcher", "torch", "--", "python", "job.py"]
    job = site.json("submit", *command, cwd=site.project({"job.py": WAITS}), env=old)["job"]
    site.await_log(job, "started", 2)
    assert site.processes(" warden")

    def todays(name, *arguments):
        answer = site.json(name, *arguments)
        then = json.loads((released.FOLDER / version / f"printed/{name}.json").read_text())
        # The recorded cluster had a failed job and a check too.
        assert {key for key in released.key_paths(then) if key.count(".") == 1} <= released.key_paths(answer)
        return answer

    def pids():
        return [host.sh("pgrep -f 'raylet/rayle[t] |gcs_serve[r] |job.p[y]$'") for host in site.hosts]

    before = pids()
    assert [host["action"] for host in todays("up", "--no-check")["hosts"]] == ["keep", "keep"]
    assert [one["state"] for one in todays("jobs")["jobs"]] == ["running"] and todays("status")["ok"]
    assert [stack["ranks"] for stack in todays("diagnose", job)["stacks"]] == [[0, 1]]
    assert "jobs-running" in blame(site.json("down", expect=1)) and pids() == before

    follower = site.start_cli("logs", "-f", job)
    for host in site.hosts:
        host.sh("touch /tmp/go")
    site.await_log(job, "went on", 2)
    assert todays("stop", job)["details"]["state"] == "stopped"
    assert follower.communicate(timeout=120)[0].count("went on") == 2

    assert site.submit("print('new')", "--launcher", "torch").stdout.count("new") == 2
    assert [one["state"] for one in site.json("jobs", env=old)["jobs"]] == ["stopped", "succeeded"]
    site.cli("down")
    eventually(lambda: not site.processes())
