"""env.sh, and the plugin that keeps a host's own variables, on real files and a real shell."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from raybootstrap.core.copied_variables import with_fingerprints
from raybootstrap.core.records import NodeEnvironment
from raybootstrap.onhost.node import shell_setup
from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.system.files import write_record
from tests.bed.records import node_record


@pytest.fixture
def make_node(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def make(name, **env):
        folder = tmp_path / f"it's {name}"
        node = node_record(name=name, temp_dir=str(folder))
        raylet = daemons.raylet_environment(env, str(folder))
        write_record(folder / "env.json", NodeEnvironment(env=with_fingerprints(env), raylet=raylet, heads={}))
        write_record(folder / "node.json", node)
        return node

    return make


def sourced(node):
    script = f'. ~/.raybootstrap/clusters/{node["cluster"]}/env.sh; echo "$NCCL_SOCKET_IFNAME"'
    return subprocess.run(["sh", "-euc", script], capture_output=True, text=True)


def test_in_a_shared_home_each_host_finds_its_own_node_and_none_after_down(make_node):
    own, other = make_node("gpu.1", NCCL_SOCKET_IFNAME="=ens5"), make_node("gpu.2", NCCL_SOCKET_IFNAME="=eth0")
    for node in (own, other):
        shell_setup.write(node)
    # The other's folder is on its own disk.
    shutil.rmtree(other["temp_dir"])
    assert sourced(own).stdout == "=ens5\n"

    shell_setup.remove(own)

    after = sourced(own)
    assert after.returncode == 1 and "is not up on this host" in after.stderr


def test_a_copy_of_the_sites_bash_env_does_not_cost_actors_the_jobs_folder(make_node, monkeypatch):
    from raybootstrap.onhost.ray_adapter.own_variables import OwnVariables

    node = make_node("worker", BASH_ENV="/etc/bash.bashrc")
    monkeypatch.setenv("RAYBOOTSTRAP_NODE_DIR", node["temp_dir"])
    context = SimpleNamespace(env_vars={**with_fingerprints({"BASH_ENV": "/etc/bash.bashrc"}), "RAYBOOTSTRAP_JOB": "j"})
    OwnVariables().modify_context([], {}, context, None)
    assert context.env_vars["BASH_ENV"] == f"{node['temp_dir']}/jobs/j/worker.sh"
