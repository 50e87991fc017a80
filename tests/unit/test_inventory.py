import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybootstrap.core import host_ranges
from raybootstrap.core.findings import UsageFailure
from raybootstrap.sources import wheelhouse

FULL = """\
name: big
hosts:
  - gpu[01-02]
  - host: 10.0.0.5
    user: ubuntu
    gpus: 4
    env: {NCCL_IB_TC: 106}
head: gpu02
ssh: {user: me, port: "2222", key: keys/id, jump: bastion}
setup: [module load cuda, conda activate train]
gpus: 8
network: 10.78.0.7/24
env: {NCCL_IB_TC: 160, A: no, B: 010, C: 1.10}
ray: {port: 6400, object_store_memory: 2GB, args: [--labels=a=b]}
"""


def test_hosts_get_the_shared_settings_and_their_own(load, tmp_path):
    inventory = load(FULL)
    first, _, last = inventory.hosts
    assert (inventory.name, inventory.names, inventory.head) == ("big", ["gpu01", "gpu02", "10.0.0.5"], "gpu02")
    assert (first.user, first.port, first.key, first.jump) == ("me", 2222, str(tmp_path / "keys/id"), "bastion")
    assert first.setup == "module load cuda\nconda activate train"
    assert first.env == {"NCCL_IB_TC": "160", "A": "no", "B": "010", "C": "1.10"}
    assert (last.user, last.gpus, last.env["NCCL_IB_TC"], last.env["A"]) == ("ubuntu", 4, "106", "no")
    assert (str(inventory.networks[0]), inventory.ray.object_store_memory) == ("10.78.0.0/24", 2_000_000_000)


def test_defaults(load):
    inventory = load("hosts: [b, a]\nssh:\nenv:\n", "my lab.yml")
    assert (inventory.name, inventory.head, inventory.hosts[0].user) == ("my-lab", "b", None)


def test_localhost_is_local_only_without_ssh_settings(load):
    assert load("hosts: [localhost]").hosts[0].is_local
    assert not load("hosts: [localhost]\nssh: {port: 2222}").hosts[0].is_local


def test_all_mistakes_come_at_once_with_line_key_and_remedy(mistakes):
    text = """\
hosts:
  - gpu[04-01]
  - gpu01
  - host: gpu02
    usr: me
  - gpu01
head: gpu1
user: me
ssh: {port: many}
netwrok: 10.0.0.0/8
gpus: -1
env: [A=1]
gpus: -1
"""
    assert mistakes(text) == [
        "2: hosts[0]: the range [04-01] runs backwards. Put the lower bound first.",
        "5: hosts[2].usr: there is no such key. Did you mean `user`?",
        "6: hosts[3]: gpu01 is listed twice; the first is on line 3. List each host once.",
        "7: head: 'gpu1' is not among the hosts. Did you mean `gpu01`?",
        "8: user: there is no such key. Move it under `ssh:`.",
        "9: ssh.port: expected a whole number, found 'many'. Write digits only.",
        "10: netwrok: there is no such key. Did you mean `network`?",
        "12: env: expected `key: value` lines, found a list. Indent them under this key.",
        "13: `gpus` is given twice; the first is on line 11. Keep one of them.",
        "13: gpus: '-1' is not allowed. It must be greater than or equal to 0.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no hosts are listed"),
        ("hosts: []", "no hosts are listed"),
        ("hosts:\n\t- a", "2: this is not valid YAML"),
        ("hosts: [a]\nnetwork: ens5", "a NIC goes in `interface`"),
        ("hosts: [a]\nenv: {A B: 1}", "env.A B: 'A B' is not a variable's name"),
        ("hosts: [a]\nenv: {A: }", "env.A: expected a single value, found nothing"),
        ("hosts: [a]\nignore: [mtu-mismach]", "Did you mean `mtu-mismatch`?"),
        ("hosts: [a]\nignore: ray-missing", "not a finding that can be ignored"),
        ("hosts: [a]\nname: ../x", "not a usable name"),
        ("hosts: [{user: me}]", "hosts[0].host: this key is missing"),
        ("hosts: ['gpu01:8']", "8 could be a slot count or an SSH port"),
        ("hosts: ['-oProxyCommand=id']", "is not a host name"),
        ("hosts: ['$(id)']", "is not a host name"),
        ("hosts: [a]\nssh: {user: -oX, jump: -oY}", "is not a user name"),
        ("hosts: [a]\nssh: {jump: '-oProxyCommand=id'}", "is not a jump host"),
        ("hosts: [{host: 'me@a', user: you}]", "both me and you"),
        ("hosts: [a]\n---\nhosts: [b]", "a second document"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
        ("hosts: [a]\nenv: {WORD: café}".encode("cp1252"), "Save it as UTF-8"),
        ("hosts: [a]\nenv: {WORD: 'a #é'}".encode("cp1252"), "Save it as UTF-8"),
        ("hosts: [a]".encode("utf-16")[:-1], "cut short"),
    ],
)
def test_a_mistake_names_its_cause(mistakes, text, words):
    assert words in mistakes(text)[0]


