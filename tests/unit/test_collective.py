import importlib.util
import json
import subprocess
import sys

import pytest

from raybootstrap.core.nccl import messages, nccl_log
from raybootstrap.core.nccl_test import symptoms
from raybootstrap.core.nccl_test.transcript import Transcript, measurement
from raybootstrap.core.nccl_test.trial import GpuSlot, RankOutput
from raybootstrap.model.plan import Member
from raybootstrap.onhost.collective import MARK, nccl_news

MEMBERS = [Member(name=name, interface="ens5", address="", subnet="", gpus=()) for name in ("a", "b")]
BOOTSTRAP = "a:1:1 [0] NCCL INFO Bootstrap: Using {}:10.0.0.1<0>"
TIMEOUT = (0, "lines", "Timeout (0:05:00)!")


def said(rank, event, **details):
    return rank, "lines", MARK + json.dumps({"event": event, **details})


def judge(lines, backend="nccl", members=MEMBERS, env=None):
    outputs = [
        RankOutput(**{key: [text for *at, text in lines if at == [rank, key]] for key in ("lines", "nccl_lines")})
        for rank in (0, 1)
    ]
    return symptoms.judge(backend, members, Transcript([GpuSlot("a", 0), GpuSlot("b", 0)], outputs), env or {})


def healthy(second_nic="ens5"):
    logs = [(rank, "nccl_lines", BOOTSTRAP.format(nic)) for rank, nic in enumerate(("ens5", second_nic))]
    return [said(0, "done"), said(1, "done"), *logs]


def test_nccl_is_verified_only_by_nccl_on_every_rank_and_the_planned_nic():
    assert judge(healthy()).nccl_verified and not judge(healthy()).findings
    assert not judge(healthy(), "gloo").nccl_verified
    assert not judge(healthy()[1:]).nccl_verified
    astray = judge(healthy("docker0"))
    assert not astray.nccl_verified
    assert [(one.code, one.hosts) for one in astray.findings] == [("nccl-wrong-interface", ("b",))]


def test_sockets_beside_a_working_fabric_fail_unless_rdma_was_turned_off():
    def via(transport):
        return healthy() + [
            (rank, "nccl_lines", f"Channel 00/0 : 0[0] -> 1[0] [send] via {transport}/0") for rank in (0, 1)
        ]

    with_fabric = [member.model_copy(update={"fabric": "InfiniBand"}) for member in MEMBERS]
    on_tcp = judge(via("NET/Socket"), members=with_fabric)
    assert not on_tcp.nccl_verified and [(one.code, one.hosts) for one in on_tcp.findings] == [
        ("nccl-on-sockets", ("a", "b"))
    ]
    assert judge(via("NET/IB"), members=with_fabric).nccl_verified
    assert judge(via("NET/Socket"), members=with_fabric, env={"NCCL_IB_DISABLE": "1"}).nccl_verified
    assert judge(via("NET/Socket"), members=[with_fabric[0], MEMBERS[1]]).nccl_verified


def test_when_all_ranks_wait_in_one_place_no_host_is_blamed():
    lines = [said(rank, "phase", phase=phase) for rank in (0, 1) for phase in ("import", "initialisation")]
    [finding] = judge([*lines, TIMEOUT]).findings
    assert (finding.code, finding.hosts) == ("collective-timeout", ()) and "initialisation" in finding.message


def test_the_rank_that_the_rest_wait_for_is_blamed_whoever_runs_out_first():
    lines = [
        said(0, "phase", phase="import"),
        said(1, "phase", phase="import"),
        said(0, "phase", phase="initialisation"),
    ]
    [finding] = judge([*lines, TIMEOUT]).findings
    assert finding.hosts == ("b",) and "rank 1 still in import" in finding.message


@pytest.mark.parametrize(
    ("name", "ranks", "busbw"),
    [("all_reduce", 8, 3.5), ("all_gather", 8, 1.75), ("broadcast", 8, 2), ("all_reduce", 1, 0), ("broadcast", 1, 2)],
)
def test_bandwidth_formulas(name, ranks, busbw):
    result = measurement(name, 10**9, 0.5, ranks)
    assert (result.algbw, result.busbw) == (2, busbw)


def test_reading_nccls_log():
    used = nccl_log.read(
        [
            "h:1:1 [0] NCCL INFO Bootstrap : Using eth0:10.0.0.1<0>",
            "h:1:1 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0> [1]eth1:10.0.1.1<0>",
            "h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/0(1)/GDRDMA/Shared",
            "h:1:1 [0] NCCL INFO Channel 00/0 : 8[0] -> 0[0] [receive] via NET/Socket/0",
            "h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer",
            "h:1:1 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
            "h:1:1 [0] misc/socket.cc:50 NCCL WARN Connection closed by remote peer",
        ]
    )
    assert used.interfaces == ("eth0", "eth1")
    assert used.transports == ("NET/AWS Libfabric/GDRDMA", "NET/Socket", "P2P", "SHM")
    assert used.warnings == ("Connection closed by remote peer",)


def test_the_tests_own_log_settings_make_the_real_nccl_name_its_interface(tmp_path):
    [folder] = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    script = (
        "import ctypes; from raybootstrap.onhost import collective as c; c.log_nccl_to('log');"
        f"ctypes.CDLL('{folder}/lib/libnccl.so.2').ncclGetUniqueId(ctypes.create_string_buffer(128));"
    )
    subprocess.run([sys.executable, "-c", script], env={"NCCL_SOCKET_IFNAME": "=lo"}, cwd=tmp_path, check=True)
    assert nccl_log.read(nccl_news((tmp_path / "log").read_text())).interfaces == ("lo",)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bootstrap.cc:77 NCCL WARN Bootstrap : no socket interface found", "matches no NIC"),
        ("NCCL WARN Multiple Ranks are using the same GPU/Partition", "share one GPU"),
        ("NCCL WARN socketPollConnect: connect to 10.0.0.2<4000> returned No route to host", "can't connect"),
        ("NET/IB : Got completion from peer 10.0.0.2<4000> with status=12", "RDMA peer"),
        ("Connection closed by remote peer\nCall to ibv_reg_mr failed", "locked"),
        ("Gloo connectFullMesh failed with Connection refused remote=[127.0.1.1]:5", "loopback"),
        ("[enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 1024 vs 8", "disagree"),
    ],
)
def test_messages_are_translated(line, cause):
    assert cause in messages.translate([line]).cause and not messages.translate(["ZeroDivisionError"])


def test_nccls_warning_explains_a_time_out():
    [finding] = judge([TIMEOUT, (1, "nccl_lines", "b:1:1 [0] ib.cc:9 NCCL WARN Call to ibv_modify_qp failed")]).findings
    assert "GID index is wrong" in finding.message and "NCCL_IB_GID_INDEX" in finding.remedy
