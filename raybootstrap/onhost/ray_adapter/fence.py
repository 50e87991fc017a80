"""Makes Ray hold the CPUs and GPUs of just the named hosts, in placement groups that outlive this process."""

from __future__ import annotations

import signal

from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state

PREFIX = "cordon "
SECONDS = 120


@operation(SECONDS)
def hold(session: Session, *, hosts: list[str]) -> None:
    # Ray may hang with the GIL held, and this helper would then never see its caller go.
    signal.alarm(SECONDS)
    # The head's service imports this module, and has no Ray.
    import ray
    from ray.util.placement_group import placement_group_table, remove_placement_group

    from raybootstrap.onhost.ray_adapter import private_api, reservation

    node = node_state.current()
    # With this mark, `down` does not take it for a job.
    config = ray.job_config.JobConfig(metadata={"raybootstrap": "keeps work off cordoned hosts"})
    reservation.connect(node["head_address"], namespace="raybootstrap", job_config=config)
    groups = {group["name"] for group in placement_group_table().values() if group["state"] != "REMOVED"}
    ours = {name for name in groups if name.startswith(PREFIX)}
    lifted = {name: name.split()[1] for name in ours if name.split()[1] not in hosts}
    for name in lifted:
        remove_placement_group(ray.util.get_placement_group(name))
    freed = [ray_node for host, ray_node in reservation.alive_nodes().items() if host in lifted.values()]
    reservation.recount(freed, private_api.free_resources())
    # A host that is down is fenced too, so that it is held from the moment that it returns.
    known = {host: ray_node for host, ray_node in reservation.known_nodes().items() if host in hosts}
    bundles = {
        f"{PREFIX}{host} {ray_node.address} {number}": bundle
        for host, ray_node in known.items()
        for number, bundle in enumerate(reservation.whole_node(ray_node))
    }
    made = [
        ray.util.placement_group([bundle], name=name, lifetime="detached")
        for name, bundle in bundles.items()
        if name not in ours
    ]
    reservation.settle(made)
