"""submit, jobs, logs, stop and fetch."""

import json
import random
import re

from raybootstrap.core.jobs.records import GRACE_SECONDS
from tests.bed.machine import HOME
from tests.bed.site import CONTROL_ENV, blame, eventually, printed

TWO = ["--hosts", "gpu01,gpu02"]
AWKWARD = ["two words", "", "$(touch pwned)", "it's", '"q"', "--json", "--", "a\nb", "*", "é☃", "%s\\n"]


def test_arguments_and_status_are_the_jobs_own(lab):
    folder = lab.project({"job.py": "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"})
    done = lab.cli("submit", "--", "python", "job.py", *AWKWARD, cwd=folder, expect=7)
    assert json.loads(done.stdout.splitlines()[0]) == AWKWARD
    assert "the driver on gpu01 exited with status 7" in done.stderr
    newest = lab.json("jobs")["jobs"][-1]
    assert (newest["state"], newest["exit_status"], newest["command"][2:]) == ("failed", 7, AWKWARD)


def test_a_job_that_succeeds_waits_for_what_it_left_at_work_and_not_for_what_idles(lab):
    writer = "for part in 1 2 3 4 5 6 7 8; do head -c 1000000 /dev/zero; sleep 0.4; done > late.bin"
    monitor = "while true; do ps aux > ps.txt; sleep 0.2; done"
    script = f"({monitor}) &\n({writer}; wc -c < late.bin) &\n"
    done = lab.cli(
        "submit", "--launcher=node", "--nodes=1", "--", "bash", "job.sh", cwd=lab.project({"job.sh": script})
    )
    said = done.stdout + done.stderr
    assert "8000000" in said and "to be ended with the job: bash" in said, said
    [attempt] = lab.json("jobs")["jobs"][-1]["attempts"]
    assert attempt["ended"] - attempt["started"] < GRACE_SECONDS


def test_a_missing_command_and_a_missing_folder(lab):
    done = lab.cli("submit", "--cwd", "/opt/shared", "--", "no-such-program", expect=127)
    assert "no-such-program: No such file or directory" in done.stderr
    lab.hosts[0].write("only-here/file", "")
    refused = lab.json("submit", "--launcher", "node", "--cwd", "only-here", *TWO, "--", "true", expect=1)
    assert blame(refused) == {"host-refused": ["gpu02"]}


def test_a_drivers_actors_get_its_folder_variables_and_network(lab):
    script = """
        import json, os, ray
        ray.init(runtime_env={"env_vars": {"BOTH": "driver's"}})

        @ray.remote(num_cpus=0, resources={"node:10.78.0.3": 0.01})
        def look():
            import helper
            names = "SECRET", "FROM_FILE", "BOTH", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"
            lines = os.popen("cat /proc/[0-9]*/cmdline").read()
            return sorted(os.listdir()), [os.environ[name] for name in names], os.nice(0), "hush" in lines

        seen = ray.get(look.remote())
        from ray.job_submission import JobSubmissionClient
        metadata = repr(JobSubmissionClient("http://127.0.0.1:8265").list_jobs())
        print(json.dumps([*seen, "hush" in metadata + os.popen("cat /proc/[0-9]*/cmdline").read()]))
    """
    files = {"helper.py": "", ".gitignore": "*.env\ndata/\n", "data/big": "", "job.env": "FROM_FILE='hush too'\n"}
    folder = lab.project({**files, "job.py": re.sub(r"(?m)^ {8}", "", script)})
    options = ["--env", "SECRET", "--env", "BOTH=submit's", "--env-file", "job.env"]

    done = lab.cli("submit", *options, "--", "python", "job.py", cwd=folder, env={"SECRET": "hush $(id) 'x'"})

    listing, values, niceness, *leaks = json.loads(done.stdout.splitlines()[-1])
    assert set(listing) - {"__pycache__"} == {".gitignore", "helper.py", "job.py"}
    assert values == ["hush $(id) 'x'", "hush too", "driver's", "=ens5,enp65s0f0", "enp65s0f0", "10.78.0.3"]
    assert (niceness, leaks) == (0, [False, False])


