import inspect
import os
import shlex
import subprocess
import sys

import pytest

from raybootstrap.actions.files.shipping import to_ship, with_modules
from raybootstrap.checks.variables import harmful, interface_overrides
from raybootstrap.core.findings import Failure
from raybootstrap.model.jobs import JobRequest
from raybootstrap.onhost.stacks import stack_server
from raybootstrap.planning.placement import check_request
from raybootstrap.sources.variables import collect_variables
from tests.unit.clusters import LOOPBACK, nic


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def shipped(folder):
    return {entry.name: entry for entry in to_ship(folder).entries if entry.kind != "folder"}


@pytest.mark.parametrize("start", [".", "src"])
def test_what_is_shipped_is_what_git_would_keep(tmp_path, start):
    names = "a.py a.log keep.log data/x src/b.py src/b.log src/data/y src/out/z src/deep/c.tmp src/deep/d.log src/é f"
    make(tmp_path, dict.fromkeys(names.split(), ""))
    make(tmp_path, {".gitignore": "*.log\r\n!keep.log\r\n/data\r\nout/\r\n", "src/deep/.gitignore": "*.tmp\n!d.log\n"})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    kept = subprocess.check_output(["git", "ls-files", "-zo", "--exclude-standard"], cwd=tmp_path / start, text=True)
    assert set(shipped(tmp_path / start)) == set(kept.split("\0")[:-1])


def test_links_modes_and_things_that_can_not_travel(tmp_path):
    make(tmp_path, {"outside.py": "x", "job/run.sh": "", "job/env/pyvenv.cfg": "", "job/__pycache__/a.pyc": ""})
    job = tmp_path / "job"
    (job / "run.sh").chmod(0o755)
    (job / "inner").symlink_to("run.sh")
    (job / "outer.py").symlink_to("../outside.py")
    (job / "data").symlink_to("/fsx/data")
    os.mkfifo(job / "pipe")
    entries = shipped(job)
    assert {name: entry.target for name, entry in entries.items()} == {
        "run.sh": "",
        "inner": "run.sh",
        "outer.py": "",
        "data": "/fsx/data",
    }
    assert entries["run.sh"].mode == 0o755 and entries["outer.py"].size == 1
    assert [name for name, _ in to_ship(job).skipped] == ["pipe", "data"]


def test_a_tracked_file_is_shipped_although_git_would_ignore_it(tmp_path):
    make(tmp_path, dict.fromkeys(["kit/logbook.py", "logs/keep.txt", "logs/run.txt", "large.bin", "sub/log.py"], ""))
    make(tmp_path, {".gitignore": "log*\n", ".rayignore": "large.bin\n"})
    for folder, names in ((tmp_path / "sub", ["log.py"]), (tmp_path, ["kit", "logs/keep.txt", "large.bin"])):
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
        subprocess.run(["git", "add", "-f", *names], cwd=folder, check=True)
    assert set(shipped(tmp_path)) == {".gitignore", ".rayignore", "kit/logbook.py", "logs/keep.txt", "sub/log.py"}
    assert set(shipped(tmp_path / "kit")) == {"logbook.py"} and not to_ship(tmp_path).skipped


def test_what_git_ignores_everywhere_stays_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    make(tmp_path, {".config/git/ignore": "secret\n", "job/secret": "", "job/a.py": ""})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path / "job", check=True)
    assert set(shipped(tmp_path / "job")) == {"a.py"}


def test_what_is_left_out_and_could_matter_is_named(tmp_path):
    names = "_version.py gen/a.py data/train.csv data/other.csv out/old.txt quiet.py wanted.py kit/a.py"
    make(tmp_path, dict.fromkeys(names.split(), ""))
    make(tmp_path, {".gitignore": "/*.py\ngen\ndata\nout\n", ".rayignore": "quiet.py\n!wanted.py\n"})
    (tmp_path / "to-ignored").symlink_to("data")
    (tmp_path / "absolute").symlink_to(tmp_path / "kit")
    tree = to_ship(tmp_path, ["python", "wanted.py", "--data=./data/train.csv", "--out", "out", "x" * 5000])
    assert [name for name, _ in tree.skipped] == ["_version.py", "gen", "to-ignored", "data/train.csv"]
    assert shipped(tmp_path)["absolute"].target == "kit" and "wanted.py" in shipped(tmp_path)


def test_ignored_settings_and_nested_packages_are_named_and_tools_folders_are_not(tmp_path):
    needed = "config.json configs/data/a.yaml lib/models/net.py local/config.yaml settings.toml src/data/a/text.py"
    noise = "results.json build/lib/a.py wandb/run/files/config.yaml"
    make(tmp_path, dict.fromkeys(f"{needed} {noise}".split(), ""))
    make(tmp_path, {".gitignore": "*.json\n*.toml\nlocal\nlib\ndata\nbuild\nwandb\n"})
    named = "config.json configs/data lib local settings.toml src/data"
    assert [name for name, _ in to_ship(tmp_path).skipped] == named.split()


