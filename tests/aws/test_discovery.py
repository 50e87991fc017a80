"""EC2 on moto; HyperPod, EFA and placement groups, which moto lacks, on botocore's Stubber."""

import runpy
import subprocess
import sys
from datetime import datetime, timezone
from types import SimpleNamespace

import boto3
import botocore.exceptions
import pytest
from botocore.awsrequest import AWSResponse
from botocore.stub import Stubber
from moto import mock_aws

from raybootstrap.core.findings import Failure
from raybootstrap.sources.aws import account, hyperpod
from raybootstrap.sources.load import load_inventory
from tests.bed.machine import CHECKOUT
from tests.unit.clusters import blamed

EC2 = CHECKOUT / "inventories/ec2.yaml"


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, "/dev/null")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")


@pytest.fixture
def ec2():
    with mock_aws():
        yield boto3.client("ec2")


@pytest.fixture
def stubs(monkeypatch):
    stubbers = {service: Stubber(boto3.client(service)) for service in ("ec2", "sagemaker")}
    monkeypatch.setattr(account.Account, "client", lambda self, service: stubbers[service].client)
    # A Stubber answers in a fixed order.
    monkeypatch.setattr(hyperpod, "CALLS_AT_ONCE", 1)
    with stubbers["ec2"], stubbers["sagemaker"]:
        yield SimpleNamespace(**stubbers)
        for stubber in stubbers.values():
            stubber.assert_no_pending_responses()


def launch(ec2, cluster="lab", kind="g4dn.xlarge", **more):
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "cluster", "Value": cluster}]}]
    answer = ec2.run_instances(
        ImageId="ami-1", InstanceType=kind, MinCount=1, MaxCount=1, TagSpecifications=tags, **more
    )
    return answer["Instances"][0]


def refusal(task):
    with pytest.raises(Failure) as caught:
        task()
    return caught.value.findings[0]


def day(number):
    return datetime(2026, 1, number, tzinfo=timezone.utc)


def raw_instance(name, launched, groups=("sg-1",), zone="us-east-1a", interface="efa-only"):
    nics = [{"InterfaceType": interface, "Groups": [{"GroupId": group} for group in groups]}]
    place = {
        "Placement": {"AvailabilityZone": zone},
        "PrivateIpAddress": f"10.0.0.{launched}",
        "NetworkInterfaces": nics,
    }
    return {
        "InstanceId": name,
        "InstanceType": "p5.48xlarge",
        "State": {"Name": "running"},
        "LaunchTime": day(launched),
        **place,
    }


def expect_advice(stubs, inbound, outbound):
    types = [{"InstanceType": "p5.48xlarge", "NetworkInfo": {"EfaSupported": True}}]
    stubs.ec2.add_response("describe_instance_types", {"InstanceTypes": types})
    group = {"GroupId": "sg-1", "IpPermissions": [inbound], "IpPermissionsEgress": [outbound]}
    stubs.ec2.add_response("describe_security_groups", {"SecurityGroups": [group]})


ITSELF = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": "sg-1"}]}
ANY_ADDRESS = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}


def test_running_instances_by_tag_with_either_address(ec2, load):
    wanted, _, stopped = [launch(ec2), launch(ec2)], launch(ec2, "other"), launch(ec2)
    ec2.stop_instances(InstanceIds=[stopped["InstanceId"]])

    inventory = load_inventory(EC2, advise=True)

    assert {(host.name, host.hostname, host.user) for host in inventory.hosts} == {
        (one["InstanceId"], one["PrivateIpAddress"], "ubuntu") for one in wanted
    }
    assert blamed(inventory) == {"instance-not-running": [stopped["InstanceId"]]}
    public = load("ec2: {tags: {cluster: [lab, none]}, address: public}")
    assert {host.hostname for host in public.hosts} == {one["PublicIpAddress"] for one in wanted}