def test_torch_ranks_get_what_torchrun_gives_and_no_handicaps(lab):
    script = """
        import json, os, resource, signal, socket, importlib.util
        strays = 0
        if os.environ["RANK"] == "0":
            server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
            server.settimeout(1)
            try:
                strays = len([server.accept()])
            except TimeoutError:
                pass
        ignored = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN]
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        handicaps = [os.nice(0) + hard - soft, len(signal.pthread_sigmask(0, [])), len(ignored), strays]
        installed = bool(importlib.util.find_spec("raybootstrap.cli"))
        print(json.dumps({**os.environ, "handicaps": handicaps, "cli": installed}))
    """
    ranks = printed(lab.submit(script, "--launcher", "torch", "--nproc-per-node", "2", *TWO).stdout)

    dump = lab.control.write("dump.py", "import json, os; print(json.dumps(dict(os.environ)))")
    torchrun = ["torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=1", dump]
    theirs = json.loads(lab.control.run(torchrun, env=CONTROL_ENV).stdout)
    assert set(theirs) - set(ranks[0]) - {*CONTROL_ENV, "LANG"} <= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS", "MASTER_ADDR")
    assert [[rank[name] for name in names] for rank in ranks] == [
        [str(number), str(number % 2), str(number // 2), "4", "2", "1", "10.78.0.1"] for number in range(4)
    ]
    assert all(rank["handicaps"] == [0, 0, 0, 0] and not rank["cli"] for rank in ranks)


def test_no_line_is_lost_or_merged_and_logs_outlast_the_job(lab):
    script = """
        import os, sys
        for number in range(20000):
            print("the same line")
        os.system("echo by a shell > /dev/stderr")
        sys.stdout.buffer.write(b"not \\xff text\\nno newline")
    """
    done = lab.submit(script, "--launcher", "torch", *TWO)
    for label in ("[rank 0 gpu01]", "[rank 1 gpu02]"):
        texts = [line.removeprefix(f"{label} ") for line in done.stdout.splitlines() if line.startswith(label)]
        assert texts == ["the same line"] * 20000 + ["by a shell", "not \\xff text", "no newline"]
    assert lab.cli("logs").stdout == done.stdout
    assert lab.cli("logs", "--rank", "1").stdout.count("[rank 1 gpu02]") == 20003 == done.stdout.count("\n") / 2


def test_the_first_failure_leads_and_the_rest_are_ended(lab):
    script = """
        import os, signal, subprocess, sys, time
        from raybootstrap.job import barrier
        rank = os.environ["RANK"]
        subprocess.Popen(["setsid", "sleep", "4321"])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        barrier()
        if rank == "0":
            sys.exit("RuntimeError: Connection closed by peer [10.78.0.2]:4000")
        if rank == "2":
            time.sleep(0.5)
            print("my last words")
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600)
    """
    done = lab.submit(script, "--json", "--launcher", "torch", "--nproc-per-node", "2", *TWO, expect=139)

    report = json.loads(done.stdout)
    assert blame(report) == {"job-failed": ["gpu02"]}
    assert report["findings"][0]["message"] == "rank 2 on gpu02 was killed by SIGSEGV. Its last lines:\n  my last words"
    assert not lab.processes("sleep 4321") and not lab.processes("job.py")


def test_stop_gives_time_for_a_checkpoint_then_kills(lab):
    script = """
        import os, signal, subprocess, sys, time
        def checkpoint(*_):
            time.sleep(4)
            open("saved", "w").write(os.environ["RANK"])
            print("checkpoint written; loader", loader.poll())
        loader = subprocess.Popen(["sleep", "4322"])
        signal.signal(signal.SIGTERM, checkpoint)
        print("started")
        while True:
            time.sleep(1)
    """
    job = lab.detach(script, "--launcher", "torch", *TWO)
    lab.await_log(job, "started", 2)

    assert lab.json("stop", job, "--grace", "6")["details"]["state"] == "stopped"

    assert lab.cli("logs", job).stdout.count("checkpoint written; loader None") == 2
    assert not lab.processes("sleep 4322") and not lab.processes("job.py")
    lab.cli("fetch", job, "saved", "--to", f"{HOME}/fetched")
    assert {file.name: file.read_text() for file in (lab.control.home / "fetched").iterdir()} == {
        "saved": "0",
        "saved.gpu02": "1",
    }


def test_restarts_and_time_outs_run_unattached(lab):
    script = """
        import os, sys, time
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        open("attempts", "a").write(attempt + os.environ["RAYBOOTSTRAP_ATTEMPT"] + "\\n")
        print(*open("attempts").read().split(), sep="")
        from raybootstrap.job import barrier
        barrier()
        if attempt != "2":
            sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(600)
    """
    job = lab.detach(script, "--launcher", "torch", "--max-restarts", "5", *TWO)
    endless = lab.detach("import time; time.sleep(600)", "--max-restarts", "5", "--timeout", "3")
    lab.await_log(endless, "timed-out")
    details = lab.json("logs", "-f", endless)["details"]
    assert (details["state"], details["exit_status"], details["attempt"]) == ("timed-out", 124, 0)
    lab.await_log(job, "001122")

    report = lab.json("logs", "-f", job)
    assert report["details"]["state"] == "succeeded"
    assert [line["text"] for line in report["lines"] if line["rank"] == 0] == ["00", "0011", "001122"]


def test_ctrl_c_detaches_and_a_dropped_connection_resumes(lab):
    script = "import itertools, time\nfor n in itertools.count():\n    print(n); time.sleep(0.05)"
    attached = lab.start_cli("submit", "--", "python", "job.py", cwd=lab.project({"job.py": script}))
    numbers = [attached.stdout.readline() for _ in range(5)]
    lab.hosts[0].sh("pkill -9 -f '^sshd: trainer'")
    numbers += [attached.stdout.readline() for _ in range(60)]
    lab.control.sh("pkill -INT -f 'raybootstra[p] submit'")

    assert numbers == [f"{number}\n" for number in range(65)]
    assert attached.wait(30) == 130
    job = lab.json("jobs")["jobs"][-1]
    assert job["state"] == "running" and f"raybootstrap stop {job['id']}" in attached.stderr.read()
    lab.cli("stop")
    assert not lab.processes("job.py")


def test_a_killed_controller_leaves_no_ranks_and_is_not_waited_for(lab):
    job = lab.detach("import time; print('started'); time.sleep(600)", "--launcher", "node", "--hosts", "gpu02")
    lab.await_log(job, "started")
    lab.hosts[0].sh(f"pkill -9 -f 'controlle[r] {job}'")
    assert lab.json("logs", "-f", job)["details"]["state"] == "lost"
    eventually(lambda: not lab.processes("job.py"))


def test_fetch_merges_shards_and_overwrites_nothing(lab):
    script = """
        import os, random
        rank = int(os.environ["NODE_RANK"])
        os.makedirs("out/deep")
        open(f"out/deep/shard{rank}", "wb").write(random.Random(rank).randbytes(9_000_000 * rank))
        open("out/config", "w").write("same")
    """
    harmful = ["--env", "CUDA_LAUNCH_BLOCKING=1", "--env", "NCCL_SOCKET_IFNAME=ens5"]
    report = json.loads(lab.submit(script, "--json", "--launcher", "node", "--hosts", "gpu02,gpu03", *harmful).stdout)
    assert blame(report) == {"harmful-variable": ["gpu02", "gpu03"], "interface-override": ["gpu03"]}

    lab.cli("fetch", report["job"], "out", cwd=HOME)

    out = lab.control.home / "out"
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*")) == [
        "config",
        "deep",
        "deep/shard0",
        "deep/shard1",
    ]
    assert (out / "deep/shard1").read_bytes() == random.Random(1).randbytes(9_000_000)
    lab.cli("fetch", report["job"], "out", cwd=HOME)
    (out / "config").write_text("mine")
    lab.cli("fetch", report["job"], "out", cwd=HOME, expect=2)
    assert (out / "config").read_text() == "mine"
    assert "output-not-found" in blame(lab.json("fetch", report["job"], "nothing", cwd=HOME, expect=1))


def test_rays_own_job_commands_see_and_stop_ours(lab):
    job = lab.detach("import time; print('started'); time.sleep(600)", "--launcher", "node", "--hosts", "gpu02")
    script = f"""
import time
from ray.job_submission import JobSubmissionClient
client = JobSubmissionClient("http://127.0.0.1:8265")
while "[rank 0 gpu02] started" not in client.get_job_logs({job!r}):
    time.sleep(0.5)
print(client.get_job_status({job!r}), bool(client.get_job_info({job!r}).job_id), client.stop_job({job!r}))
"""
    assert "RUNNING True True" in lab.cli("exec", "--hosts", "gpu01", "--", "python", "-c", script).stdout
    details = lab.json("logs", "-f", job)["details"]
    assert (details["state"], details["message"]) == (
        "stopped",
        "Ray stopped it, or SIGTERM came",
    ) and not lab.processes("job.py")
