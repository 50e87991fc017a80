"""Choosing rails on modelled machines, and telling one NIC from a whole rail."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybootstrap.core.nccl_test import rails
from raybootstrap.model.fabric import gpu_path
from raybootstrap.model.rdma import RdmaPort
from raybootstrap.onhost.probe import gpus, rdma
from raybootstrap.planning.rails import nics
from tests.bed import sysfs
from tests.unit.simulation import nccl_log, passing, stalled

PORTS = [f"mlx5_{number}:1" for number in range(4)]


def nics_of(tree, root, count=8):
    tree(root)
    ports = [RdmaPort.model_validate(port) for port in rdma.ports(str(root))]
    paths = [gpu_path(gpus.pci_paths(str(root)), f"00000000:{bus:02X}:00.0") for bus in sysfs.GPU_BUSES[:count]]
    return nics(ports, paths, {})


def examine(count, speed, named=lambda host, port: port):
    """`speed` gives a NIC's GB/s, and 0 if it fails."""
    own = [rails.Nic(port, local, 400) for local, port in enumerate(PORTS)]
    rounds = []

    def transcript(trial):
        ports = {host: trial.host_env[host]["NCCL_IB_HCA"].removeprefix("=") for host in trial.hosts}
        assert len(trial.slots) == len(trial.hosts)

        def log(host):
            return [
                *nccl_log("NET/IB/0/GDRDMA"),
                f"NCCL INFO NET/IB : Using [0]{named(host, ports[host])}/IB [RO]; OOB x",
            ]

        busbw = min(speed(host, port) for host, port in ports.items())
        return passing(trial, lambda size: busbw, log) if busbw else stalled(trial)

    def run(trials):
        rounds.append(trials)
        return [transcript(trial) for trial in trials]

    results, findings = rails.RailTest(rails.choose({f"h{n}": own for n in range(count)}), run, print).run()
    return [(one.code, *one.hosts) for one in findings], results, findings, len(rounds)


@pytest.mark.parametrize(
    ("tree", "count", "expected"),
    [
        (sysfs.dgx_h100, 8, [(f"mlx5_{number}:1", local) for local, number in enumerate(sysfs.DGX_RAILS)]),
        (sysfs.azure_nd_h100, 8, [(f"mlx5_ib{local}:1", local) for local in range(8)]),
        (sysfs.roce_server, 8, [("mlx5_0:1", 0), ("mlx5_1:1", 3), ("mlx5_2:1", 4), ("mlx5_3:1", 7)]),
        (sysfs.dgx_spark, 1, [("rocep1s0f0:1", 0), ("roceP2p1s0f0:1", 0)]),
        (sysfs.p5, 8, [(None, local) for local in range(8)]),
        (lambda root: None, 8, []),
    ],
)
def test_each_nic_is_tested_by_the_gpu_beside_it(tree, count, expected, tmp_path):
    own = nics_of(tree, tmp_path, count)
    assert [(rail["b"].port, rail["b"].local) for rail in rails.choose({"a": own, "b": own})] == expected


def test_a_missing_or_renamed_nic_shifts_no_other():
    usual = [rails.Nic(port, 0, 400) for port in PORTS]
    renamed = [nic._replace(port=f"ibp{order}:1") for order, nic in enumerate(usual)]
    chosen = rails.choose({"a": usual, "b": usual, "short": usual[1:], "renamed": renamed})
    assert [rail["short"].port if "short" in rail else None for rail in chosen] == [None, *PORTS[1:]]
    assert [rail["renamed"] for rail in chosen] == renamed


def test_a_sound_cluster_takes_one_trial_a_rail():
    verdict, results, _, rounds = examine(128, lambda host, port: 46)
    assert not verdict and rounds == 4 and all(one.confirmed and round(one.busbw) == 46 for one in results)


@given(st.integers(3, 40), st.integers(0, 39), st.sampled_from(PORTS), st.sampled_from([0, 5, 24]))
def test_one_hosts_nic_is_named(count, number, bad_port, speed):
    bad = f"h{number % count}"
    verdict, results, [finding], rounds = examine(count, lambda *nic: speed if nic == (bad, bad_port) else 46)
    assert verdict == [("bad-nic", bad)] and bad_port in finding.message and rounds < 14
    assert [one.blamed for one in results] == [(bad,) * (port == bad_port) for port in PORTS]


@pytest.mark.parametrize("speed", [0, 12])
def test_a_whole_rail_blames_no_host(speed):
    verdict, _, [finding], _ = examine(16, lambda host, port: speed if port == PORTS[2] else 46)
    assert verdict == [("bad-rail",)] and PORTS[2] in finding.message


def test_what_cannot_be_told_is_not_claimed():
    assert examine(2, lambda *nic: 0 if nic == ("h0", PORTS[1]) else 46)[0] == [("culprit-unknown", "h0", "h1")]
    assert examine(4, lambda host, port: 0)[0] == [("cluster-fault",)]
    assert examine(4, lambda host, port: 9)[0] == [("below-line-rate",)]
    verdict, results, _, _ = examine(4, lambda *nic: 46, lambda host, port: PORTS[0] if host == "h1" else port)
    assert verdict == [("rail-not-confirmed", "h1")] * 3 and [one.confirmed for one in results] == [True] + [False] * 3