def test_a_listed_id_that_is_not_running_is_an_error(ec2, load):
    name = launch(ec2)["InstanceId"]
    inventory = load(f"ec2: {{ids: [{name}, i-0123456789abcdef0]}}")
    assert inventory.names == [name] and [one.severity for one in inventory.findings] == ["error"]


def test_efa_capable_instances_without_efa_or_across_zones(ec2):
    zones = ("us-east-1a", "us-east-1a", "us-east-1b")
    names = [launch(ec2, kind="p4d.24xlarge", Placement={"AvailabilityZone": zone})["InstanceId"] for zone in zones]
    found = [(one.code, one.hosts) for one in load_inventory(EC2, advise=True).findings]
    assert sorted(found) == sorted([*(("efa-not-attached", (name,)) for name in names), ("zones-differ", (names[2],))])


def test_throttling_is_waited_out(ec2, monkeypatch):
    launch(ec2)
    pauses, real_client = [], account.Account.client
    body = b"<Response><Errors><Error><Code>RequestLimitExceeded</Code></Error></Errors></Response>"

    def throttle(**_):
        return AWSResponse("", 503, {}, SimpleNamespace(stream=lambda: [body])) if len(pauses) < 3 else None

    def throttled_client(self, service):
        client = real_client(self, service)
        client.meta.events.register_first("before-send.ec2", throttle, unique_id="throttle")
        return client

    monkeypatch.setattr(account.Account, "client", throttled_client)
    # Not time.sleep itself, which threads of other tests use too.
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=pauses.append))
    assert len(load_inventory(EC2).hosts) == 1 and len(pauses) == 3


def test_no_matches_and_no_credentials_have_their_own_messages(ec2, monkeypatch):
    finding = refusal(lambda: load_inventory(EC2))
    assert (finding.code, finding.message) == (
        "aws-no-matches",
        "No running instance in us-east-1 matches tag:cluster=lab.",
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert refusal(lambda: load_inventory(EC2)).code == "aws-no-credentials"


def test_no_permission_names_the_action_and_is_only_a_warning_for_advice(stubs):
    stubs.ec2.add_client_error("describe_instances", "UnauthorizedOperation", http_status_code=403)
    finding = refusal(lambda: load_inventory(EC2))
    assert finding.code == "aws-no-permission" and "ec2:DescribeInstances" in finding.message

    stubs.ec2.add_response(
        "describe_instances", {"Reservations": [{"Instances": [raw_instance("i-a", 1), raw_instance("i-b", 2)]}]}
    )
    stubs.ec2.add_client_error("describe_instance_types", "UnauthorizedOperation", http_status_code=403)
    assert [(one.severity, one.code) for one in load_inventory(EC2, advise=True).findings] == [
        ("warning", "efa-not-checked")
    ]


@pytest.mark.parametrize(
    ("inbound", "outbound", "missing"),
    [(ITSELF, ITSELF, []), (ITSELF, ANY_ADDRESS, ["egress"]), ({**ITSELF, "IpProtocol": "tcp"}, ITSELF, ["ingress"])],
)
def test_a_placement_group_over_pages_and_the_security_groups_own_rule(stubs, load, inbound, outbound, missing):
    asked = {"Filters": [{"Name": "placement-group-name", "Values": ["pg"]}], "MaxResults": 200}
    pages = [{"Reservations": [{"Instances": [one]}]} for one in (raw_instance("i-a", 2), raw_instance("i-b", 1))]
    stubs.ec2.add_response("describe_instances", {**pages[0], "NextToken": "more"}, asked)
    stubs.ec2.add_response("describe_instances", pages[1], {**asked, "NextToken": "more"})
    expect_advice(stubs, inbound, outbound)

    inventory = load("ec2: {placement_group: pg}", advise=True)

    assert (inventory.names, inventory.head) == (["i-b", "i-a"], "i-b")
    remedies = {one.remedy.split()[3] for one in inventory.findings if one.severity == "error"}
    assert remedies == {f"authorize-security-group-{direction}" for direction in missing}


def test_hyperpod_by_exact_group_over_pages_through_ssm(stubs):
    def node(name, group, status="Running"):
        state = {"InstanceStatus": {"Status": status}, "LaunchTime": day(1), "InstanceType": "ml.p5.48xlarge"}
        return {"InstanceId": name, "InstanceGroupName": group, **state}

    cluster = {
        "ClusterArn": "arn:aws:sagemaker:us-east-1:111122223333:cluster/abc123def456",
        "ClusterStatus": "InService",
        "InstanceGroups": [{"InstanceGroupName": name} for name in ("workers", "workers-old")],
        "VpcConfig": {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]},
    }
    stubs.sagemaker.add_response("describe_cluster", cluster, {"ClusterName": "lab"})
    first_page = {"ClusterNodeSummaries": [node("i-b", "workers"), node("i-x", "workers-old")], "NextToken": "more"}
    stubs.sagemaker.add_response("list_cluster_nodes", first_page)
    second_page = {"ClusterNodeSummaries": [node("i-a", "workers"), node("i-c", "workers", "Pending")]}
    stubs.sagemaker.add_response("list_cluster_nodes", second_page, {"ClusterName": "lab", "NextToken": "more"})
    for name in ("i-b", "i-a"):
        details = {"NodeDetails": {"PrivatePrimaryIp": "10.1.0.5", "Placement": {"AvailabilityZone": "us-east-1a"}}}
        stubs.sagemaker.add_response("describe_cluster_node", details, {"ClusterName": "lab", "NodeId": name})
    expect_advice(stubs, ITSELF, ITSELF)

    inventory = load_inventory(CHECKOUT / "inventories/hyperpod.yaml", advise=True)

    assert (inventory.names, blamed(inventory)) == (["i-a", "i-b"], {"instance-not-running": ["i-c"]})
    assert "--target sagemaker-cluster:abc123def456_workers-i-a " in inventory.hosts[0].proxy_command


