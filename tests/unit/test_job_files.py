"""Job files, runtime envs, and what is said of a slip on the command line."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from raybootstrap.actions.jobs import job_control
from raybootstrap.checks import ray_killers
from raybootstrap.cli import handlers, job_file
from raybootstrap.core import copied_variables
from raybootstrap.core.jobs import known_errors, log_lines
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import FetchResult, Result
from raybootstrap.render.views import view
from raybootstrap.sources import arguments
from raybootstrap.sources.arguments import changed_request
from tests.bed.machine import CHECKOUT


@pytest.fixture
def request_of(cli, tmp_path, monkeypatch):
    """Runs `submit` as far as its request."""
    (tmp_path / "lab.yaml").write_text("hosts: [a]")
    (tmp_path / "exp").mkdir()
    made = []
    monkeypatch.setattr(handlers, "_run_job", lambda run, cluster, request, detach: made.append(request) or Result())

    def submit(*arguments):
        status, report, _ = cli("submit", "--json", "-i", "lab.yaml", *arguments)
        return made.pop() if status == 0 else [f"{one['message']} {one['remedy']}" for one in report["findings"]]

    return submit


def test_paths_start_from_the_file_and_typed_options_win(request_of, tmp_path):
    (tmp_path / "exp/vars.env").write_text("C=c")
    (tmp_path / "exp/job.yaml").write_text(
        "command: >\n  python train.py\n  --lr 1.10\nlauncher: torch\nrecover: true\nmax_restarts: 3\ntimeout: 2h\n"
        "hosts: [a, b]\nenv: {A: 010, B: no}\nenv_file: vars.env\nwith: [trl]\n"
    )
    typed = ["--max-restarts", "0", "--no-recover", "--env", "B=typed", "--with", "peft", "--", "--seed", "2"]
    request = request_of("-f", "exp/job.yaml", *typed)
    assert request.command == ("python", "train.py", "--lr", "1.10", "--seed", "2")
    assert (request.launcher, request.recover, request.max_restarts, request.timeout) == ("torch", False, 0, 7200)
    assert (request.working_dir, request.hosts, request.packages) == (Path("exp"), ("a", "b"), ("trl", "peft"))
    assert request.env == {"A": "010", "B": "typed", "C": "c"}


def test_every_mistake_is_reported_with_its_line(request_of, tmp_path):
    (tmp_path / "job.yaml").write_text("cmd: x\nnodes: 0\ntimeout: soon\nlauncher: torchrun\nmax-restarts: 1\n")
    said = request_of("-f", "job.yaml")
    assert [text.split(": ")[:2] for text in said] == [
        [f"job.yaml:{line}", key] for line, key in enumerate(["cmd", "nodes", "timeout", "launcher", "max-restarts"], 1)
    ]
    assert said[0].endswith("Did you mean `command`?") and said[4].endswith("Did you mean `max_restarts`?")


def test_a_command_gets_a_shell_only_if_it_needs_one_and_arguments_still_reach_it(request_of, tmp_path):
    (tmp_path / "job.yaml").write_text("command: |\n  python prepare.py\n  python train.py \\\n    --out $HOME/out\n")
    command = request_of("-f", "job.yaml", "--", "--note", "a b").command
    assert command[0] == "bash"
    assert command[-4].endswith('--out $HOME/out "$@"') and command[-2:] == ("--note", "a b")


def printed_by(request):
    """Runs a request's command, in which `train` prints its arguments."""
    Path("train").write_text('#!/bin/sh\nprintf "<%s>" "$@"')
    Path("train").chmod(0o755)
    env = {"PATH": ".:/usr/bin:/bin"}
    return subprocess.check_output(request.command, env=env, text=True, stdin=subprocess.DEVNULL).strip()


@pytest.mark.parametrize(
    "line",
    [
        "train {a:1} 2>&1 | tee log",
        "train $UNSET {a:1}",
        "train {a:1}  # as in the paper",
        "for seed in 1; do train {a:1}; done",
        "cat /dev/null | train {a:1} > log && cat log; echo",
        'train {a:1} "$@"; sync',
        "train {a:1} <<END\n  don't\n  END",
    ],
)
def test_added_arguments_reach_the_program(request_of, tmp_path, line):
    (tmp_path / "job.yaml").write_text(f"command: |\n  {line}\n")
    request = request_of("-f", "job.yaml", "--", "a b")
    assert printed_by(changed_request(request, ["again"], {})) == "<{a:1}><a b><again>"


@pytest.mark.parametrize("command", [["bash", "-c", "train a"], ["bash", "-ec", "train $1", "name", "a"]])
def test_resubmit_adds_arguments_to_a_shells_text(request_of, command):
    assert printed_by(changed_request(request_of("--", *command), ["lr=1"], {})) == "<a><lr=1>"


