"""The RDMA test's choice of paths and GIDs, its steps and its blame. tests/rdma runs it on real verbs."""

import functools
import json
import os
import random
import sys
from collections import Counter

import pytest

from raybootstrap.actions.lifecycle.rdma_test import run_rdma_test
from raybootstrap.checks import rdma_paths
from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.findings import Failure, error
from raybootstrap.model.facts import Survey
from raybootstrap.model.gid_choice import gid_index
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.rdma import RdmaPort
from raybootstrap.onhost.facts import gpus, rdma
from raybootstrap.onhost.rdma import operations
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.planning.plan import make_plan
from raybootstrap.planning.rdma_paths import paths_to_test
from raybootstrap.sources import saved_facts
from tests.bed import sysfs
from tests.bed.machine import CHECKOUT
from tests.bed.site import eventually
from tests.unit.clusters import blamed, eight_gpus, facts, nccl_saying, nic, observation_of

IPV4, LINK_LOCAL = "0000:0000:0000:0000:0000:ffff:", "fe80:0000:0000:0000:5054:00ff:fe00:0201"


class ModelledFabric(Hosts):
    """Stands in for the NICs. `fault(step, own, peer)` says whether a step fails; an end is (host, device)."""

    def __init__(self, fault=lambda step, own, peer: False, broken=None):
        self.fault, self.broken = fault, broken or {}
        self.calls, self.ends, self.connected, self.settings = Counter(), {}, set(), []

    def exchange(self, host, request, seconds):
        self.calls[host] += 1
        if problem := self.broken.get((host, request["function"])):
            raise Failure(error(problem, [host], "The test hung, and was killed.", ""))
        value = getattr(self, request["function"])(host, **json.loads(json.dumps(request["arguments"])))
        return {"value": value, "problem": None, "ignored": []}

    def open_ports(self, host, python, env, ports):
        answers = {}
        for path, port in ports.items():
            self.settings.append(port)
            own = self.ends[host, path] = (host, port["device"])
            answers[path] = self.answer(["open"], own, None) | {"address": {"gid": "fe80" + "0" * 28, "end": own}}
        return answers

    def advance(self, host, connect, write):
        answers = {path: self.answer(["connect"], self.ends[host, path], peer) for path, peer in connect.items()}
        self.connected |= {(host, path) for path, answer in answers.items() if not answer["fault"]}
        for path, peer in write.items():
            assert {(host, path), (peer["end"][0], path)} <= self.connected
            answers[path] = self.answer(["small", "large"], self.ends[host, path], peer)
        return answers

    def verify_and_close(self, host, peers):
        return {path: self.answer(["verify"], self.ends[host, path], peer) for path, peer in peers.items()}

    def answer(self, steps, own, peer):
        failed = next((step for step in steps if self.fault(step, own, peer and tuple(peer["end"]))), None)
        return {"fault": failed and {"step": failed, "text": "it failed"}, "address": None}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    @functools.cache
    def build(model, **options):
        model(root := tmp_path_factory.mktemp("server"), **options)
        paths = gpus.pci_paths(str(root))
        return {"gpu_report": eight_gpus(len(paths), pci_paths=paths), "rdma_ports": rdma.ports(str(root))}

    return build


def observe(servers, fabric, env=None, **keys):
    hosts = [facts(number, **seen) for number, seen in enumerate(servers, 1)]
    inventory, survey, troubles = observation_of(hosts, host_keys={"env": env or {}}, **keys)
    return inventory, survey._replace(rdma_paths=run_rdma_test(fabric, ClusterFacts(inventory, survey))), troubles


def plan(servers, fault=lambda *_: False, broken=None, **options):
    return make_plan(*observe(servers, ModelledFabric(fault, broken), **options), "0123abcd")


def at(bad_step, *bad_ends):
    return lambda step, own, peer: step == bad_step and (own in bad_ends or peer in bad_ends)


def text(result):
    return "\n".join(map(str, result.findings))


@pytest.mark.parametrize("count, paths", [(2, 1), (3, 3), (4, 6), (5, 10), (40, 80)])
def test_every_rail_is_tested_and_a_host_is_asked_four_times_at_any_size(server, count, paths):
    fabric = ModelledFabric()
    result = make_plan(*observe([server(sysfs.dgx_h100)] * count, fabric), "0123abcd")
    assert dict(result.rdma_paths) == {"total": 8 * paths, "passed": 8 * paths} and not result.findings
    assert set(fabric.calls.values()) == {4} and len(fabric.settings) <= 32 * count