def test_boto3_and_ssh_are_imported_only_when_needed():
    script = (
        "import atexit, sys; atexit.register(lambda: print({'boto3', 'fabric', 'ray'} & set(sys.modules)));"
        "from raybootstrap.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "hosts", CHECKOUT / "inventories/example.yaml"]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "set()"


def test_the_launch_example_creates_a_job(tmp_path, monkeypatch, capsys):
    (tmp_path / "wheels/raybootstrap").mkdir(parents=True)
    (tmp_path / "wheels/raybootstrap/a.whl").touch()
    (tmp_path / "entrypoint.py").touch()
    role = "arn:aws:iam::111122223333:role/train"
    monkeypatch.setattr(sys, "argv", f"launch --image i --role {role} --bucket runs --folder {tmp_path} lr=0.1".split())
    with mock_aws():
        boto3.client("s3").create_bucket(Bucket="runs")
        runpy.run_path(str(CHECKOUT / "examples/sagemaker/launch.py"), run_name="__main__")
        name = capsys.readouterr().out.strip()
        job = boto3.client("sagemaker").describe_training_job(TrainingJobName=name)
        keys = [item["Key"] for item in boto3.client("s3").list_objects_v2(Bucket="runs")["Contents"]]
    assert (job["HyperParameters"], job["ResourceConfig"]["InstanceCount"]) == ({"lr": "0.1"}, 2)
    assert keys == [f"{name}/code/entrypoint.py", f"{name}/code/wheels/raybootstrap/a.whl"]


def test_an_expired_aws_login_is_named_and_the_region_is_not_blamed(ec2, monkeypatch):
    def expired(*_, **__):
        raise botocore.exceptions.LoginRefreshRequired

    monkeypatch.setattr("botocore.signers.RequestSigner.sign", expired)
    finding = refusal(lambda: load_inventory(EC2))
    assert (finding.code, finding.remedy) == ("aws-no-credentials", "Run `aws login` again.")
