"""Ray drivers as the RL frameworks write and start them, on hosts whose NICs, tokens and addresses differ."""

import json
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

from tests.bed.site import blame, eventually

ENV_SH = ". ~/.raybootstrap/clusters/lab/env.sh"
RAY = str(Path(sys.executable).with_name("ray"))
NICS = {"gpu01": "ens5", "gpu02": "ens5", "gpu03": "enp65s0f0", "gpu04": "ens5"}
COPIES_ITS_ENVIRONMENT = """
    import json, os, ray

    ray.init(runtime_env={"env_vars": dict(os.environ)})

    @ray.remote(num_cpus=0)
    def seen():
        names = ["RAYBOOTSTRAP_HOST", "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP", "TP_SOCKET_IFNAME", "MINE"]
        assert all(map(os.path.exists, filter(None, os.environ["PYTHONPATH"].split(":")))), os.environ["PYTHONPATH"]
        assert os.path.expanduser("~/bin") in os.environ["PATH"].split(":")
        return [*map(os.environ.get, names), ray.util.get_node_ip_address()]

    on_purpose = {"env_vars": {**os.environ, "TP_SOCKET_IFNAME": "lo"}}
    pins = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes() if node["Alive"]]
    print("SEEN", json.dumps(ray.get([seen.options(resources=pin, runtime_env=on_purpose).remote() for pin in pins])))
"""
HOLDS_GPUS = """
    import os, time
    from raybootstrap.job import NeverFits, WorkerGroup

    class Trainer:
        def work(self):
            print("hello from", os.environ["RANK"], flush=True)
            while True:
                time.sleep(0.05)

    trainers = WorkerGroup(Trainer, hosts=["gpu02", "gpu03", "gpu04"])
    try:
        WorkerGroup(Trainer, nodes=2)
    except NeverFits as refusal:
        print("refused:", refusal, flush=True)
    trainers.call("work")
"""


def in_a_login(host, line):
    return host.sh(f"{ENV_SH}; cd; {line}", root=False)


def assert_each_has_its_own(output):
    rows = json.loads(re.search(r"SEEN (.*)", output)[1])
    assert {host: nic for host, nic, *_ in rows} == NICS
    assert all((address, chosen, mine) == (own, "lo", "kept") for _, _, address, chosen, mine, own in rows)


def job_named(lab, name):
    return next(job for job in lab.json("jobs")["jobs"] if name in (job["id"], job["name"]))


def test_a_driver_that_copies_its_environment_leaves_each_host_its_own(lab):
    assert_each_has_its_own(lab.submit(COPIES_ITS_ENVIRONMENT, "--env", "MINE=kept").stdout)


@pytest.mark.long
def test_so_does_one_that_is_started_in_a_shell_on_a_worker(lab):
    worker = lab.hosts[2]
    worker.write("copies.py", textwrap.dedent(COPIES_ITS_ENVIRONMENT))
    assert "8.0 GPU" in in_a_login(worker, "ray status")
    assert_each_has_its_own(in_a_login(worker, "MINE=kept python copies.py"))
    # Where the command line is installed too, the hosts' part of it must not hide it.
    worker.write("installed/raybootstrap/__init__.py", "print('the installed one')")
    last = "import sys; sys.path.append('installed'); import raybootstrap"
    assert in_a_login(worker, f'python -c "{last}"') == "the installed one\n"


def test_so_does_one_from_ray_job_submit_by_the_lines_that_dashboard_prints(lab):
    folder = lab.project({"copies.py": textwrap.dedent(COPIES_ITS_ENVIRONMENT).replace("(runtime_env=", "(); (")})
    tunnel = lab.start_cli("dashboard")
    lines = [line for line, _ in zip(tunnel.stderr, range(5), strict=False)][-2:]
    variables = shlex.quote(json.dumps({"env_vars": {"MINE": "kept"}}))
    submit = f"{RAY} job submit --working-dir {folder} --runtime-env-json {variables} -- python copies.py"
    try:
        assert_each_has_its_own(lab.control.sh("".join([*lines, submit]), root=False))
    finally:
        lab.control.sh("pkill -INT -f 'raybootstra[p] dashboard'")
        tunnel.communicate(timeout=30)
    assert_each_has_its_own(lab.cli("logs").stdout)