@pytest.mark.parametrize("step", ["open", "connect", "small", "large", "verify"])
def test_a_bad_port_is_named_with_its_host_and_no_neighbour_is_blamed(server, step):
    result = plan([server(sysfs.dgx_h100)] * 6, at(step, ("gpu03", "mlx5_4")))
    assert blamed(result) == {"rdma-path-failed": ["gpu03"]} and "its port mlx5_4:1" in text(result) and not result.plan


def test_no_good_port_is_ever_blamed_and_no_bad_one_goes_unreported(server):
    for seed in range(60):
        chance = random.Random(seed)
        hosts = [f"gpu{number:02}" for number in range(1, chance.randint(4, 9))]
        bad = chance.sample(hosts, chance.randint(1, len(hosts)))
        result = plan([server(sysfs.roce_server)] * len(hosts), at("small", *[(host, "mlx5_0") for host in bad]))
        assert not result.plan and set(blamed(result)["rdma-path-failed"]) <= set(bad), seed
        if len(bad) == 1:
            assert blamed(result) == {"rdma-path-failed": bad}, seed


def test_a_link_a_split_rail_and_a_whole_rail_are_told_apart(server):
    servers, left = [server(sysfs.dgx_h100)] * 6, ("gpu01", "gpu02", "gpu03")

    def failing(between):
        return plan(servers, lambda step, own, peer: step == "small" and own[1] == "mlx5_3" and between(own, peer))

    link = failing(lambda own, peer: (own[0], peer[0]) == ("gpu02", "gpu03"))
    assert blamed(link) == {"rdma-path-failed": ["gpu02", "gpu03"]}
    split = failing(lambda own, peer: (own[0] in left) != (peer[0] in left))
    assert blamed(split) == {"rdma-path-failed": []} and "each work with other hosts" in text(split) and not split.plan
    whole = failing(lambda own, peer: True)
    assert blamed(whole) == {"rdma-path-failed": []} and "whole rail" in text(whole) and not whole.plan


def test_a_first_lookup_that_times_out_is_tried_again(server):
    tried = set()

    def first_time(step, own, peer):
        is_first = step == "connect" and own[0] == "gpu02" and (own, peer) not in tried
        tried.add((own, peer))
        return is_first

    result = plan([server(sysfs.roce_server)] * 3, first_time)
    assert tried and result.rdma_paths.passed == result.rdma_paths.total and not result.findings


def test_a_test_that_passes_nowhere_or_cannot_run_stops_nothing(server):
    servers = [server(sysfs.dgx_h100)] * 3
    nowhere = plan(servers, lambda step, *_: step == "large")
    assert nowhere.plan and blamed(nowhere) == {"rdma-not-proven": []} and "check-nccl" in text(nowhere)
    unopened = plan(servers, lambda step, *_: step == "open")
    assert unopened.plan and not blamed(unopened) and "not tested on gpu[01-03]" in text(unopened)
    for function in ("open_ports", "advance", "verify_and_close"):
        hung = plan(servers, broken={("gpu02", function): "host-refused"})
        assert hung.plan and blamed(hung) == {"rdma-not-proven": []} and "on gpu02. The test hung" in text(hung)


def test_a_host_that_is_lost_meanwhile_is_not_taken_for_a_bad_port(server):
    with pytest.raises(Failure, match="host-unreachable"):
        plan([server(sysfs.dgx_h100)] * 3, broken={("gpu02", "advance"): "host-unreachable"})


@pytest.mark.parametrize(
    "model, env, said",
    [
        (sysfs.p5, {}, "EFA has no queue pairs"),
        (sysfs.roce_server, {"NCCL_NET": "Mesh"}, "chooses its own paths"),
        (sysfs.roce_server, {"NCCL_IB_SUBNET_AWARE_ROUTING": "1"}, "a port for each peer"),
        (sysfs.roce_server, {"NCCL_IB_DISABLE": "1"}, None),
        (sysfs.hgx_b200, {}, None),
    ],
)
def test_nothing_is_opened_where_nccl_takes_other_paths(server, model, env, said):
    fabric = ModelledFabric()
    result = make_plan(*observe([server(model)] * 2, fabric, env), "0123abcd")
    notes = [finding for finding in result.findings if finding.code == "rdma-not-proven"]
    assert not fabric.calls and [(note.severity, said in note.message) for note in notes] == [("info", True)] * bool(
        said
    )


