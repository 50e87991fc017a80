"""Starts that are slow, and starts that fail: who is blamed, and for what."""

import sys

from tests.bed.machine import HOME
from tests.bed.site import blame, eventually

# In `ray start`, runs a statement just before the raylet is started.
BEFORE_THE_RAYLET = """
import subprocess, sys, time
def audit(event, arguments):
    if event == "subprocess.Popen" and str(arguments[0]).endswith("/raylet"):
        {statement}
if "ray_start" in sys.orig_argv:
    sys.addaudithook(audit)
"""
RAY_OF_THE_FUTURE = """
import sys
if "ray_start" in sys.orig_argv:
    from ray._private import services
    del services.start_ray_process
"""


def customise(host, source):
    host.write("custom/sitecustomize.py", source)
    host.add_to_login(f"export PYTHONPATH={HOME}/custom")


def test_workers_wait_for_a_slow_head_and_are_not_blamed_for_one_that_fails(site):
    head, worker = site.add_host(), site.add_host()
    customise(head, BEFORE_THE_RAYLET.format(statement="sys.exit('no raylet today')"))
    report = site.json("up", "--no-check", site.inventory(), expect=1)
    assert blame(report) == {"ray-start-failed": ["gpu01"]} and "no raylet today" in report["findings"][0]["message"]

    customise(head, BEFORE_THE_RAYLET.format(statement="time.sleep(50)"))
    customise(worker, RAY_OF_THE_FUTURE)
    [finding] = site.json("up", "--no-check", expect=1)["findings"]
    assert (finding["code"], finding["hosts"]) == ("ray-unsupported", ["gpu02"])
    assert "start_ray_process" in finding["message"] and f"{sys.prefix}/bin/python" in finding["remedy"]
    eventually(lambda: not site.processes())

    customise(worker, "")
    assert not blame(site.json("up", "--no-check"))
