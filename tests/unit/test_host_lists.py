import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raybootstrap.core.findings import UsageFailure
from raybootstrap.sources.load import load_inventory
from raybootstrap.sources.schema import json_schema
from tests.bed.machine import CHECKOUT

SAMPLES = CHECKOUT / "tests/unit/host_lists"
EXPECTED = {
    "ansible.ini": [
        ("login", "login", "admin", None, None),
        *((f"gpu0{n}", f"gpu0{n}", "ubuntu", None, "me@bastion:2200") for n in (1, 2)),
        ("big", "10.0.0.9", "root", 2222, "me@bastion:2200"),
        ("spare", "spare", "ops", 8, None),
    ],
    "deepspeed.hostfile": [("worker-1", "worker-1", None, None, None), ("worker-2", "worker-2", None, None, None)],
    "openmpi.hostfile": [("a", "a", None, None, None), ("b", "b", "me", None, None), ("c", "c", "you", 2222, None)],
    "plain.txt": [
        *((name, name, None, None, None) for name in ("gpu01", "gpu02", "010", "fd00::5")),
        ("10.0.0.7", "10.0.0.7", "me", 2222, None),
    ],
    "ray.yaml": [
        ("10.0.0.1", "203.0.113.1", "ubuntu", None, None),
        *((name, name, "ubuntu", None, None) for name in ("10.0.0.2", "10.0.0.3")),
    ],
}
EXPECTED["ansible.yaml"] = EXPECTED["ansible.ini"]
reusing_files = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])


def described(inventory):
    return [(host.name, host.hostname, host.user, host.port, host.jump) for host in inventory.hosts]


@pytest.mark.parametrize("sample", EXPECTED)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", " \t\r\n\r\n"), ("utf-16", "\r\n")])
def test_each_format_is_known_by_its_content_however_it_was_saved(load, sample, encoding, line_end):
    content = (SAMPLES / sample).read_text().replace("\n", line_end).encode(encoding)
    assert described(load(content, "hosts")) == EXPECTED[sample]


@pytest.mark.parametrize("sample", ["ansible.ini", "ansible.yaml"])
def test_a_group_is_a_cluster_of_its_own(sample):
    inventory = load_inventory(SAMPLES / sample, "training")
    assert (inventory.name, described(inventory)) == ("ansible-training", EXPECTED[sample][1:4])
    with pytest.raises(UsageFailure) as caught:
        load_inventory(SAMPLES / sample, "traning")
    assert caught.value.findings[0].remedy == "Did you mean `training`?"


@pytest.mark.parametrize("sample", ["ansible.yaml", "ray.yaml"])
def test_a_file_pasted_from_a_web_page(load, sample):
    text = (SAMPLES / sample).read_text().replace("default", "Café 1").replace("  ", "\xa0 ").replace(": ", ":\xa0")
    assert described(load(f"```yaml\n{text}```\n")) == EXPECTED[sample]


