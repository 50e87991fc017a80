"""Colleagues on one cluster: the line, names, shells."""

import json
import re
import signal
import time

import pexpect
import pytest

from tests.bed.machine import HOME
from tests.bed.site import CONTROL_ENV, eventually

SUBMIT_MANY = """
import raybootstrap
with raybootstrap.Cluster() as cluster:
    for number in range(6):
        cluster.submit("true", launcher="node", hosts="gpu03", cwd=".", name=f"many{number}", detach=True)
"""


def submit(lab, name, *options, line="sleep 600", **more):
    words = ["-d", "--launcher=node", "--cwd=.", f"--name={name}", *options, "--", "sh", "-c", line]
    return lab.json("submit", *words, **more)["details"]


def details(lab, job):
    return lab.json("jobs", job)["jobs"][0]


def live(lab):
    return [job["id"] for job in lab.json("status", expect=None)["jobs"]]


def terminal(lab, *words, cwd=HOME):
    argv = lab.control.command(["raybootstrap", *words], env=CONTROL_ENV | {"TERM": "xterm"}, cwd=cwd)
    return pexpect.spawn(argv[0], argv[1:], encoding="utf-8", timeout=180, dimensions=(30, 100))


@pytest.mark.long
def test_a_large_job_is_not_overtaken_and_jobs_in_line_cost_no_process(lab):
    submit(lab, "first", "--hosts=gpu02", env={"USER": "colleague"})
    eventually(lambda: details(lab, "first")["state"] == "running")
    assert submit(lab, "large", line="true")["position"] == 1
    assert lab.control.run(["python", "-c", SUBMIT_MANY], env=CONTROL_ENV).returncode == 0
    submit(lab, "then", "--hosts=gpu02", "--after=many5", line="true")
    submit(lab, "never", "--hosts=gpu02", "--after=first", line="true")
    assert len(lab.hosts[0].processes(" controller ")) == 1 and details(lab, "many3")["position"] == 5
    table = lab.cli("jobs").stdout
    assert re.search(r"first +colleague +running +gpu02 +4 +0 ", table) and re.search(
        r"large +trainer +waiting, #1 ", table
    )
    lab.cli("stop", "many2")
    assert lab.cli("stop", expect=2, env={"USER": "stranger"}).stderr.count("no job of yours") == 1

    lab.hosts[0].sh("pkill -9 -f ' servic[e] [0-9]*$'")
    assert lab.json("stop", env={"USER": "colleague"})["details"]["name"] == "first"
    assert lab.json("logs", "-f", "then")["details"]["state"] == "succeeded"
    jobs = {job["name"]: job for job in lab.json("jobs")["jobs"] if job["name"]}
    order = sorted(
        (name for name in jobs if jobs[name]["attempts"]), key=lambda name: jobs[name]["attempts"][0]["started"]
    )
    assert order == ["first", "large", *(f"many{number}" for number in range(6) if number != 2), "then"]
    assert jobs["never"]["state"] == "failed" and "did not succeed: stopped" in jobs["never"]["message"]
    eventually(lambda: not lab.processes(" controller "))


def test_a_shell_is_a_terminal_and_passes_input_and_status_through(lab):
    shell = terminal(lab, "shell", "gpu03")
    shell.sendline("echo $RAYBOOTSTRAP_HOST $TERM $(stty size); sleep 600")
    shell.expect_exact("gpu03 xterm 30 100")
    eventually(lambda: lab.processes("sleep 600"))
    shell.setwinsize(40, 90)
    shell.sendintr()
    shell.sendline(
        "sleep 1; stty size; python -c 'import curses; print(curses.wrapper(lambda s: s.getmaxyx()))'; exit 7"
    )
    shell.expect_exact("40 90")
    shell.expect_exact("(40, 90)")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 7

    argv = ["raybootstrap", "shell", "--", "sh", "-c", "rev; echo oops >&2; exit 3"]
    done = lab.control.run(argv, stdin="abc\n" * 500_000, env=CONTROL_ENV)
    assert (done.stdout, done.stderr, done.returncode) == ("cba\n" * 500_000, "oops\n", 3)
    assert "No such file" in lab.cli("shell", "--", "nothing-here", expect=127).stderr


