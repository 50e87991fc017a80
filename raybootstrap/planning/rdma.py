"""Sets only what NCCL would get wrong alone. The user's own values win."""

import posixpath

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.model.fabric import Fabric
from raybootstrap.model.rdma import EfaLibraries

FIRST_NCCL_THAT_FINDS_GIDS = (2, 21)
DEFAULT_PLUGIN = "libnccl-net.so"


def rdma_variables(cluster: ClusterFacts, name: str) -> dict[str, str]:
    fabric, settings = cluster.fabrics.get(name), cluster.settings[name]
    if not fabric or not fabric.kind:
        return {}
    if fabric.kind == "EFA":
        return _efa(
            cluster.facts[name].efa_libraries, settings.get("LD_LIBRARY_PATH", ""), "NCCL_NET_PLUGIN" in settings
        )
    env = {"NCCL_IB_HCA": f"={','.join(port.name for port in fabric.active)}"} if fabric.has_bystanders else {}
    version = cluster.nccl_version(name)
    if version and version < FIRST_NCCL_THAT_FINDS_GIDS and "NCCL_IB_GID_INDEX" not in settings:
        env |= _gid_index(fabric)
    return env


def _gid_index(fabric: Fabric) -> dict[str, str]:
    """One index must do for all of a host's ports."""
    choices = [{gid.index for gid in port.gids if gid.is_routable} for port in fabric.active if port.kind == "RoCE"]
    common = set.intersection(*choices) if choices else set()
    return {"NCCL_IB_GID_INDEX": str(min(common))} if common else {}


def _efa(libraries: EfaLibraries, library_path: str, plugin_is_chosen: bool) -> dict[str, str]:
    """With libfabric 1.18 and plugin 1.7 or later, no FI_ variable is needed."""
    env, folders = {}, []
    for stem in ("libnccl-net", "libfabric"):
        if not any(f"/{stem}" in path for path in libraries.loadable):
            folders += [posixpath.dirname(path) for path in libraries.installed if f"/{stem}" in path][-1:]
    if folders:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [library_path, *dict.fromkeys(folders)]))
    files = [posixpath.basename(path) for path in (*libraries.loadable, *libraries.installed)]
    named = [file for file in files if file.startswith("libnccl-net-") and file.endswith("ofi.so")]
    if named and DEFAULT_PLUGIN not in files and not plugin_is_chosen:
        env["NCCL_NET_PLUGIN"] = named[0].removeprefix("libnccl-net-").removesuffix(".so")
    return env
