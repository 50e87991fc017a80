"""The running nodes of a SageMaker HyperPod cluster."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.model.aws import Instance
from raybootstrap.model.inventory_file import HyperPodSettings
from raybootstrap.sources.aws.account import Account
from raybootstrap.sources.mistakes import suggestion

# Each node's address takes a call of its own, and SageMaker throttles early.
CALLS_AT_ONCE = 4


def find(account: Account, settings: HyperPodSettings) -> tuple[list[Instance], list[Finding]]:
    cluster = account.call("sagemaker", "describe_cluster", ClusterName=settings.cluster)
    groups = {group["InstanceGroupName"]: group for group in cluster["InstanceGroups"]}
    for name in settings.groups:
        if name not in groups:
            remedy = suggestion(name, groups) or f"It has: {', '.join(groups)}."
            raise Failure(error("aws-no-matches", [], f"{settings.cluster} has no instance group {name}.", remedy))
    # AWS's own filter matches substrings, so `workers` would take `workers-old` too.
    listed = account.list_all("sagemaker", "list_cluster_nodes", "ClusterNodeSummaries", ClusterName=settings.cluster)
    nodes = [node for node in listed if node["InstanceGroupName"] in (settings.groups or groups)]
    running = [node for node in nodes if node["InstanceStatus"]["Status"] == "Running"]
    if not running:
        message = f"None of the {len(nodes)} nodes that match in {settings.cluster} is running."
        raise Failure(error("aws-no-matches", [], message, "Wait for the cluster, or check `groups`."))

    def describe(node: dict[str, Any]) -> Instance:
        answer = account.call(
            "sagemaker", "describe_cluster_node", ClusterName=settings.cluster, NodeId=node["InstanceId"]
        )
        return _instance(cluster, groups[node["InstanceGroupName"]], {**node, **answer["NodeDetails"]})

    with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
        instances = list(pool.map(describe, running))
    return instances, [_left_out(node) for node in nodes if node not in running]


def _instance(cluster: dict[str, Any], group: dict[str, Any], node: dict[str, Any]) -> Instance:
    network = group.get("OverrideVpcConfig") or cluster.get("VpcConfig") or {}
    cluster_id = cluster["ClusterArn"].rpartition("/")[2]
    return Instance(
        id=node["InstanceId"],
        type=node["InstanceType"].removeprefix("ml."),
        zone=node.get("Placement", {}).get("AvailabilityZone"),
        address=node.get("PrivatePrimaryIp"),
        launched=node["LaunchTime"].timestamp(),
        ssm_target=f"sagemaker-cluster:{cluster_id}_{node['InstanceGroupName']}-{node['InstanceId']}",
        # HyperPod attaches EFA wherever the type has it.
        has_efa=True,
        security_groups=frozenset(network.get("SecurityGroupIds", [])),
    )


def _left_out(node: dict[str, Any]) -> Finding:
    message = f"Its status is {node['InstanceStatus']['Status']}, so it is left out."
    return warning(
        "instance-not-running", [node.get("InstanceId", "a node")], message, "Run `up` again once it is running."
    )
