"""One host among four has one fault: it alone is blamed, with that code alone."""

import itertools

import pytest

from raybootstrap.core.routes import Dial, Route, blame
from raybootstrap.model.facts import Folder, Limits, Logind
from raybootstrap.planning.candidates import Candidate, Endpoint, Site
from tests.unit.clusters import PYTHON, blamed, eight_gpus, facts, nccl_saying, nic, plan_of


def logind(*lines, lingers=False):
    return Logind(user="me", uid=1000, lingers=lingers, lines=lines)


def disk(path, free):
    return Folder(path=path, filesystem="ext4", free_bytes=free)


def cluster(odd):
    return [facts(number, **{"gpu_report": eight_gpus(), **(odd if number == 3 else {})}) for number in (1, 2, 3, 4)]


FAULTS = [
    ("warning", "driver-version-mismatch", {"gpu_report": eight_gpus(driver="580.126.09")}),
    ("warning", "gpu-count-mismatch", {"gpu_report": eight_gpus(7)}),
    ("warning", "driver-too-old", {"gpu_report": eight_gpus(name="NVIDIA A100", driver="550.144.03")}),
    ("error", "fabric-manager-down", {"gpu_report": eight_gpus(fabric="0, Completed, Success\n1, In Progress, N/A")}),
    ("error", "fabric-manager-down", {"gpu_report": eight_gpus(fabric="0, N/A, N/A", fabric_manager_runs=False)}),
    ("error", "gpu-prohibited", {"gpu_report": eight_gpus(health="0, Default, 0\n5, Prohibited, [N/A]")}),
    ("warning", "gpu-memory-errors", {"gpu_report": eight_gpus(health="0, Default, 2")}),
    ("warning", "gpus-in-use", {"gpu_report": eight_gpus(apps="GPU-2, 77, python")}),
    (
        "warning",
        "gpu-mig-enabled",
        {"gpu_report": eight_gpus(gpus=eight_gpus().gpus.stdout.replace("Disabled", "Enabled", 1))},
    ),
    ("warning", "limit-too-low", {"limits": Limits(open_files=4096)}),
    ("warning", "limit-too-low", {"limits": Limits(processes=1024)}),
    ("warning", "shm-too-small", {"shared_memory": disk("/dev/shm", 64 << 20)}),
    ("warning", "disk-nearly-full", {"temp_folders": [disk("/tmp", 100 << 20)]}),
    ("warning", "disk-nearly-full", {"home": disk("/home/me", 0)}),
    ("warning", "logout-removes-shm", {"logind": logind("#KillUserProcesses=no", "#RemoveIPC=yes")}),
    (
        "warning",
        "logout-kills-work",
        {"logind": logind("#KillUserProcesses=no", "KillUserProcesses=yes", lingers=True)},
    ),
    ("warning", "nccl-settings-differ", {"nccl_files": {"/etc/nccl.conf": "NCCL_PROTO=simple"}}),
    ("warning", "link-speed-mismatch", {"nics": [nic("ens5", "10.78.0.3/24", 25_000)]}),
]
HARMLESS = [
    {
        "gpu_report": eight_gpus(
            2, name="NVIDIA L40S", driver="595.80", fabric="0, N/A, N/A", health="0, Exclusive_Process, [N/A]"
        )
    },
    {
        "gpu_report": {},
        "nics": [nic("eth0", "10.78.0.3/24", 10_000)],
        "pythons": [PYTHON.model_copy(update={"torch": None})],
    },
    {"nics": [nic("ens5", "10.78.0.3/24")]},
    {"limits": Limits(open_files=524288, locked_bytes=8 << 20)},
    {"temp_folders": [disk("/tmp", 100 << 20), disk("/var/tmp", 1 << 40)]},
    {"logind": logind("#RemoveIPC=no")},
    {"logind": logind("#RemoveIPC=yes", "RemoveIPC=no")},
    {"logind": logind(lingers=True)},
    {"env": {"NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}},
]


@pytest.mark.parametrize(("severity", "code", "odd"), FAULTS, ids=[code for _, code, _ in FAULTS])
def test_a_fault(severity, code, odd):
    result = plan_of(cluster(odd))
    [finding] = result.findings
    assert (finding.severity, finding.code, finding.hosts) == (severity, code, ("gpu03",)) and finding.remedy
    assert bool(result.plan) == (severity != "error")
    ignored = plan_of(cluster(odd), ignore=(code,))
    assert ignored.plan and [one.severity for one in ignored.findings] == ["info"]


@pytest.mark.parametrize("odd", HARMLESS)
def test_no_crying_wolf(odd):
    assert plan_of(cluster(odd)).findings == ()


def test_nccls_own_answers():
    assert blamed(plan_of(cluster({}), nccl=nccl_saying(22703, 22703, 22705, 22703))) == {
        "nccl-version-mismatch": ["gpu03"]
    }
    assert blamed(plan_of(cluster({}), nccl=nccl_saying(22703, nic="docker0"))) == {"nccl-wrong-interface": ["gpu01"]}
    assert plan_of(cluster({}), nccl=nccl_saying(2708)).nccl_versions == {"gpu01": "2.7.8"}


@pytest.mark.parametrize("odd", ["gpu01", "gpu03"])
def test_the_odd_clock_is_named_even_if_it_is_the_heads(odd):
    assert blamed(plan_of(cluster({}), clocks={odd: -90, "gpu02": 1})) == {"clock-skew": [odd]}


@pytest.mark.parametrize(
    ("hosts", "fails", "guilty"),
    [
        ("abcd", lambda source, target: target == "c", "c"),
        ("abcd", lambda source, target: source == "a", "a"),
        ("abcd", lambda source, target: {source, target} == {"a", "d"}, "ad"),
        ("abcd", lambda source, target: (source, target) == ("b", "c"), "bc"),
        ("abcde", lambda source, target: "b" in (source, target) or {source, target} == {"d", "e"}, "bde"),
        ("abcd", lambda source, target: True, "abcd"),
        ("ab", lambda source, target: target == "b", "b"),
        ("ab", lambda source, target: True, "ab"),
    ],
)
def test_a_bad_host_is_blamed_alone_and_a_bad_pair_as_a_pair(hosts, fails, guilty):
    tried = [Route(source, target, "") for source in hosts for target in hosts if source != target]
    failed = [route for route in tried if fails(*route[:2])]
    assert "".join(blame(failed, tried, dict.fromkeys(failed, Dial("dropped")))) == guilty


def test_beyond_256_hosts_the_sample_is_small_connected_and_two_way():
    names = [f"n{number}" for number in range(1024)]
    routes = Site.mesh(Candidate({name: Endpoint(None, name, "") for name in names}))
    pairs = {route[:2] for route in routes}
    assert len(pairs) == 16 * 1024 and all(pair[::-1] in pairs for pair in pairs)
    assert all(pair in pairs for pair in itertools.pairwise(names))