@pytest.mark.long
def test_a_job_from_rays_command_line_is_a_job_like_any_other(lab):
    lab.hosts[1].write("rl/job.py", textwrap.dedent(HOLDS_GPUS))
    in_a_login(lab.hosts[1], "ray job submit --no-wait --submission-id grpo --working-dir rl -- python job.py")
    eventually(lambda: lab.cli("logs", "grpo").stdout.count("hello from") == 6, 180)
    queued = lab.detach("pass", "--launcher", "torch", "--name", "queued")

    status = lab.json("status")
    (job,) = [job for job in status["jobs"] if job["id"] == "grpo"]
    assert (job["state"], job["gpus"], job["hosts"], job["started_by"]) == ("running", 6, [*NICS], "ray")
    assert all("grpo" in host["jobs"] for host in status["hosts"])
    assert "refused: this driver's own groups hold the GPUs" in lab.cli("logs", "grpo").stdout
    (line,) = lab.cli("logs", "grpo", "--rank", "3").stdout.splitlines()
    assert line.endswith("hello from 3") and "\x1b" not in line
    assert len(lab.cli("logs", "grpo", "--tail", "2").stdout.splitlines()) == 2
    stacks = lab.json("diagnose", "grpo", expect=None)["stacks"]
    assert sorted(rank for stack in stacks if stack["frames"][0]["function"] == "work" for rank in stack["ranks"]) == [
        *range(6)
    ]
    assert len(lab.json("profile", "grpo", "--seconds", "2")["ranks"]) == 6
    assert "Ray's own tools" in lab.cli("fetch", "grpo", ".", expect=2).stderr
    assert "Did you mean `grpo`?" in lab.cli("logs", "gpro", expect=2).stderr
    eventually(lambda: re.search(r"queued: waiting for GPUs.* held by grpo", " ".join(lab.cli("jobs").stdout.split())))

    stopped = lab.json("stop", "grpo", "queued")["jobs"]

    assert {job["id"]: job["state"] for job in stopped} == {"grpo": "stopped", queued: "stopped"}
    assert not job_named(lab, queued)["attempts"]
    assert not any(host["jobs"] for host in lab.json("status")["hosts"])


@pytest.mark.long
def test_a_job_whose_command_needs_gpus_shows_them_and_can_be_stopped_while_it_waits(lab):
    submit = "ray job submit --no-wait --submission-id {} --entrypoint-num-gpus {} -- sleep 600"
    in_a_login(lab.hosts[0], f"{submit.format('fits', 2)} && {submit.format('big', 99)}")
    eventually(lambda: job_named(lab, "fits")["state"] == "running")
    fits, big = job_named(lab, "fits"), job_named(lab, "big")
    assert (fits["gpus"], len(fits["hosts"])) == (2, 1)
    assert (big["hosts"], big["unplaced"]) == ([], ["its command, which needs 99 GPU"])
    assert "Running entrypoint" in lab.cli("logs", "fits").stdout and "setting up" in lab.cli("logs", "big").stdout

    assert [job["state"] for job in lab.json("stop", "fits", "big")["jobs"]] == ["stopped", "stopped"]
    assert not lab.json("status")["jobs"]


@pytest.mark.long
def test_an_old_job_of_ours_does_not_hide_a_live_one_of_rays_with_its_name(lab):
    lab.submit("print('ours')", "--name", "ppo")
    in_a_login(lab.hosts[0], "ray job submit --no-wait --submission-id ppo -- sleep 600")
    eventually(lambda: "sleep 600" in lab.cli("logs", "ppo").stdout)
    assert "ppo is stopped" in lab.cli("stop", "ppo").stderr
    assert "ours" in lab.cli("resubmit", "ppo").stdout


def test_a_driver_of_ours_shows_what_it_holds_and_waits_for(lab):
    wants_more = HOLDS_GPUS.replace(
        '    trainers.call("work")',
        '    import ray\n    group = ray.util.placement_group([{"GPU": 1}] * 4)\n    trainers.call("work")',
    )
    job = lab.detach(wants_more)
    lab.await_log(job, "hello from", 6)
    shown = job_named(lab, job)
    assert (shown["gpus"], shown["unplaced"]) == (6, ["a placement group, which needs 4 GPU"])
    assert lab.cli("logs", job, "--rank", "1").stdout.strip().endswith("hello from 1")
    lab.cli("stop", job)


@pytest.mark.long
def test_a_rank_that_uses_ray_is_not_a_job_of_its_own(lab):
    script = "import ray, time; ray.init(); print(ray.get(ray.remote(lambda: 'joi' + 'ned').remote())); time.sleep(600)"
    job = lab.detach(script, "--launcher", "node", "--nodes", "1")
    lab.await_log(job, "joined")
    listed = [shown["id"] for shown in lab.json("status")["jobs"]]
    lab.cli("stop", job)
    assert listed == [job]