def test_ansibles_variable_folders(load, tmp_path):
    for name, text in {"group_vars/all.yml": "ansible_user: me", "host_vars/b/ssh.yml": "ansible_port: 22"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert [(host.user, host.port) for host in load("[g]\na\nb").hosts] == [("me", None), ("me", 22)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\ngpu01:8\n", "2: in 'gpu01:8', 8 could be a slot count or an SSH port"),
        ("a slots=8\n\nA slots=8", "3: A is listed twice; the first is on line 1"),
        ("10.0.0.1 gpu01", "1: 'gpu01' after '10.0.0.1' is not understood"),
        ("a slots=many", "is not a count"),
        ("-oProxyCommand=id", "is not a host name"),
        ("[g]\n-oProxyCommand=id", "is not a host name"),
        ("[g]\na ansible_host='$(touch pwned)'", "is not a host name"),
        ("[g]\na ansible_user='`touch pwned`'", "is not a user name"),
        ("[g]\na ansible_ssh_common_args='-o ProxyCommand=\"touch pwned\"'", "never run"),
        ("[g]\na ansible_ssh_common_args='-J $(touch${IFS}pwned)'", "is not a jump host"),
        ("[g]\na ansible_user='{{ who }}'", "2: `ansible_user` of a is a Jinja template"),
        ("[g]\na ANSIBLE_USER=me", "Write `ansible_user`"),
        ("[g]\na:2201\na:2202", "3: a is listed twice with different settings"),
        ("[g]\na\n[p:children]\nh", "4: there is no group 'h'"),
        ("[g:children]\nh\n[h:children]\ng", "contain each other"),
        ("all:\n  hosts:\n    - a", "Ansible wants `name:` lines"),
        ("provider: {type: aws, region: us-east-1}", "use `ec2:`"),
        ("provider: {type: local, head_ip: a}\ndocker: {image: ray}", "2: docker: raybootstrap starts no containers"),
        ("hosts: [a]\nec2: {ids: [i-1]}", "`hosts` already says"),
        ("ec2: {region: us-east-1}", "every instance in the region"),
        ("".join(f"n{n}\n" for n in range(20_000)), "more than 16,384 hosts"),
        ("n\n" * 100_000, "100,000 lines, for at most 16,384 hosts"),
        ("[g]\nn[1:9000]\nm[1:9000]", "more than 16,384 hosts"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_unclear_or_unsafe_is_refused_with_the_cause(mistakes, text, words):
    assert words in mistakes(text)[0]


names = st.from_regex(r"[a-z0-9][a-z0-9.-]{0,8}", fullmatch=True) | st.sampled_from(["no", "on", "1.10", "010", "1e3"])
logins = st.tuples(st.none() | st.sampled_from(["me", "no", "007"]), st.none() | st.integers(1024, 65535))


@reusing_files
@given(st.dictionaries(names.filter(lambda name: name != "null"), logins, min_size=1, max_size=5))
def test_all_formats_agree(load, hosts):
    def lines(template, user, port):
        return "".join(
            template.format(name, user.format(login[0]) if login[0] else "", port.format(login[1]) if login[1] else "")
            for name, login in hosts.items()
        )

    texts = [
        lines("{1}{0}{2}\n", "{}@", ":{}"),
        lines("{} slots=8{}{}\n", " username={}", " port={}"),
        "[g]\n" + lines("{}{}{}\n", " ansible_user={}", " ansible_port={}"),
        "g:\n hosts:\n" + lines("  {}:\n{}{}", "   ansible_user: {}\n", "   ansible_port: {}\n"),
        "hosts:\n" + lines("- host: {}\n{}{}", "  user: {}\n", "  port: {}\n"),
    ]
    for text in texts:
        assert described(load(text)) == [(name, name, *login, None) for name, login in hosts.items()]


@reusing_files
@given(
    st.sampled_from(sorted(EXPECTED)),
    st.integers(0, 400),
    st.integers(0, 30),
    st.text("[]{}:=@-,'\"*&\n \t#a1é", max_size=4),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(load, sample, start, length, filler):
    text = (SAMPLES / sample).read_text()
    try:
        inventory = load(text[:start] + filler + text[start + length :])
    except UsageFailure as refusal:
        assert all(finding.message and finding.remedy for finding in refusal.findings)
    else:
        assert all(re.fullmatch(r"[\w:][\w.:-]*", host.hostname) for host in inventory.hosts)


def test_init_writes_a_short_inventory_and_never_overwrites(cli, tmp_path):
    assert cli("init", "gpu[01-04]", "me@big")[0] == 0
    text = (tmp_path / "inventory.yaml").read_text()
    assert load_inventory(tmp_path / "inventory.yaml").names == ["gpu01", "gpu02", "gpu03", "gpu04", "big"]
    assert "- gpu[01-04]" in text and len(text.splitlines()) < 16

    cli("init", "gpu01", "-o", "again.yaml"), (tmp_path / "again.yaml").rename(tmp_path / "first.yaml")
    cli("init", "gpu01", "-o", "again.yaml")
    assert load_inventory(tmp_path / "again.yaml").name != load_inventory(tmp_path / "first.yaml").name

    status, _, err = cli("init", "other")
    assert status == 2 and "exists" in err and (tmp_path / "inventory.yaml").read_text() == text
    assert cli("init", "missing.ini", "-o", "new.yaml")[0] == 2 and not (tmp_path / "new.yaml").exists()


@pytest.mark.parametrize(
    "source", [*(SAMPLES / name for name in EXPECTED), CHECKOUT / "inventories/on-prem.yaml"], ids=str
)
def test_init_from_a_file_loses_nothing(cli, tmp_path, source):
    assert cli("init", source)[0] == 0
    written, given = (
        load_inventory(path).model_dump(exclude={"origin"}) for path in (tmp_path / "inventory.yaml", source)
    )
    assert written | {"name": ""} == given | {"name": ""}
    assert (written["name"] == given["name"]) == ("name:" in source.read_text())


def test_the_published_schema_is_current_and_tells_good_from_bad():
    schema = json.loads((CHECKOUT / "docs/inventory.schema.json").read_text())
    assert schema == json_schema(), "Run: raybootstrap schema > docs/inventory.schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    good = [file.read_text() for file in (CHECKOUT / "inventories").glob("*.yaml")]
    for text in [*good, "hosts: a\nssh: {port: '22'}\nsetup: [a, b]\nray: {object_store_memory: 2GB}"]:
        validator.validate(yaml.safe_load(text))
    for text in ("hosts: [a]\nnetwrok: x", "hosts: [{hots: a}]", "hosts: [a]\nssh: {port: 0}", "name: a"):
        assert not validator.is_valid(yaml.safe_load(text))
