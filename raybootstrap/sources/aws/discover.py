"""From `ec2:` or `hyperpod:` to hosts."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from raybootstrap.checks import aws as checks
from raybootstrap.core.findings import Failure, Finding, error, warning
from raybootstrap.model.aws import Instance, SecurityGroup
from raybootstrap.model.inventory_file import AwsSettings, Ec2Settings, HyperPodSettings
from raybootstrap.sources.aws import ec2, hyperpod
from raybootstrap.sources.aws.account import Account


class Discovery(NamedTuple):
    # The name, hostname and proxy command of each, oldest first, so that a new one is not the head.
    hosts: list[dict[str, str | None]]
    findings: list[Finding]


def discover(settings: Ec2Settings | HyperPodSettings, advise: bool) -> Discovery:
    account, is_ec2 = Account(settings), isinstance(settings, Ec2Settings)
    instances, findings = (
        ec2.find(account, settings) if isinstance(settings, Ec2Settings) else hyperpod.find(account, settings)
    )
    instances.sort(key=lambda instance: (instance.launched, instance.id))
    if not settings.ssm and (hidden := [instance.id for instance in instances if not instance.address]):
        kind = getattr(settings, "address", "private")
        raise Failure(error("aws-no-address", hidden, f"It has no {kind} IPv4 address.", "Reach it with `ssm: true`."))
    if advise and len(instances) > 1:
        findings += _advice(account, instances)
    region = account.region("ec2" if is_ec2 else "sagemaker")
    return Discovery([_host(instance, settings, region) for instance in instances], findings)


def _host(instance: Instance, settings: AwsSettings, region: str) -> dict[str, str | None]:
    if not settings.ssm:
        return {"name": instance.id, "hostname": instance.address}
    words = ["aws", "ssm", "start-session", "--region", region, "--target", instance.ssm_target]
    words += ["--profile", settings.profile] if settings.profile else []
    tunnel = f"{shlex.join(words).replace('%', '%%')} --document-name AWS-StartSSHSession --parameters portNumber=%p"
    return {"name": instance.id, "hostname": instance.id, "proxy_command": tunnel}


def _advice(account: Account, instances: list[Instance]) -> Iterator[Finding]:
    try:
        types = account.list_all(
            "ec2",
            "describe_instance_types",
            "InstanceTypes[?NetworkInfo.EfaSupported].InstanceType",
            InstanceTypes=sorted({instance.type for instance in instances}),
        )
        capable = [instance for instance in instances if instance.type in types]
        yield from checks.efa_is_attached(capable)
        yield from checks.in_one_zone(capable)
        if names := sorted({name for instance in capable for name in instance.security_groups}):
            groups = account.list_all("ec2", "describe_security_groups", "SecurityGroups", GroupIds=names)
            yield from checks.groups_admit_efa(capable, {raw["GroupId"]: _security_group(raw) for raw in groups})
    except Failure as failure:
        cause = failure.findings[0]
        yield warning("efa-not-checked", [], f"EFA was not fully checked. {cause.message}", cause.remedy)


def _security_group(raw: dict[str, Any]) -> SecurityGroup:
    def named(rules: list[dict[str, Any]]) -> frozenset[str]:
        for_all = (rule for rule in rules if rule["IpProtocol"] == "-1")
        return frozenset(pair["GroupId"] for rule in for_all for pair in rule.get("UserIdGroupPairs", []))

    return SecurityGroup(
        id=raw["GroupId"], open_from=named(raw["IpPermissions"]), open_to=named(raw["IpPermissionsEgress"])
    )