def test_ports_that_carry_none_of_nccls_data_are_not_tested_though_the_user_selects_them(server):
    for model, rails in ((sysfs.dgx_h100, 8), (sysfs.xe9680, 10)):
        inventory, survey, _ = observe([server(model)] * 2, ModelledFabric(), {"NCCL_IB_HCA": "mlx5"})
        assert len(paths_to_test(ClusterFacts(inventory, survey))) == rails


def test_a_failure_between_two_models_of_server_is_only_a_warning(server):
    servers = [server(sysfs.roce_server), server(sysfs.roce_server, behind_switches=False)]
    result = plan(servers, at("small", ("gpu01", "mlx5_0")))
    assert [found.severity for found in result.findings if found.code == "rdma-path-failed"] == ["warning"]


def test_the_queue_pairs_get_nccls_own_settings(server):
    fabric, env = ModelledFabric(), {"NCCL_IB_TC": "106", "NCCL_IB_SL": "0x3", "NCCL_IB_PKEY": "many"}
    observe([server(sysfs.roce_server, ipv4_gid=5)] * 2, fabric, env, nccl=nccl_saying(21903, 21903))
    used = {
        (port["gid_index"], port["traffic_class"], port["service_level"], port["pkey_index"])
        for port in fabric.settings
    }
    assert used == {(5, 106, 3, 0)}