def test_a_repository_that_git_can_not_read_is_named(tmp_path):
    make(tmp_path, {".git": "gitdir: nowhere", "a.py": ""})
    assert "git could not be asked" in to_ship(tmp_path).skipped[0][1] and set(shipped(tmp_path)) == {"a.py"}


def test_pth_files_of_a_jobs_packages_run_and_their_paths_beat_the_hosts(tmp_path):
    packages = tmp_path / ".raybootstrap/packages/key"
    make(packages, {"own.pth": "inner\nimport os; os.environ['RAN'] = 'ran'\n", "inner/pytest.py": "mine = 'mine'"})
    make(tmp_path, {"code/sitecustomize.py": inspect.getsource(stack_server)})
    env = {"PYTHONPATH": f"{tmp_path / 'code'}:{packages}", stack_server.OFF_VARIABLE: "1"}
    program = "import os, pytest; print(os.environ['RAN'], pytest.mine)"
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "ran mine\n"


def test_a_folder_that_is_too_large_is_refused_with_its_largest_files(tmp_path):
    make(tmp_path, {"small": "x", "runs/model.pt": ""})
    os.truncate(tmp_path / "runs/model.pt", 3 << 30)
    with pytest.raises(Failure, match=r"The largest:\n +3,072.0 MiB  runs/model.pt"):
        to_ship(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "torchrun train.py",
        "/opt/env/bin/accelerate launch train.py",
        "python -u -m torch.distributed.run train.py",
        "env A=1 deepspeed train.py",
        "bash -lc 'cd src && mpirun -n 2 ./a'",
    ],
)
def test_a_nested_launcher_is_refused_with_the_advice(command):
    with pytest.raises(Failure) as caught:
        check_request(JobRequest(command=shlex.split(command), launcher="torch"))
    assert "--launcher node" in caught.value.findings[0].remedy
    check_request(JobRequest(command=shlex.split(command), launcher="node"))


@pytest.mark.parametrize("command", ["python train.py --deepspeed ds.json", "python torchrun_like.py", "deepspeed.sh"])
def test_a_script_that_only_mentions_one_is_not(command):
    assert check_request(JobRequest(command=shlex.split(command), launcher="torch")) is None


def test_variables_from_options_files_and_the_shell(tmp_path):
    text = "# keys\r\nexport A='x $(id)'\r\nB=1\r\n\r\nC=${HOME} # note\r\nD\r\n"
    (tmp_path / "job.env").write_text(text, encoding="utf-16", newline="")
    assert collect_variables([tmp_path / "job.env"], ["B=2=3", "E", "F="], {"D": "d", "E": "e"}) == {
        "A": "x $(id)",
        "B": "2=3",
        "C": "${HOME}",
        "D": "d",
        "E": "e",
        "F": "",
    }


def test_a_bad_variable_is_refused_without_showing_it(tmp_path):
    (tmp_path / "job.env").write_text("A=1\n\nB='hush\n")
    for files, options, words in (
        ([tmp_path / "job.env"], [], "job.env:3"),
        ([], ["A-B=hush"], "name"),
        ([], ["X"], "not set"),
    ):
        with pytest.raises(Failure, match=words) as caught:
            collect_variables(files, options, {})
        assert "hush" not in str(caught.value)


def test_only_variables_that_are_on_are_harmful():
    settings = {"CUDA_LAUNCH_BLOCKING": "0", "NCCL_DEBUG": "INFO", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    [finding] = harmful("a", {name: (value, "--env") for name, value in settings.items()})
    assert finding.message.startswith("TORCH_DISTRIBUTED_DEBUG=DETAIL, from --env")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"NCCL_SOCKET_IFNAME": "lo"}, "loopback"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "loopback"),
        ({"NCCL_SOCKET_IFNAME": "eth0"}, "no interface"),
        ({"GLOO_SOCKET_IFNAME": "=ens5"}, "no interface"),
        ({"NCCL_SOCKET_IFNAME": "ens", "GLOO_SOCKET_IFNAME": "ens5"}, None),
    ],
)
def test_interface_overrides(env, words):
    found = list(interface_overrides("a", env, [LOOPBACK, nic("ens5", "10.0.0.1/24")], "ens5"))
    assert (words in found[0].message) if words else not found


def test_code_that_git_ignores_in_a_runtime_envs_module_is_named(tmp_path):
    for name, text in {"job/train.py": "", "lib/.gitignore": "*.so", "lib/_C.so": "", "lib/__init__.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    tree = with_modules(to_ship(tmp_path / "job"), [tmp_path / "lib"], [])
    assert [name for name, _ in tree.skipped] == ["lib/_C.so"]
