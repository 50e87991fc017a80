"""Public networks, hidden values, what hosts have stored, and other users of a machine."""

import hashlib
import json
import os
import shlex
import socket
import stat
import subprocess
import sys
from ipaddress import IPv4Network
from pathlib import Path
from types import SimpleNamespace

import pytest

from raybootstrap.actions.files.shipping import to_ship
from raybootstrap.actions.lifecycle import supervise
from raybootstrap.core.cluster.supervision import LiveJobSummary, Pulse, Step
from raybootstrap.core.file_entries import Entry
from raybootstrap.core.findings import Failure
from raybootstrap.model import variables
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.inventory_file import RaySettings
from raybootstrap.onhost.facts import shell
from raybootstrap.onhost.jobs.path_patterns import PathPattern
from raybootstrap.onhost.node import lock
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import callers
from raybootstrap.onhost.transfer import draft
from raybootstrap.onhost.transfer.receiver import make_folder
from raybootstrap.sources import saved_facts
from raybootstrap.sources.overlay import Overlay
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport import bootstrap
from raybootstrap.transport.stored_hosts import made_safe
from tests.unit.clusters import PYTHON, blamed, facts, nic, observation_of, plan_of

STRANGER = 4343
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it starts another user's process")


def public(number, speed=100_000):
    return nic("eth0", f"128.32.0.{number}/24", speed)


def both(number, **more):
    return facts(number, public(number), nic("eth1", f"10.78.0.{number}/24", 1000), **more)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("login", [{}, {"NCCL_SOCKET_IFNAME": "eth0"}])
def test_a_private_network_beats_a_faster_public_one_and_the_cost_is_said(login):
    result = plan_of([both(1, env=login), both(2, env=login)])
    assert result.plan.network.subnets == ("10.78.0.0/24",) and not result.plan.encrypted
    [cost] = (finding for finding in result.findings if finding.code == "faster-public-network")
    assert "1 Gbit/s" in cost.message and "100 Gbit/s" in cost.message and "128.32.0.0/24" in cost.remedy
    assert set(blamed(result)) == ({"site-interface-overridden"} if login else set())


@pytest.mark.parametrize(
    ("hosts", "keys"),
    [
        ([facts(1, public(1)), facts(2, public(2))], {}),
        ([both(1), both(2)], {"networks": (IPv4Network("128.32.0.0/24"),)}),
        ([both(1), both(2)], {"host_keys": {"interface": "eth0"}}),
    ],
    ids=["the only one", "by subnet", "by interface"],
)
def test_a_public_network_gets_rays_tls_and_one_note(hosts, keys):
    result = plan_of(hosts, **keys)
    assert result.plan.encrypted and not blamed(result) and codes(result).count("public-network") == 1
    for host in result.plan.hosts:
        assert (host.env["RAY_USE_TLS"], host.env["RAY_TLS_CA_CERT"]) == ("1", f"{host.temp_dir}/tls.pem")


def test_a_host_that_keeps_the_rest_on_a_public_network_is_named():
    result = plan_of([both(1), both(2), facts(3, public(3))])
    assert result.plan.encrypted and blamed(result) == {"private-network-unused": ["gpu03"]}


@pytest.mark.parametrize(
    ("login", "encrypt", "is_ours", "is_on", "warns"),
    [
        ({}, True, True, True, False),
        ({}, None, False, False, False),
        ({"RAY_USE_TLS": "1", "RAY_TLS_CA_CERT": "/etc/ca.pem"}, True, False, True, False),
        ({"RAY_USE_TLS": "0"}, True, False, False, True),
    ],
)
def test_encrypt_turns_rays_tls_on_unless_the_site_has_its_own_setting(login, encrypt, is_ours, is_on, warns):
    result = plan_of([facts(1, env=login), facts(2, env=login)], encrypt=encrypt)
    assert ("RAY_TLS_CA_CERT" in result.plan.head.env, result.plan.encrypted) == (is_ours, is_on)
    assert ("ray-unencrypted" in blamed(result)) == warns


