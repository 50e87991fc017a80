"""The variables of each host's raylet, which every actor and rank inherits."""

import posixpath
from collections.abc import Mapping

from raybootstrap.model import ifname
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host
from raybootstrap.model.plan import NcclSetting, Ports
from raybootstrap.model.variables import shown
from raybootstrap.planning.candidates import Endpoint

# Left in a login shell, each would point Ray at another cluster or token.
UNSET = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_ID",
    "RAY_RAYLET_PID",
    "RAY_OVERRIDE_RESOURCES",
)
OF_THE_HOST_LIST = (ifname.VARIABLE, "no_proxy", "NO_PROXY")
UNLESS_SET = {
    # Makes CUDA number GPUs as nvidia-smi does.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",
    # Workers start beside the head, which may be importing Ray from a cold share.
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "120000",
}
ALWAYS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even with statistics off, Ray reports that once. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    # Keeps /proc/PID/environ readable, by which `down` knows our processes.
    "SPT_NOENV": "1",
}


def common_ifname(endpoints: Mapping[str, Endpoint], hosts: Mapping[str, HostFacts]) -> str | None:
    """Returns one NCCL_SOCKET_IFNAME that selects just the chosen NIC on every host, if there is one."""
    names = list(dict.fromkeys(endpoint.nic.name for endpoint in endpoints.values()))
    if len(names) > ifname.MOST_NAMES:
        return None
    # A NIC that is down today counts too: it may come up, and older NCCL does not look.
    exact = all(
        [nic for nic in hosts[host].nics if nic.name in names] == [endpoint.nic] for host, endpoint in endpoints.items()
    )
    return f"={','.join(names)}" if exact else None


def network_variables(endpoint: Endpoint, common: str | None) -> dict[str, str]:
    return {
        ifname.VARIABLE: common or f"={endpoint.nic.name}",
        "GLOO_SOCKET_IFNAME": endpoint.nic.name,
        "TP_SOCKET_IFNAME": endpoint.nic.name,
        "VLLM_HOST_IP": endpoint.address,
    }


def ray_variables(facts: HostFacts, endpoint: Endpoint, ports: Ports, temp_dir: str) -> dict[str, str]:
    env = {name: value for name, value in UNLESS_SET.items() if name not in facts.env} | ALWAYS
    env["RAY_AUTH_TOKEN_PATH"] = f"{temp_dir}/token"
    env["DASHBOARD_METRIC_PORT"] = str(ports.dashboard_metrics)
    env["AUTOSCALER_METRIC_PORT"] = str(ports.autoscaler_metrics)
    if endpoint.nic.is_loopback:
        # Otherwise Ray swaps 127.0.0.1 for an outside address.
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return env


def path_variables(python: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Puts the tools that sit beside the Python first: torchrun, mpiexec, ninja."""
    folder, path = posixpath.dirname(python), inherited.get("PATH", "/usr/bin:/bin")
    is_ahead = path.split(":")[0] == folder or folder in ("/usr/bin", "/bin")
    return {} if is_ahead else {"PATH": f"{folder}:{path}"}


def proxy_variables(inherited: Mapping[str, str], addresses: list[str]) -> dict[str, str]:
    """Keeps cluster traffic off a proxy, and leaves jobs the proxy for the outside."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") and inherited[name] for name in inherited):
        return {}
    earlier = [entry for name in ("no_proxy", "NO_PROXY") for entry in inherited.get(name, "").split(",") if entry]
    exempt = "*" if "*" in earlier else ",".join(dict.fromkeys([*earlier, "localhost", "127.0.0.1", *addresses]))
    return {"no_proxy": exempt, "NO_PROXY": exempt}


def nccl_settings(host: Host, facts: HostFacts, planned: Mapping[str, str]) -> tuple[NcclSetting, ...]:
    """Lists every value that each NCCL variable is given, the strongest first."""
    ours = [(name, value, "the inventory" if name in host.env else "raybootstrap") for name, value in planned.items()]
    settings: list[NcclSetting] = []
    for name, value, origin in ours + ifname.inherited(facts):
        if name.startswith("NCCL_"):
            wins = all(earlier.name != name for earlier in settings)
            settings.append(NcclSetting(name=name, value=shown(name, value), origin=origin, wins=wins))
    return tuple(settings)