@pytest.mark.long
def test_a_driver_in_a_shell_has_worker_groups_and_can_be_stopped(lab):
    lab.hosts[3].write("notebook.py", textwrap.dedent(HOLDS_GPUS))
    notebook = lab.hosts[3].start(["sh", "-c", f"{ENV_SH}; cd; exec python -u notebook.py"])
    assert any("hello from" in line for line in notebook.stdout), notebook.stderr.read()
    (job,) = lab.json("status")["jobs"]
    assert (job["started_by"], job["gpus"], job["hosts"][0]) == ("shell", 6, "gpu04")
    assert job["id"] in lab.cli("down", expect=1).stderr

    lab.cli("stop", job["id"], "--grace", "5")

    notebook.communicate(timeout=30)
    assert not lab.json("status")["jobs"]


def test_a_line_for_ray_job_submit_needs_only_other_first_words(lab):
    script = """
        import json, os, ray, helper

        def seen():
            import helper
            return [helper.NAME, os.environ["WHERE"], os.path.exists("big.bin"), os.environ.get("HOOKED")]

        ray.init()
        pin = "node:" + next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeName"] == "gpu03")
        print(json.dumps([seen(), ray.get(ray.remote(resources={pin: 0.01})(seen).remote())]))
    """
    runtime_env = {
        "working_dir": "./code",
        "excludes": ["/*.bin"],
        "py_modules": ["lib/helper"],
        "env_vars": {"WHERE": "on ${RAYBOOTSTRAP_HOST}"},
        "py_executable": f"env HOOKED=yes {sys.executable}",
    }
    files = {"code/job.py": textwrap.dedent(script), "code/big.bin": "", "lib/helper/__init__.py": "NAME = 'helper'"}
    line = ["--address=http://127.0.0.1:8265", "--runtime-env-json", json.dumps(runtime_env), "--", "python3", "job.py"]
    done = lab.cli("submit", *line, cwd=lab.project(files))
    assert json.loads(done.stdout.splitlines()[-1]) == [
        ["helper", "on gpu01", False, None],
        ["helper", "on gpu03", False, "yes"],
    ]


@pytest.mark.long
def test_a_job_file_runs_and_is_resubmitted_with_changes(lab):
    script = "import os, sys; print(sys.argv[1:], os.environ['A'], os.environ['B']); sys.exit(len(sys.argv) - 2)"
    job_file = "name: filed\nlauncher: node\nnodes: 1\ncommand: python job.py one\nenv: {A: a, B: b}"
    folder = lab.project({"sub/job.py": script, "sub/job.yaml": job_file})
    assert "['one'] a typed" in lab.cli("submit", "-f", "sub/job.yaml", "--env", "B=typed", cwd=folder).stdout

    again = lab.cli("resubmit", "filed", "--name", "again", "--nodes", "2", "--env", "A=new", "--", "two", expect=1)

    assert "['one', 'two'] new typed" in again.stdout and len(job_named(lab, "again")["hosts"]) == 2
    since = lab.cli("jobs", "--since", "2m").stdout
    assert "Ended" in since and re.search(r"^again: rank \d on gpu0\d exited with status 1", since, re.MULTILINE)
    assert lab.json("jobs", "--since", "2999-01-01")["jobs"] == []


@pytest.mark.long
def test_a_program_behind_tee_can_still_print_and_save_when_it_is_stopped(lab):
    script = """
        import signal, sys, time

        signal.signal(signal.SIGTERM, lambda *_: [time.sleep(0.5), print("saved"), sys.exit()])
        print("is training")
        time.sleep(600)
    """
    folder = lab.project({"job.py": textwrap.dedent(script), "job.yaml": "command: python job.py 2>&1 | tee log"})
    job = lab.json("submit", "-d", "-f", "job.yaml", cwd=folder)["job"]
    lab.await_log(job, "is training")
    lab.cli("stop", job)
    assert "saved" in lab.cli("logs", job).stdout


def test_a_script_that_would_kill_ray_is_refused(lab):
    folder = lab.project({"run.sh": "exit 0\n# for a rerun\nray stop --force\n"})
    report = lab.json("submit", "--", "bash", "run.sh", cwd=folder, expect=1)
    assert blame(report) == {"script-kills-ray": []} and "line 3 of run.sh" in report["findings"][0]["message"]