@pytest.mark.parametrize(
    "block",
    [
        ">\n  train a=1  # the rate\n  # b=2\n  'c=#3'\n",
        ">-\n  train\n    a=1\n    c=#3\n",
        ">\n  train \\\n  a=1 \\\n  c=#3\n",
        "|\n  train \\\n    a=1 \\\n    # b=2 \\\n    c=#3\n",
    ],
)
def test_a_long_command_keeps_its_arguments_however_it_is_laid_out(request_of, tmp_path, block):
    (tmp_path / "job.yaml").write_text(f"\ufeffcommand: {block}name: long\n", newline="\r\n")
    assert printed_by(request_of("-f", "job.yaml")) == "<a=1><c=#3>"


@pytest.mark.parametrize("argument", ["seed=2", "--seed 2", "trainer.seed=2", "+seed=2"])
def test_an_argument_that_would_run_as_a_command_is_refused(request_of, tmp_path, argument):
    (tmp_path / "job.yaml").write_text(f"command: |\n  train\n  {argument}\n")
    assert "Write `>`" in request_of("-f", "job.yaml")[0]


def test_the_schema_takes_the_example_and_refuses_a_wrong_key():
    jsonschema.validate(yaml.safe_load((CHECKOUT / "examples/rl/job.yaml").read_text()), job_file.json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"lancher": "torch"}, job_file.json_schema())


def test_runtime_envs_as_verl_and_openrlhf_write_them(request_of, tmp_path):
    (tmp_path / "exp/env.yaml").write_text(
        'working_dir: ./\nexcludes: ["/.git/"]\n'
        'env_vars: {A: "1", P: "/x:${P}"}\npip: {packages: [trl], pip_check: false}'
    )
    verl = request_of("--runtime-env=exp/env.yaml", "--no-wait", "--env", "A=2", "--", "python3", "-m", "verl")
    assert (verl.working_dir, verl.unshipped, verl.packages) == (Path(), ("/.git/",), ("trl",))
    assert (verl.env, verl.expanded) == ({"A": "2", "P": "/x:${P}"}, ("P",))
    in_image = request_of("--runtime-env-json", '{"working_dir": "/openrlhf"}', "--", "python3", "x.py")
    assert (in_image.cwd, in_image.working_dir) == ("/openrlhf", None)


@pytest.mark.parametrize(
    ("runtime_env", "said"),
    [
        ({"env_var": {}}, "Did you mean `env_vars`?"),
        ({"conda": "x"}, "setup: conda activate"),
        ({"env_vars": {"A": 1}}, "Put it in quotes."),
        ({"working_dir": "s3://b/a.zip"}, "can't be shipped"),
        ({"excludes": "x"}, "expected a list"),
        ([], "not a mapping"),
    ],
)
def test_a_runtime_env_that_can_not_be_met_is_refused(request_of, runtime_env, said):
    assert said in request_of("--runtime-env-json", json.dumps(runtime_env), "--", "true")[0]


def test_a_runtime_env_with_a_control_character_is_refused(request_of, tmp_path):
    (tmp_path / "env.yaml").write_text("env_vars: {A: \x1b}")
    assert "control character" in request_of("--runtime-env", "env.yaml", "--", "true")[0]


def test_copied_values_yield_to_the_host_and_purposeful_ones_win():
    head = {
        "HF_HOME": "/a",
        "ONLY_HERE": "x",
        "NCCL_IB_HCA": "=mlx5_0",
        "NCCL_DEBUG": "WARN",
        "RAY_AUTH_TOKEN_PATH": "/t",
    }
    given = {**copied_variables.with_fingerprints(head), "NCCL_DEBUG": "INFO"}
    own = {"HF_HOME": "/b", "NCCL_DEBUG": "WARN"}
    assert copied_variables.set_on_purpose(given, own, {}) == {"ONLY_HERE": "x", "NCCL_DEBUG": "INFO"}
    only_nccls = {"NCCL_SOCKET_IFNAME": "=ens5", "NCCL_DEBUG": "INFO"}
    assert copied_variables.set_on_purpose(only_nccls, own, {"NCCL_SOCKET_IFNAME": "=ens5"}) == {"NCCL_DEBUG": "INFO"}


def test_a_copied_search_path_has_this_hosts_folders_and_the_users():
    shell = {"LD_LIBRARY_PATH": "/mine:/cuda-12:/efa:/old", "RAYBOOTSTRAP_ADDED_TO_LD_LIBRARY_PATH": "/cuda-12:/efa"}
    own = {"LD_LIBRARY_PATH": "/cuda-13", "RAYBOOTSTRAP_NODE_DIR": "/tmp/rb-2"}
    assert copied_variables.set_on_purpose(shell, own, {}) == {"LD_LIBRARY_PATH": "/mine:/cuda-13:/old"}
    driver = {"PYTHONPATH": "/tmp/rb-2/work:/tmp/rb-1/work:/tmp/rb-1/code:/mine", "RAYBOOTSTRAP_NODE_DIR": "/tmp/rb-1"}
    assert copied_variables.set_on_purpose(driver, own, {}) == {"PYTHONPATH": "/tmp/rb-2/work:/mine"}


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("pkill -9 ray", "error"),
        ("sleep 3; ray stop --force", "error"),
        ("pkill -9 python || true", "error"),
        ("    pkill -9 -u $USER ray", "error"),
        ('if [ -z "$EXTERNAL" ]; then\nray stop\nfi', "warning"),
        ("if true; then\n  n=${#list[@]}\nfi; ray stop", "error"),
        ("clean_up() {\nray stop\n}", "warning"),
        ('pkill -f "python reward_server.py"', None),
        ('echo "if it sticks; ray stop helps"', None),
        ("cat <<EOF\nray stop\nEOF", None),
        ('[ -z "$EXTERNAL" ] && ray stop', "warning"),
        ("# pkill -9 ray", None),
        ("pkill -9 sglang", None),
        ("pkill -f raytracer", None),
        ("echo run ray stop first", None),
    ],
)
def test_lines_that_kill_ray(tmp_path, line, severity):
    (tmp_path / "run.sh").write_text(f"set -e\n{line}\n")
    assert [found.severity for found in ray_killers.findings(["bash", "run.sh"], tmp_path)] == [severity] * bool(
        severity
    )


