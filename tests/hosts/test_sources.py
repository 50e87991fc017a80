"""The example inventories, and EC2 through SSM, against test hosts."""

import json
import sys

import pytest

from tests.bed.machine import CHECKOUT
from tests.bed.site import CONTROL_ENV, SMALL_RAY

# The command line, in a process where moto plays EC2. The instances are named by their hosts, oldest first.
ON_MOTO = """
import os, boto3, moto
from moto.ec2.models import ec2_backends
from raybootstrap.cli.main import main

with moto.mock_aws():
    for day, name in enumerate(os.environ["INSTANCES"].split(), 1):
        boto3.client("ec2", "us-east-1").run_instances(ImageId="ami-1", MinCount=1, MaxCount=1)
        instance = ec2_backends["123456789012"]["us-east-1"].all_instances()[-1]
        instance.id, instance.launch_time = f"i-{name}", f"2026-01-0{day}T00:00:00Z"
        instance.add_tag("cluster", "lab")
    main()
"""
# Stands in for `aws ssm start-session`, which joins its stdin and stdout to a port of the instance.
AWS = """#!/bin/bash
document="--document-name AWS-StartSSHSession --parameters portNumber=22"
[ "$*" = "ssm start-session --region us-east-1 --target $6 $document" ] || exit 252
exec 3<>"/dev/tcp/${6#i-}/22"
cat <&3 &
exec cat >&3
"""


def test_the_on_prem_and_bastion_examples(site):
    for count in (8, 8, 8, 4):
        site.add_host(sshd=False).give_gpus(count)
    for host in site.hosts:
        host.start_sshd(forwarding="yes")
    site.control.write(".ssh/config", "Host bastion\n HostName gpu01\n")

    assert site.json("plan", "inventories/on-prem.yaml")["findings"] == []
    behind = site.json("plan", "inventories/bastion.yaml", "--accept-new-host-keys")
    assert [host["interface"] for host in behind["hosts"]] == ["ens5", "enp65s0f0", "ens5"]


@pytest.mark.long
def test_ec2_through_ssm_keeps_its_running_head_when_an_older_instance_joins(site):
    site.add_host(), site.add_host()
    folder = site.control.write("bin/aws", AWS, 0o755).removesuffix("/aws")
    ec2 = {"region": "us-east-1", "tags": {"cluster": "lab"}, "ssm": True}
    inventory = site.control.write("ec2.yaml", json.dumps({"ec2": ec2, "ray": SMALL_RAY}))
    env = {**CONTROL_ENV, "PATH": f"{folder}:{CONTROL_ENV['PATH']}", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}

    def up(instances):
        words = ["up", inventory, "--no-check", "--json", "--accept-new-host-keys"]
        done = site.control.run(
            [sys.executable, "-c", ON_MOTO, *words], env={**env, "INSTANCES": instances}, cwd=CHECKOUT
        )
        assert done.returncode == 0, done.stderr
        return [(host["name"], host["is_head"]) for host in json.loads(done.stdout)["hosts"]]

    assert up("gpu02") == [("i-gpu02", True)]
    assert up("gpu01 gpu02") == [("i-gpu01", False), ("i-gpu02", True)]
