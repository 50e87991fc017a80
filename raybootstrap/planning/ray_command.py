"""The `ray start` command of each host."""

from raybootstrap.model.inventory_file import RaySettings
from raybootstrap.model.plan import Member, Ports


def ray_start(member: Member, head: Member, settings: RaySettings, ports: Ports, temp_dir: str) -> tuple[str, ...]:
    options = {
        "node-ip-address": member.address,
        "node-name": member.name,
        # Ray would count through NVML, which hides a broken driver.
        "num-gpus": len(member.gpus),
        "num-cpus": settings.num_cpus,
        "object-store-memory": settings.object_store_memory,
        "temp-dir": f"{temp_dir}/ray",
        "node-manager-port": ports.node_manager,
        "object-manager-port": ports.object_manager,
        "runtime-env-agent-port": ports.runtime_env_agent,
        "dashboard-agent-listen-port": ports.agent_http,
        "dashboard-agent-grpc-port": ports.agent_grpc,
        "metrics-export-port": ports.metrics,
        "min-worker-port": ports.first_worker,
        "max-worker-port": ports.last_worker,
    }
    role = [f"--address={head.address}:{ports.gcs}"]
    if member.name == head.name:
        role = [
            "--head",
            "--disable-usage-stats",
            "--include-dashboard=true",
            f"--ray-client-server-port={ports.client}",
        ]
        options |= {"port": ports.gcs, "dashboard-port": ports.dashboard, "dashboard-host": settings.dashboard_host}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return ("ray", "start", *role, *flags, *settings.args)