def test_addresses(load):
    hosts = load("hosts: [me@a:2222, b:2201, b:2202, '::1', me@[fd00::2]:22, gpu[1-2], 010, no]").hosts
    assert [(host.name, host.hostname, host.user, host.port) for host in hosts] == [
        ("a", "a", "me", 2222),
        ("b:2201", "b", None, 2201),
        ("b:2202", "b", None, 2202),
        ("::1", "::1", None, None),
        ("fd00::2", "fd00::2", "me", 22),
        *((name, name, None, None) for name in ("gpu1", "gpu2", "010", "no")),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "  \n\n"])
def test_files_as_people_save_them(load, encoding, line_end):
    assert load(("# café\n" + FULL).replace("\n", line_end).encode(encoding)) == load(FULL)


def test_anchors_and_merges(load):
    hosts = load("hosts:\n- &base {host: a, user: me}\n- {<<: *base, host: b}").hosts
    assert [(host.name, host.user) for host in hosts] == [("a", "me"), ("b", "me")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hosts: ['n[0-999999999999]']", "more than 16,384 hosts"),
        ("hosts: ['a[1-200]b[1-200]']", "more than 16,384 hosts"),
        ("hosts: ['a[1-9000]', 'b[1-9000]']", "more than 16,384 hosts"),
        ("#" * 10_000_001, "over 10 MB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)), "too many"),
        ("hosts: " + "[" * 50 + "]" * 50, "too deeply"),
    ],
    ids=range(6),
)
def test_what_is_too_large_is_refused(mistakes, text, words):
    assert words in mistakes(text)[0]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("gpu[08-10,12]", "gpu08 gpu09 gpu10 gpu12"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("w[01:05:2]", "w01 w03 w05"),
        ("db-[a:c]", "db-a db-b db-c"),
        ("n[:1]", "n0 n1"),
    ],
)
def test_ranges(pattern, names):
    assert host_ranges.expand(pattern) == names.split()


@given(st.lists(st.from_regex(r"(gpu|n-|10\.0\.0\.)[0-9]{0,3}(-ib)?", fullmatch=True), unique=True, min_size=1))
def test_folding_loses_nothing(names):
    folded = host_ranges.fold(names)
    assert [name for word in host_ranges.split_list(folded) for name in host_ranges.expand(word)] == names


@pytest.mark.parametrize(
    ("text", "problem", "remedy"),
    [
        ("hosts: [café]", "'café' is not a host name.", "Use letters, digits and . _ - and no leading dash."),
        ("[g]\ncafé", "'café' is not a host name.", "Use letters, digits and . _ - and no leading dash."),
        ("hosts: [a]\nname: café", "'café' is not a usable name.", "Use up to 63 letters, digits and . _ -"),
        ("hosts: [a]\nssh: {user: Dr. No}", "'Dr. No' is not a user name.", "Use letters, digits and . _ - @"),
        ("hosts: [a]\nenv: {é: 1}", "'é' is not a variable's name.", "Use letters, digits and _"),
    ],
)
def test_a_remedy_stays_whole_whatever_full_stops_it_holds(load, text, problem, remedy):
    with pytest.raises(UsageFailure) as caught:
        load(text)
    [finding] = caught.value.findings
    assert finding.message.endswith(problem) and finding.remedy == remedy


def test_a_wheel_that_is_built_again_under_its_name_is_another_runtime(load, tmp_path):
    (wheel := tmp_path / "wheels/mine-1.0-py3-none-any.whl").parent.mkdir()

    def spec(code):
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(zipfile.ZipInfo("mine.py"), code)
        return wheelhouse.spec_of(load("hosts: [a]\nruntime: {wheelhouse: wheels}").runtime)

    assert spec("x = 1") == spec("x = 1") != spec("x = 2")