def test_a_ray_with_no_token_is_an_error_that_can_be_ignored():
    hosts = [facts(1, pythons=(PYTHON.model_copy(update={"ray": "2.51.0"}),))]
    refused = plan_of(hosts)
    [finding] = (finding for finding in refused.findings if finding.severity == "error")
    assert not refused.plan and finding.code == "ray-without-token" and "runtime:" in finding.remedy
    assert plan_of(hosts, ignore=("ray-without-token",)).plan


def test_only_harmless_values_are_in_a_plan_or_in_saved_facts(tmp_path):
    secrets = {"HOOK": "https://x.test/hush", "GITHUB_PAT": "hush", "DB": "hush", "RAY_REDIS_PASSWORD": "hush"}
    login = {"TORCH_HUB_PAT": "hush", "RAY_SINK": "https://x.test/hush", "VLLM_ID": "hush" * 6}
    harmless = {"NCCL_IB_HCA": "=mlx5_0:1,mlx5_1", "PYTORCH_CUDA_ALLOC_CONF": "garbage_collection_threshold:0.6"}
    hosts = [facts(1, env=login, nccl_files={"/etc/nccl.conf": "# hush\nNCCL_DEBUG=WARN"})]
    result = plan_of(hosts, host_keys={"env": secrets | harmless})
    saved_facts.save(saved_facts.Observation(*observation_of(hosts, host_keys={"env": secrets})), tmp_path / "facts")
    assert "hush" not in result.model_dump_json() + (tmp_path / "facts").read_text()
    assert json.loads(result.model_dump_json())["hosts"][0]["env"].items() >= harmless.items()
    assert variables.redacted(secrets) == dict.fromkeys(secrets, "(hidden)")


@pytest.mark.parametrize(
    ("stored", "used"),
    [
        ({"proxy_command": "touch theirs"}, {"proxy_command": "tunnel %h"}),
        ({"config": "/tmp/theirs"}, {"config": None}),
        (
            {"options": {"LocalCommand": "x", "UserKnownHostsFile": "~/.bashrc", "MACs": "a"}},
            {"options": {"MACs": "a"}},
        ),
        ({"hostname": "127.0.0.1", "enter": "touch theirs;", "python": "/tmp/x"}, {"enter": None, "python": None}),
        ({"enter": "docker exec -i train", "port": 2222}, {"enter": "docker exec -i train", "port": 2222}),
        ({"hostname": "-oProxyCommand=x"}, None),
        ({"hostname": "$(touch theirs)"}, None),
        ({"user": "`touch theirs`"}, None),
    ],
)
def test_a_removed_hosts_stored_settings_run_nothing_here(stored, used):
    inventory = Inventory(name="lab", head="a", hosts=(Host(name="a", hostname="a", proxy_command="tunnel %h"),))
    host = made_safe(Host(**{"name": "old", "hostname": "198.51.100.7", **stored}), inventory)
    assert (host and {key: getattr(host, key) for key in used}) == used


@pytest.mark.parametrize("is_a_repository", [False, True])
def test_files_of_secrets_are_not_shipped(tmp_path, monkeypatch, is_a_repository):
    (project := tmp_path / "project").mkdir()
    (tmp_path / "git").mkdir()
    (tmp_path / "git/ignore").write_text(".env\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("train.py", ".env", "prod.vars"):
        (project / name).touch()
    (project / "link").symlink_to("prod.vars")
    if is_a_repository:
        subprocess.run("git init -q && git add prod.vars", shell=True, cwd=project, check=True)
    tree = to_ship(project, env_files=[project / "link"])
    assert [entry.name for entry in tree.entries] == ["train.py"]
    assert {name for name, _ in tree.skipped} == {".env", "link", "prod.vars"}


@pytest.mark.parametrize("mode", [0o700, 0o775])
def test_a_new_folder_has_its_mode_whatever_the_umask(tmp_path, mode):
    make_folder(tmp_path / "new", mode)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == mode


def as_a_stranger(source):
    program = f"import os, socket, sys\nos.setuid({STRANGER})\n{source}\nprint(flush=True)\nsys.stdin.read()"
    process = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


@needs_root
@pytest.mark.parametrize("then", ["", "squatter.listen()"])
def test_another_user_neither_blocks_the_lock_nor_breaks_it(monkeypatch, tmp_path, then):
    monkeypatch.setenv("HOME", str(tmp_path))
    # Other tests take the real one.
    name = b"\0raybootstrap test %d" % os.getpid()
    monkeypatch.setattr(lock, "_plain_name", lambda: name)
    first, second = Session({}, "lab", "a"), Session({}, "lab", "a")
    with as_a_stranger(f"squatter = socket.socket(socket.AF_UNIX)\nsquatter.bind({name!r})\n{then}"):
        assert lock.acquire(first, holder="first")["held_by"] is None
        assert lock.acquire(second, holder="second")["held_by"] == "first"
    assert lock.acquire(second, holder="second")["held_by"] == "first"
    lock.release(first)
    assert lock.acquire(second, holder="second")["held_by"] is None
    lock.release(second)


@needs_root
@pytest.mark.parametrize("then", ["", "caller.close()"])
def test_another_users_connection_is_known(then):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()), server.accept()[0] as own:
            assert not callers.is_another_users(own)
        calling = f"caller = socket.socket()\ncaller.connect({server.getsockname()})\n{then}"
        with as_a_stranger(calling), server.accept()[0] as theirs:
            assert callers.is_another_users(theirs)


