"""Running EC2 instances, by tags, ids or placement group."""

from collections.abc import Iterator
from typing import Any

from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.model.aws import Instance
from raybootstrap.model.inventory_file import Ec2Settings
from raybootstrap.sources.aws.account import Account

MOST_FILTER_VALUES = 190


def find(account: Account, settings: Ec2Settings) -> tuple[list[Instance], list[Finding]]:
    filters = {f"tag:{key}": values for key, values in settings.tags.items()}
    filters |= {"placement-group-name": (settings.placement_group,)} if settings.placement_group else {}
    # As a filter, ids can be paged, and one that is gone does not fail the call.
    batches = [settings.ids[at : at + MOST_FILTER_VALUES] for at in range(0, len(settings.ids), MOST_FILTER_VALUES)]
    found = {
        raw["InstanceId"]: raw
        for batch in batches or [()]
        for raw in _describe(account, filters | ({"instance-id": batch} if batch else {}))
    }
    states = {name: raw["State"]["Name"] for name, raw in found.items()}
    running = [_instance(raw, settings) for name, raw in found.items() if states[name] == "running"]
    if not running:
        asked = ", ".join([*(f"{name}={'|'.join(values)}" for name, values in filters.items()), *settings.ids[:5]])
        others = f" {len(states)} that match are {' or '.join(sorted(set(states.values())))}." if states else ""
        message = f"No running instance in {account.region('ec2')} matches {asked}.{others}"
        raise Failure(error("aws-no-matches", [], message, "Check the region and the tags, whose case counts."))
    return running, list(_left_out(settings, states))


def _describe(account: Account, filters: dict[str, tuple[str, ...]]) -> list[Any]:
    return account.list_all(
        "ec2",
        "describe_instances",
        "Reservations[].Instances[]",
        Filters=[{"Name": name, "Values": list(values)} for name, values in filters.items()],
        PaginationConfig={"PageSize": 200},
    )


def _instance(raw: dict[str, Any], settings: Ec2Settings) -> Instance:
    efas = [nic for nic in raw.get("NetworkInterfaces", []) if nic.get("InterfaceType", "").startswith("efa")]
    return Instance(
        id=raw["InstanceId"],
        type=raw["InstanceType"],
        zone=raw["Placement"]["AvailabilityZone"],
        address=raw.get("PublicIpAddress" if settings.address == "public" else "PrivateIpAddress"),
        launched=raw["LaunchTime"].timestamp(),
        ssm_target=raw["InstanceId"],
        has_efa=bool(efas),
        security_groups=frozenset(group["GroupId"] for nic in efas for group in nic.get("Groups", [])),
    )


def _left_out(settings: Ec2Settings, states: dict[str, str]) -> Iterator[Finding]:
    for name in settings.ids:
        if states.get(name) != "running":
            message = f"It is {states.get(name, 'not among the matches in this region')}."
            yield error("instance-not-running", [name], message, "Start it, or take it out of `ids`.")
    for name, state in states.items():
        if state in ("pending", "stopped", "stopping") and not settings.ids:
            message = f"It matches but is {state}, so it is left out."
            yield warning("instance-not-running", [name], message, "Run `up` again once it is running.")