@pytest.mark.parametrize(
    "settings, searches, index",
    [
        ({}, True, 3),
        ({}, False, 0),
        ({"NCCL_IB_GID_INDEX": "9"}, False, 9),
        ({"NCCL_IB_GID_INDEX": "-1"}, True, 3),
        ({"NCCL_IB_GID_INDEX": ""}, True, 3),
        ({"NCCL_IB_GID_INDEX": "010"}, True, 8),
        ({"NCCL_IB_GID_INDEX": "7 # IPv6"}, True, 7),
        ({"NCCL_IB_GID_INDEX": '"3"'}, True, 0),
        ({"NCCL_IB_ROCE_VERSION_NUM": "1"}, True, 2),
        ({"NCCL_IB_ADDR_RANGE": "10.2.0.0/16"}, True, 41),
        ({"NCCL_IB_ADDR_RANGE": "10.3.0.0/16"}, True, 0),
        ({"NCCL_IB_ADDR_RANGE": "ten/16"}, True, 3),
        ({"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, True, 7),
    ],
)
def test_the_gid_is_the_one_that_nccl_picks(settings, searches, index):
    table = {0: LINK_LOCAL, 1: LINK_LOCAL, 2: f"{IPV4}a9fe:0701", 3: f"{IPV4}a9fe:0701", 7: "fd00::1"}
    table |= {40: f"{IPV4}0a02:0001", 41: f"{IPV4}0a02:0001"}
    gids = [{"index": at, "value": gid, "type": "RoCE v2" if at % 2 else "IB/RoCE v1"} for at, gid in table.items()]
    port = RdmaPort(device="mlx5_0", port="1", state="4: ACTIVE", link_layer="Ethernet", gids=gids)
    assert gid_index(port, settings, searches=searches) == index


def test_saved_facts_give_the_same_verdict(server, tmp_path):
    seen = observe([server(sysfs.dgx_h100)] * 3, ModelledFabric(at("large", ("gpu01", "mlx5_0"))))
    saved_facts.save(saved_facts.Observation(*seen), tmp_path / "facts.json")
    assert blamed(make_plan(*saved_facts.replay(tmp_path / "facts.json"), "0")) == {"rdma-path-failed": ["gpu01"]}


@pytest.mark.parametrize(
    "trouble, said",
    [
        ("time.sleep(600)", "hung, and was killed"),
        ("os.kill(os.getpid(), 11)", "crashed, with status -11"),
        ("raise OSError('libibverbs.so.1: cannot open')", "libibverbs.so.1: cannot open"),
    ],
)
def test_a_driver_that_hangs_or_crashes_takes_only_the_tester_with_it(trouble, said):
    sources = {str(file.relative_to(CHECKOUT)): file.read_text() for file in (CHECKOUT / "raybootstrap").rglob("*.py")}
    sources["raybootstrap/__init__.py"] = ""
    sources["raybootstrap/onhost/rdma/verbs.py"] += f"\nimport time\ndef Library():\n    {trouble}\n"
    before = {process.pid for process in processes.descendants([os.getpid()])}
    with pytest.raises(Refusal, match=said):
        operations.open_ports(Session(sources, "lab", "a"), python=sys.executable, env={}, ports={})
    eventually(lambda: {process.pid for process in processes.descendants([os.getpid()])} <= before)


def test_rails_that_only_a_few_hosts_have_are_tested_among_those(server):
    small = server(sysfs.hgx_b200_infiniband, down=(4, 5, 6, 7))
    servers = [server(sysfs.hgx_b200_infiniband)] * 2 + [small] * 3
    assert "rdma-path-failed" in blamed(plan(servers, at("small", ("gpu01", "mlx5_11"))))


def test_like_servers_are_neighbours_wherever_they_are_listed(server):
    usual, other = server(sysfs.roce_server), server(sysfs.roce_server, behind_switches=False)
    result = plan([usual, other, other] * 3, at("small", ("gpu04", "mlx5_0")))
    assert not result.plan and blamed(result)["rdma-path-failed"] == ["gpu04"]


def test_a_host_whose_ports_all_fail_gets_one_finding(server):
    result = plan([server(sysfs.dgx_h100)] * 4, lambda step, own, peer: step == "open" and own[0] == "gpu02")
    [finding] = result.findings
    assert finding.hosts == ("gpu02",) and "its ports mlx5_0:1, mlx5_3:1" in finding.message and not result.plan


@pytest.mark.parametrize(
    "cables, severity", [([(0, 2), (1, 0), (2, 1)], "warning"), ([(0, 1), (0, 2), (1, 2)], "error")]
)
def test_hosts_that_are_cabled_to_each_other_are_not_blamed_for_it(server, cables, severity):
    """`cables` has the cable in each socket of each host. Each cable is two subnets, one for each PCIe link."""
    spark, servers, subnets = server(sysfs.dgx_spark, cabled=(0, 1)), [], {}
    for number, own in enumerate(cables, 1):
        ports, nics = [], [nic("ens5", f"10.78.0.{number}/24", 10_000)]
        for port in spark["rdma_ports"]:
            subnet = 2 * own[int(port["device"][-1])] + ("P2" in port["device"])
            subnets[f"gpu{number:02}", port["device"]] = subnet
            gid = {"index": 3, "value": f"{IPV4}c0a8:{subnet:02x}{number:02x}", "type": "RoCE v2"}
            ports.append({**port, "gids": [gid]})
            nics.append(nic(port["nics"][0], f"192.168.{subnet}.{number}/24", 200_000))
        servers.append({**spark, "rdma_ports": ports, "nics": tuple(nics)})
    result = plan(servers, lambda step, own, peer: step == "connect" and subnets[own] != subnets[peer])
    [finding] = [finding for finding in result.findings if finding.code.startswith("rdma")]
    assert (finding.severity, finding.hosts) == (severity, ()) and "NCCL_IB_SUBNET_AWARE_ROUTING" in finding.remedy


def test_a_large_cluster_has_half_the_paths_and_still_blames_no_good_port(server):
    seen = server(sysfs.dgx_spark)
    hosts = [facts(number, nic("ens5", f"10.78.{number >> 8}.{number & 255}/16"), **seen) for number in range(1, 258)]
    entries = tuple(Host(name=host.hostname, hostname=host.hostname) for host in hosts)
    inventory = Inventory(name="lab", hosts=entries, head="gpu01")
    survey = Survey({host.hostname: host for host in hosts}, {}, {}, {})
    fabric = ModelledFabric(at("small", ("gpu10", "rocep1s0f0"), ("gpu12", "rocep1s0f0")))
    results = run_rdma_test(fabric, ClusterFacts(inventory, survey))
    found = rdma_paths.findings(ClusterFacts(inventory, survey._replace(rdma_paths=results)))
    assert len(results) == 2 * 257 and [finding.hosts for finding in found] == [("gpu10",), ("gpu12",)]