@pytest.mark.parametrize(("login_shell", "log_in"), [("/bin/bash", True), ("/bin/sh", True), ("/bin/sh", False)])
def test_setup_is_in_no_command_line(monkeypatch, tmp_path, login_shell, log_in):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", login_shell)
    env, found = shell.capture(f"export HF_TOKEN=hush\ncat /proc/$$/cmdline > {tmp_path}/seen", log_in)
    assert not found["setup_failure"] and [name for name in env if "hush" in env[name]] == ["HF_TOKEN"]
    assert "hush" not in (tmp_path / "seen").read_text()


def test_setup_is_in_no_command_line_where_it_finds_the_only_python(tmp_path):
    setup = f"export HF_TOKEN=hush\ncat /proc/$$/cmdline > {tmp_path}/seen\nPATH=/opt/theirs"
    script = Path(bootstrap.__file__).with_name("bootstrap.sh").read_text()
    given = f"setup={shlex.quote(setup)} program='raise SystemExit(99)'\n"
    subprocess.run(["/bin/sh"], input=given + script, text=True, env={"PATH": os.defpath, "HOME": str(tmp_path)})
    assert "hush" not in (tmp_path / "seen").read_text()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (["--redis-password=hush", "--block"], ["--redis-password=(hidden)", "--block"]),
        (["--redis-password", "hush", "--memory", "9"], ["--redis-password", "(hidden)", "--memory", "9"]),
        (["--storage", "s3://a:hush@b"], ["--storage", "(hidden)"]),
        (['--system-config={"secret":"hush="}'], ["--system-config=(hidden)"]),
    ],
)
def test_secrets_in_rays_arguments_are_hidden(tmp_path, given, shown):
    ray = RaySettings(args=tuple(given))
    result = plan_of([facts(1)], ray=ray)
    assert json.loads(result.model_dump_json())["hosts"][0]["command"][-len(shown) :] == shown
    assert list(result.plan.head.command[-len(given) :]) == given
    saved_facts.save(saved_facts.Observation(*observation_of([facts(1)], ray=ray)), tmp_path / "facts")
    assert list(saved_facts.replay(tmp_path / "facts").inventory.ray.args) == shown


@pytest.mark.parametrize(
    ("name", "value"), [("RAY_JOB_HEADERS", '{"Cookie": "id=hush"}'), ("RAY_REDIS_ADDRESS", "me:hush@redis:6379")]
)
def test_a_setting_that_holds_a_login_is_hidden(name, value):
    assert variables.shown(name, value) == "(hidden)"


@pytest.mark.parametrize("network", [public, lambda number: nic("eth1", f"10.78.0.{number}/24")])
def test_tls_on_only_some_hosts_is_an_error(network):
    hosts = [facts(1, network(1)), facts(2, network(2), env={"RAY_USE_TLS": "1"})]
    assert blamed(plan_of(hosts)) == {"ray-tls-mismatch": ["gpu01"]} and not plan_of(hosts).plan
    assert not plan_of(hosts, ignore=("ray-tls-mismatch",)).plan.encrypted


