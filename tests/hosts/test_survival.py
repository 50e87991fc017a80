"""Commands that are cut short, and disks that are full."""

import os
import random
import signal
import time

import pytest

from tests.bed.machine import HOME
from tests.bed.site import blame, eventually

# Each is a line that `up` prints, or a process that it starts.
STAGES_OF_UP = ("starting Ray", "ray_start", "gcs_server", "raylet")


def cut_short(site, command, how):
    if how == "connection":
        for host in site.hosts:
            host.sh("pkill -9 -f '^sshd: trainer' || true")
    elif command.poll() is None:
        os.killpg(command.pid, getattr(signal, how))
    command.communicate(timeout=200)
    eventually(lambda: not site.control.processes(), 200)


def await_line(command, text):
    assert any(text in line for line in command.stderr)


@pytest.mark.long
def test_whenever_a_command_is_killed_the_next_puts_things_right(site):
    site.add_host(), site.add_host()
    inventory, dice = site.inventory(), random.Random(int(os.environ.get("SEED", 7)))
    ways = [*dice.sample(["SIGKILL", "connection", "SIGINT"], 3), dice.choice(["SIGKILL", "connection"])]
    for stage, how in zip(STAGES_OF_UP, ways, strict=True):
        up = site.start_cli("up", "--no-check", inventory)
        await_line(up, "starting Ray")
        eventually(lambda: stage == "starting Ray" or site.processes(stage))  # noqa: B023
        time.sleep(dice.uniform(0, 0.05 if stage == "starting Ray" else 1))
        cut_short(site, up, how)
        if how == "SIGINT":
            eventually(lambda: not site.processes())
        if stage != STAGES_OF_UP[-1]:
            site.cli("down", inventory)
            eventually(lambda: not site.processes())
    site.cli("up", "--no-check", inventory)
    assert len(site.processes("raylet/raylet ")) == len(site.processes(" keeper ")) == 2

    for number, how in enumerate(ways[:3]):
        submit = site.start_cli("submit", "--launcher", "node", "--", "sleep", "600", cwd=site.project({"file": ""}))
        jobs = site.hosts[0].home / ".raybootstrap/clusters/lab/jobs"
        eventually(lambda: len(list(jobs.glob("job-*"))) > number)  # noqa: B023
        time.sleep(dice.uniform(0, 0.1))
        cut_short(site, submit, "SIGKILL" if how == "connection" else how)
    down = site.start_cli("down", "--force")
    await_line(down, "stopping Ray")
    time.sleep(dice.uniform(0, 0.1))
    cut_short(site, down, "SIGKILL")

    site.cli("down")
    eventually(lambda: not site.processes())
    assert not [path for host in site.hosts for path in host.root.glob("tmp/rb-*")]


def test_a_full_home_costs_log_lines_but_neither_the_job_nor_down(site):
    host = site.add_host()
    state = f"{HOME}/.raybootstrap"
    host.sh(f"mkdir {state}; mount -t tmpfs -o size=8m,uid=4242 small {state}")
    fill, free = f"cat /dev/zero >{state}/filler 2>&1 || true", f"rm {state}/filler"
    host.sh(fill)
    refused = site.json("up", "--no-check", site.inventory(), expect=1)
    assert blame(refused) == {"host-refused": ["gpu01"]} and "No space left" in refused["findings"][0]["message"]
    host.sh(free)
    site.cli("up", "--no-check")

    script = f"""
        import os, time
        print("before"), time.sleep(1), os.system({fill!r})
        print("x" * 20000), time.sleep(1), os.system({free!r})
        print("after"), time.sleep(1), os.system({fill!r})
    """
    assert site.submit(script).stdout == "before\n[raybootstrap] 1 lines were lost to a full disk\nafter\n"
    site.cli("down")
    eventually(lambda: not site.processes())