@pytest.mark.long
def test_a_breakpoint_fails_a_job_with_advice_and_stops_a_shell_whose_gpus_always_come_back(lab):
    folder = lab.project({"train.py": "import os\nseen = os.environ['CUDA_VISIBLE_DEVICES']\nbreakpoint()\nexit(4)"})
    failed = lab.cli("submit", "--launcher=node", "--hosts=gpu03", "--", "python", "train.py", cwd=folder, expect=1)
    assert "raybootstrap shell --gpus 1 -- python" in failed.stderr
    assert "raybootstrap shell --gpus 1 -- python" in lab.cli("logs").stderr
    shell = terminal(lab, "shell", "gpu03", "--gpus=2", "--", "python", "train.py", cwd=folder)
    shell.expect_exact("(Pdb)")
    shell.sendline("p seen")
    shell.expect_exact("'0,1'")
    assert submit(lab, "behind", "--hosts=gpu03", line="true")["position"] == 1
    shell.sendline("c")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 4 and lab.json("logs", "-f")["details"]["name"] == "behind"

    lab.start_cli("shell", "--gpus=1", "--", "sh", "-c", "trap '' HUP; setsid sleep 601 & sleep 601", cwd=folder)
    eventually(lambda: len(lab.processes("sleep 601")) >= 2)
    lab.control.sh("pkill -9 -f 'raybootstrap shel[l]'")
    eventually(lambda: not lab.processes("sleep 601") and not live(lab))


def test_forward_reaches_a_hosts_loopback(lab):
    lab.hosts[2].write("board/index.html", "a chart")
    lab.hosts[2].start(["python3", "-m", "http.server", "-b", "127.0.0.1", "-d", "board", "6006"])
    tunnel = lab.start_cli("forward", "--json", "gpu03:6006")
    try:
        assert json.loads(tunnel.stdout.readline())["port"] == 6006
        fetch = ["python3", "-c", "import urllib.request as u; print(u.urlopen('http://127.0.0.1:6006').read())"]
        eventually(lambda: "a chart" in lab.control.run(fetch).stdout)
        assert "--port" in lab.cli("forward", "gpu03:6006", expect=2).stderr
    finally:
        lab.control.sh(f"pkill -{signal.SIGINT:d} -f 'raybootstrap forwar[d]'")
        lab.hosts[2].sh("pkill -f 'http.serve[r]'")
    assert tunnel.wait(60) == 130


@pytest.mark.long
def test_logs_of_bars_attempts_and_floods(lab):
    script = """
import os, sys, time, tqdm
for _ in tqdm.trange(60, desc="train", mininterval=0):
    time.sleep(0.05)
print("attempt", os.environ["RAYBOOTSTRAP_ATTEMPT"], "\\x1b[2J\\x1b[32mends")
sys.exit(os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0")
"""
    words = ["submit", "--launcher=node", "--hosts=gpu03", "--max-restarts=1", "--", "python", "job.py"]
    shown = terminal(lab, *words, cwd=lab.project({"job.py": script})).read()
    assert re.search(r"\| [1-5]?\d/60.*\r\n\x1b\[A\x1b\[2K", shown) and "\x1b[2J" not in shown
    assert lab.cli("logs").stdout.count("train:") == 2
    assert lab.cli("logs", "--tail=1").stdout == "[rank 0 gpu03] attempt 1 ends\n" and "\x1b[32mends" in shown
    first = lab.cli("logs", "--attempt=0", "--rank=0", "--tail=1", "--timestamps").stdout
    assert re.fullmatch(rf"{time.gmtime().tm_year}-\S+ \S+ \[rank 0 gpu03\] attempt 0 .*\n", first)
    assert (
        not lab.cli("logs", "--since=0s").stdout and "no attempt 2" in lab.cli("logs", "--attempt=2", expect=2).stderr
    )

    flood = submit(lab, "flood", line="exec yes")["id"]
    eventually(lambda: lab.cli("logs", "--tail=1", "flood").stdout.endswith("] y\n"))
    assert lab.json("stop", "--grace=0", flood)["details"]["state"] == "stopped"