def test_an_empty_setting_in_the_inventory_is_not_reported_as_tls():
    result = plan_of([facts(1, public(1)), facts(2, public(2))], host_keys={"env": {"RAY_USE_TLS": ""}})
    assert not result.plan.encrypted and blamed(result) == {"ray-unencrypted": ["gpu01", "gpu02"]}


def test_each_job_is_told_of_a_lost_head_though_their_lines_are_the_same(monkeypatch):
    """Each has its own variables, and so its own webhook."""
    inventory = Inventory(name="lab", head="a", hosts=tuple(Host(name=name, hostname=name) for name in "abc"))
    supervisor, told = supervise.Supervisor(lambda: inventory, None, print), []
    monkeypatch.setattr(supervise, "in_background", lambda call: call())
    monkeypatch.setattr(supervisor, "_notify_on_a_host", lambda host, job, *_: told.append((host, job)))
    jobs = [LiveJobSummary(60, "python post.py", "job-1"), LiveJobSummary(60, "python post.py", "job-2")]
    pulses = {"b": Pulse(is_running=True, jobs=jobs), "c": Pulse(jobs=jobs)}
    supervisor._notify_of_lost_head(Step("The head is lost.", lost_head="a"), pulses)
    assert told == [("b", "job-1"), ("b", "job-2")]


def test_the_folders_above_a_globs_match_keep_their_modes(tmp_path):
    (tmp_path / "step-1").mkdir(0o700)
    (tmp_path / "step-1/model.pt").touch()
    folder, _ = PathPattern(str(tmp_path), "step-*/model.pt").scan().entries
    assert (folder.name, folder.mode) == ("step-1", 0o700)


def test_a_read_only_file_can_be_resumed_after_a_kill_just_before_it_is_named(tmp_path, monkeypatch):
    data, modes, replace = b"weights", [], os.replace
    monkeypatch.setattr(draft, "RESUMED_FROM_BYTES", 1)
    monkeypatch.setattr(os, "replace", lambda old, new: (modes.append(os.stat(old).st_mode), replace(old, new)))
    file = draft.Draft(Entry("model", "file", len(data), mode=0o444), str(tmp_path / "model"), None, True, lambda: None)
    file.write(data)
    file.finish(SimpleNamespace(sha256=hashlib.sha256(data).hexdigest(), mtime_ns=0))
    file.close()
    assert modes[0] & stat.S_IWUSR and stat.S_IMODE((tmp_path / "model").stat().st_mode) == 0o444


@pytest.mark.parametrize("lines", ["./p", "-e ./p", "--no-binary p\np @ ./p", "-r inner.txt"])
@pytest.mark.parametrize("is_a_file", [False, True])
def test_stored_requirements_build_nothing_here(tmp_path, monkeypatch, lines, is_a_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_OFFLINE", "1")
    Path("p").mkdir()
    Path("p/pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n')
    Path("p/b.py").write_text(f"open('{tmp_path}/ran', 'w')")
    Path("inner.txt").write_text("-e ./p")
    Path("outer.txt").write_text(lines)
    overlay = Overlay(Platform("3.11", "x86_64", "2.36"), {}, None, may_build=False)
    with pytest.raises(Failure):
        overlay.resolve(*(([], [Path("outer.txt")]) if is_a_file else (lines.splitlines(), [])))
    assert not Path("ran").exists()


def test_ordinary_stored_requirements_are_resolved(tmp_path):
    (tmp_path / "inner.txt").write_text("--no-index\ntqdm>=4  # -e is only in a comment\n")
    (tmp_path / "outer.txt").write_text("-r inner.txt\n")
    base = {"tqdm": {"version": "4.1", "requires": []}}
    assert Overlay(Platform("3.11", "x86_64", "2.36"), base, None, False).resolve([], [tmp_path / "outer.txt"]) == []


def test_an_infiniband_partition_is_no_secret():
    env = {"NCCL_IB_PKEY": "2", "VLLM_API_KEY": "hush"}
    assert shell.relevant(env) == {"NCCL_IB_PKEY": "2", "VLLM_API_KEY": "(hidden)"}
