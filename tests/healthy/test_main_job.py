"""up, check-nccl, submit: the path of the README. `down` is in the fixture."""

import json
import re
import sys

import pytest

from tests.bed.machine import HOME, UID
from tests.bed.site import blame, eventually


def test_up_ends_with_a_check_that_owns_to_being_gloo(lab):
    check = lab.up_report["check"]
    assert (check["backend"], check["world_size"], check["passed"], check["nccl_verified"]) == ("gloo", 4, True, False)
    assert [finding["code"] for finding in lab.up_report["findings"]] == ["nccl-not-tested"]
    assert [(host["state"], host["address"]) for host in lab.json("status")["hosts"]] == [
        ("alive", f"10.78.0.{number}") for number in (1, 2, 3, 4)
    ]


def test_check_runs_five_collectives_on_the_fast_network(lab):
    def sent(nic):
        return int(lab.hosts[1].sh(f"cat /sys/class/net/{nic}/statistics/tx_bytes"))

    slow, fast = sent("eno1"), sent("ens5")
    report = lab.json("check-nccl", "--backend", "gloo", "--max-bytes", str(2 << 20))

    assert (report["ok"], report["world_size"], report["nccl_verified"]) == (True, 4, False)
    factors = {"all_reduce": 1.5, "all_gather": 0.75, "reduce_scatter": 0.75, "broadcast": 1, "all_to_all": 0.75}
    sizes = (4 << 10, 32 << 10, 256 << 10, 2 << 20)
    assert [(one["bytes"], one["collective"]) for one in report["results"]] == [(s, c) for s in sizes for c in factors]
    for one in report["results"]:
        assert one["algbw"] == pytest.approx(one["bytes"] / one["seconds"] / 1e9)
        assert one["busbw"] == pytest.approx(one["algbw"] * factors[one["collective"]])
    assert sent("ens5") - fast > 10 << 20 and sent("eno1") - slow < 1 << 20


def test_without_gpus_nccl_is_not_claimed(lab):
    report = lab.json("check-nccl", expect=1)
    assert list(blame(report)) == ["no-gpus"] and not report["nccl_verified"]


@pytest.mark.long
def test_the_ddp_example_learns(lab):
    done = lab.cli("submit", "--launcher", "torch", "--", "python", "examples/ddp/train.py")

    losses = [float(loss) for loss in re.findall(r"^\[rank 0 gpu01\] step \d+ loss (\S+)", done.stdout, re.MULTILINE)]
    assert "4 ranks on gloo" in done.stdout and losses[-1] < losses[0] / 10
    [folder] = re.findall(r"Its folder on gpu\[01-04\]: (\S+)", done.stderr)
    assert (lab.hosts[0].home / folder.removeprefix(f"{HOME}/") / "checkpoint.pt").exists()


def test_every_listening_port_was_planned(lab):
    ports = lab.up_report["ports"]
    planned = {22, *ports.values(), *range(ports["first_worker"], ports["last_worker"])}

    def unplanned():
        lines = [line for host in lab.hosts for line in host.sh("ss -Hltnp").splitlines()]
        return [line for line in lines if int(line.split()[3].rpartition(":")[2]) not in planned]

    # The last job's controller and its `submit` have ephemeral ports, and may take a moment to end.
    eventually(lambda: print(found := unplanned()) or not found)


def test_the_token_keeps_strangers_out_and_stays_private(lab):
    head, stranger = lab.hosts[0], lab.hosts[1]
    [token_file] = head.root.glob("tmp/rb-*/token")
    token = token_file.read_text()
    assert (token_file.stat().st_mode & 0o777, token_file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert token_file.stat().st_uid == UID
    assert token not in json.dumps(lab.up_report) and not lab.processes(token)
    holders = head.sh(f"grep -rlF -D skip {token} /tmp {HOME}").split()
    assert holders == [f"/tmp/{token_file.parent.name}/token"]

    post = (
        "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);"
        "c.request('POST', sys.argv[2], '{\"entrypoint\": \"true\"}'); print(c.getresponse().status)"
    )
    assert head.run([sys.executable, "-c", post, "127.0.0.1:8265", "/api/jobs/"]).stdout == "401\n"
    agent = f"10.78.0.1:{lab.up_report['ports']['agent_http']}"
    assert stranger.run([sys.executable, "-c", post, agent, "/api/job_agent/jobs/"]).stdout == "401\n"
