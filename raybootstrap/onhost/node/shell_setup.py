"""What a shell on this host needs for Ray's own commands and `ray.init()`, and the file that gives it that."""

from __future__ import annotations

import os
from pathlib import Path
from shlex import quote

from raybootstrap.core.copied_variables import ADDED_BY_SHELL, FINGERPRINTS_VARIABLE
from raybootstrap.core.names import RAY_TLS_FILES, RAY_TLS_VARIABLE, SHELL_NODE_DIR_VARIABLE
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.node import dashboard_relay
from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system.files import boot_id, cluster_dir, write_private

OF_RAY = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", RAY_TLS_VARIABLE, *RAY_TLS_FILES)
OF_THE_NETWORK = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
# The home may be shared, so the file in it is the same for all hosts, and each finds its own node.
FINDER = """# Source this file in a shell on any host of the cluster, for `ray status`, `ray job submit` and ray.init().
raybootstrap_node=
for raybootstrap_file in {nodes}/*.sh; do
    if [ -f "$raybootstrap_file" ]; then . "$raybootstrap_file"; fi
done
if [ -n "$raybootstrap_node" ]; then
    . "$raybootstrap_node/env.sh"
else
    echo {not_running} >&2
    false
fi
"""
NODE = """if [ -O {folder} ] && [ "$(cat /proc/sys/kernel/random/boot_id)" = {boot_id} ]; then
    raybootstrap_node={folder}
fi
"""


def variables(node: NodeRecord) -> dict[str, str]:
    env = node_state.environment(node)
    return {
        "RAY_ADDRESS": node["head_address"],
        **{name: env[name] for name in (*OF_RAY, *OF_THE_NETWORK) if name in env},
    }


def program_path(node: NodeRecord, env: dict[str, str]) -> str:
    """Returns the folders of the Python that has Ray, and of a Ray that was laid over an image."""
    bundles = job_files.ray_bundles(env)
    return os.pathsep.join([os.path.dirname(node["python"]), *(f"{bundle}/packages/bin" for bundle in bundles)])


def write(node: NodeRecord) -> None:
    folder, env = node["temp_dir"], node_state.environment(node)
    exported = {**variables(node), "RAY_API_SERVER_ADDRESS": dashboard_relay.url(node), SHELL_NODE_DIR_VARIABLE: folder}
    exported.update({name: env[name] for name in (FINGERPRINTS_VARIABLE, "no_proxy", "NO_PROXY") if name in env})
    searched = {
        "PATH": program_path(node, env),
        "PYTHONPATH": daemons.python_path(env, folder),
        "LD_LIBRARY_PATH": env.get("LD_LIBRARY_PATH"),
    }
    exported.update({ADDED_BY_SHELL[name]: ours for name, ours in searched.items() if ours})
    lines = ["unset RAY_AUTH_TOKEN", *(f"export {name}='{_inside_quotes(value)}'" for name, value in exported.items())]
    lines += [f'export {name}={quote(ours)}"${{{name}:+:${name}}}"' for name, ours in searched.items() if ours]
    write_private(Path(folder, "env.sh"), "\n".join([*lines, ""]), sync=False)
    write_private(_pointer(node), NODE.format(folder=quote(folder), boot_id=quote(boot_id())), sync=False)
    not_running = quote(f"Cluster {node['cluster']} is not up on this host. Run `raybootstrap up`.")
    finder = FINDER.format(nodes=quote(str(_pointer(node).parent)), not_running=not_running)
    write_private(cluster_dir(node["cluster"]) / "env.sh", finder, sync=False)


def remove(node: NodeRecord) -> None:
    _pointer(node).unlink(missing_ok=True)


def _pointer(node: NodeRecord) -> Path:
    return node_state.record_path(node["cluster"], node["name"]).with_suffix(".sh")


def _inside_quotes(value: str) -> str:
    """Every value is quoted, since zsh would expand a bare `=ens5` to a command's path."""
    return value.replace("'", "'\\''")
