"""A Ray worker takes on its job's variables only after it has imported Ray, which may take long."""

import json
import os
import subprocess
import sys

from ray._private.workers import setup_worker

from raybootstrap.onhost.checkpoints.job_processes import JobProcesses
from raybootstrap.onhost.stacks.job_pids import JobPids

# Holds Ray's own script up, as a busy host or a slow disk would.
HOLD_UP = "import os\nif 'RAYBOOTSTRAP_JOB' not in os.environ:\n    print(flush=True), input()\n"


def test_a_worker_that_is_slow_to_start_is_found(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_UP)
    job = f"job-{os.urandom(4).hex()}"
    context = json.dumps({"env_vars": {"RAYBOOTSTRAP_JOB": job}})
    options = ["--language=PYTHON", f"--serialized-runtime-env-context={context}"]
    command = [sys.executable, setup_worker.__file__, *options, "-c", "print(flush=True), input()"]
    env, pipes = {**os.environ, "PYTHONPATH": str(tmp_path)}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for_snapshots, for_stacks = JobProcesses(job, "gpu01"), JobPids(job)
    with subprocess.Popen(command, env=env, cwd=tmp_path, **pipes) as worker:
        try:
            worker.stdout.readline()
            for _ in range(20):
                for_snapshots.refresh()
                assert not for_stacks.refresh()
            worker.stdin.write(b"\n"), worker.stdin.flush(), worker.stdout.readline()
            for_snapshots.refresh()
            assert for_snapshots.working_folders() == {str(tmp_path)}
            assert [process.pid for process in for_stacks.refresh()] == [worker.pid]
        finally:
            worker.kill()