@pytest.mark.parametrize(
    "command",
    ["bash run.sh -c big.yaml", "bash -eo pipefail run.sh", "bash -lc 'ray stop'", "sh -c './run.sh | tee log'"],
)
def test_a_script_that_kills_ray_is_found_however_it_is_started(tmp_path, command):
    (tmp_path / "run.sh").write_text("ray stop")
    assert [found.severity for found in ray_killers.findings(shlex.split(command), tmp_path)] == ["error"]


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("\x1b[36m(Trainer rank 12 gpu02 pid=7, ip=10.0.0.2)\x1b[0m loss", 12),
        ("(WorkerDict pid=7, ip=10.0.0.2) [rank3]: Traceback", 3),
        ("[rank 2 gpu01] from mpirun", 2),
        ("(Actor pid=7) the rank 4 of this matrix", None),
    ],
)
def test_a_rank_is_read_from_a_drivers_line(text, rank):
    assert log_lines.rank_of_actor(text) == rank


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["ps"], "raybootstrap jobs"),
        (["cancel", "x"], "raybootstrap stop"),
        (["submit", "--launcher", "torchrun", "--", "x"], "Use `--launcher torch`"),
    ],
)
def test_a_slip_gets_the_right_suggestion(cli, arguments, said):
    status, _, errors = cli(*arguments)
    assert status == 2 and said in " ".join(errors.split())


def test_a_torch_script_without_a_launcher_is_told_of_it():
    line = "ValueError: Error initializing torch.distributed: environment variable RANK expected, but not set"
    assert "--launcher torch" in str(known_errors.explain([line]))


@pytest.mark.parametrize("command", ["submit", "up", "check-nccl", "forward"])
def test_help_is_in_plain_words(cli, command):
    status, text, _ = cli("help", command)
    assert status == 0 and not re.search(r"<\w|x>=|x<=", text)
    assert ("When it fails or hangs:" in text) == (command in ("submit", "up"))


def test_a_repeated_fetch_is_up_to_date():
    (line,) = view(FetchResult(job="j", files=("a", "b"), bytes=2, unchanged=2))
    assert "Up to date: 2 files" in str(line)


def test_a_resubmitted_job_takes_a_new_version_of_a_package_in_place_of_the_old(request_of):
    request = request_of("--with", "Flash_Attn==1", "--with", "trl", "--", "true")
    assert arguments.changed_request(request, [], {"packages": ["flash-attn>=2"]}).packages == ("trl", "flash-attn>=2")


@pytest.mark.parametrize("command", ["up", "slurm", "sagemaker"])
def test_the_other_commands_that_run_a_job_take_a_file(cli, tmp_path, monkeypatch, command):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/job.yaml").write_text("command: python train.py\nlauncher: torch")
    (tmp_path / "lab.yaml").write_text("hosts: [a]")
    made = []
    monkeypatch.setattr("raybootstrap.actions.slurm.allocation.run", lambda job, *_: made.append(job) or Result())
    monkeypatch.setattr("raybootstrap.actions.sagemaker.run", lambda job, *_: made.append(job()) or Result())
    monkeypatch.setattr(handlers.Cluster, "up", lambda *_, **__: Result())
    monkeypatch.setattr(handlers, "_run_job", lambda run, cluster, job, detach: made.append(job) or Result())

    assert cli(command, *["lab.yaml"] * (command == "up"), "-f", "exp/job.yaml")[0] == 0

    (request,) = made
    assert (request.command, request.launcher) == (("python", "train.py"), "torch")
    assert (request.working_dir, request.cwd) == (
        (Path("exp"), None) if command == "up" else (None, str(tmp_path / "exp"))
    )


@pytest.mark.parametrize(("state", "is_told"), [("lost", True), ("stopped", False)])
def test_a_job_that_ended_with_ray_is_told_of_scripts_that_kill_it(state, is_told):
    job = Job(id="job", launcher="ray", command=("bash", "run.sh"), state=state, submitted=0, exit_status=1)
    assert ("`pkill ray`" in job_control.verdict(job)[0].remedy) == is_told
