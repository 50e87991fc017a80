"""push, fetch, the working directory, a job's own packages, and clean."""

import io
import json
import os
import zipfile

import pexpect
import pytest

from tests.bed.machine import HOME
from tests.bed.site import CONTROL_ENV, blame, printed
from tests.unit.test_transfer import read

MEGABYTES = os.urandom(1 << 20)


def bytes_from_control(lab):
    return int(lab.control.sh("cat /sys/class/net/wlan0/statistics/tx_bytes"))


def wheel(lab, name, version, *needs):
    packed, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(f"{name}/__init__.py", f"__version__ = {version!r}\ndef main(): print('tool', __version__)\n")
        archive.writestr(f"{name}.pth", f"import os; os.environ['PTH_{name}'] = 'ran'\n")
        lines = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
            *(f"Requires-Dist: {one}" for one in needs),
        ]
        archive.writestr(f"{info}/METADATA", "\n".join(lines))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name}-tool = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")
    path = lab.control.write(file := f"wheels/{name}-{version}-py3-none-any.whl", "")
    (lab.control.home / file).write_bytes(packed.getvalue())
    return path


def test_push_crosses_the_link_once_and_sends_nothing_twice(lab):
    folder = lab.project({"deep/a b": "a", "run.sh": "#!/bin/sh", "large": ""})
    (source := lab.control.home / os.path.basename(folder)).joinpath("large").write_bytes(MEGABYTES * 40)
    before = bytes_from_control(lab)
    report = lab.json("push", folder, "data/set")
    assert 40 << 20 < bytes_from_control(lab) - before < 50 << 20 and len(report["hosts"]) == 4
    assert all(read(host.home / "data/set") == read(source) for host in lab.hosts)
    assert os.access(lab.hosts[3].home / "data/set/run.sh", os.X_OK)

    (lab.hosts[2].home / "data/set/deep/a b").write_text("b")
    assert blame(lab.json("push", folder, "data/set", expect=1)) == {"push-mixes-versions": ["gpu03"]}
    assert (lab.hosts[2].home / "data/set/deep/a b").read_text() == "b"
    again = lab.json("push", folder, "data/set", "--yes")
    assert [host["moved"] for host in again["hosts"]] == [0, 0, 1, 0]
    assert blame(again) == {"push-mixes-versions": ["gpu03"]}
    assert [host["moved"] for host in lab.json("push", f"{folder}/run.sh", "/opt/shared")["hosts"]] == [9, 0, 0, 0]
    assert not list(lab.shared.glob(".raybootstrap-*")) and (lab.shared / "run.sh").exists()

    for host in lab.hosts:
        host.sh("mkdir /opt/small; mount -t tmpfs -o size=1m,mode=777 small /opt/small")
    full = lab.json("push", folder, "/opt/small/", expect=1)
    assert blame(full) == {"no-room": ["gpu01", "gpu02", "gpu03", "gpu04"]} and not lab.hosts[0].sh("ls -A /opt/small")


def test_a_push_that_the_head_may_not_write_names_it_and_calls_no_host_copied(lab):
    folder = lab.project({"deep/file": "a"})
    for host in lab.hosts:
        host.sh("mkdir -m 777 /opt/closed /opt/closed-below")
    lab.hosts[0].sh("chmod 755 /opt/closed; mkdir -m 755 /opt/closed-below/deep")

    shown = lab.cli("push", folder, "/opt/closed", expect=1).stderr
    assert "gpu01: Nothing was sent. Permission denied: /opt/closed.\n" in shown and "copied" not in shown
    done = lab.cli("push", folder, "/opt/closed-below", expect=1)
    assert "gpu01: It could not write these" in done.stderr and "deep/file: Permission denied" in done.stderr
    assert done.stderr.count(": not copied") == 3 and done.stdout.strip() == "No file arrived."


def test_a_slow_transfer_has_a_bar_on_a_terminal(lab):
    lab.control.sh(f"head -c 3000000 /dev/urandom > {HOME}/slow")
    lab.control.sh("tc qdisc add dev wlan0 root tbf rate 20mbit burst 64kb latency 100ms")
    try:
        words = lab.control.command(["raybootstrap", "push", "slow", "slow"], env=CONTROL_ENV | {"TERM": "xterm"})
        shown = pexpect.spawn(words[0], words[1:], encoding="utf-8", timeout=120).read()
    finally:
        lab.control.sh("tc qdisc del dev wlan0 root")
    assert "━" in shown and "of 2.86 MiB" in shown and "slow is on gpu[01-04]: 1 file" in shown


def test_the_working_directory_sends_only_what_changed_and_each_job_keeps_its_own(lab):
    folder = lab.project({"job.sh": "cat note; ls; echo spoilt > note", "note": "first", "old": "", "data": ""})
    (source := lab.control.home / os.path.basename(folder)).joinpath("data").write_bytes(MEGABYTES * 120)
    first = lab.json("submit", "--launcher=node", "--hosts=gpu02", "--", "sh", "job.sh", cwd=folder)["job"]
    (source / "note").write_text("again")
    (source / "old").unlink()
    before = bytes_from_control(lab)
    output = lab.cli("submit", "--launcher=node", "--hosts=gpu02,gpu03", "--", "sh", "job.sh", cwd=folder).stdout
    assert bytes_from_control(lab) - before < 5 << 20
    assert output.count("againdata") == 2 and "old" not in output
    assert "firstdata" in lab.cli("resubmit", first).stdout


def test_fetch_of_odd_outputs_gets_all_or_says_what_it_left(lab):
    script = """
        import os
        os.makedirs("out/step")
        open("out/step/" + "n" * 252, "w").write(os.environ["NODE_RANK"])
        os.symlink("step", "out/latest")
        os.symlink("/usr", "out/data")
        os.mkdir("out/both") if os.environ["NODE_RANK"] == "1" else None
        open("out/both/f" if os.path.isdir("out/both") else "out/both", "w").write("x")
    """
    job = json.loads(lab.submit(script, "--json", "--launcher=node", "--hosts=gpu02,gpu03").stdout)["job"]
    report = lab.json("fetch", job, "out", "--to", "odd", cwd=HOME)
    got = read(lab.control.home / "odd/out")
    assert sorted(got.pop("step").values()) == [b"0", b"1"]
    assert got == {"latest": "step", "both": b"x", "both.gpu03": {"f": b"x"}}
    assert blame(report) == {"files-left-out": ["gpu02", "gpu03"]} and "out/data" in str(report["findings"])


def test_outputs_are_where_the_next_job_runs_and_stay_until_they_are_fetched(lab):
    folder = lab.project({"results.json": "shipped", "job.sh": "[ $NODE_RANK = 0 ] || echo new > results.json"})
    first = lab.json("submit", "--launcher=node", "--hosts=gpu04,gpu03", "--", "sh", "job.sh", cwd=folder)["details"]
    job, work = first["id"], first["folders"]["gpu03"]
    writes = ["--", "sh", "-c", "echo $NODE_RANK > shard$NODE_RANK"]
    inside = lab.json("submit", "--launcher=node", f"--cwd={work}", *writes)["details"]
    after = lab.json("submit", "--launcher=node", "--nodes=1", "--cwd=.", f"--after={job}", "--", "true")["details"]
    assert (inside["hosts"], after["hosts"]) == (["gpu04", "gpu03"], ["gpu04"])

    listed = {file["name"]: (file["host"], file["origin"]) for file in lab.json("fetch", job, "--list")["files"]}
    assert listed["results.json"] == ("gpu03", "written") and listed["job.sh"] == ("gpu04", "shipped")
    assert "shard1" in lab.cli("fetch", job, "--list").stdout
    lab.cli("fetch", job, "shard*", "--to=kept", cwd=HOME)
    assert f"{job} has unfetched outputs, like results.json" in str(lab.json("clean", "--older-than=0")["findings"])
    lab.cli("fetch", job, "*.json", "--to=kept", cwd=HOME)
    assert read(lab.control.home / "kept") == {"shard0": b"0\n", "shard1": b"1\n", "results.json": b"new\n"}
    assert job not in str(lab.json("clean", "--older-than=0")["findings"])


@pytest.mark.long
def test_a_jobs_own_packages_reach_ranks_and_actors_and_no_other_job(lab):
    own, newer = wheel(lab, "own", "1.0", "torch", "numpy", "helper"), wheel(lab, "tqdm", "99.0")
    wheel(lab, "helper", "2.0")
    file = lab.control.write("needs.txt", f"\ufeff# mine\r\n--find-links {HOME}/wheels\r\n{own}\r\n")
    driver = """
        import ray, subprocess
        @ray.remote(resources={"node:10.78.0.3": 0.01})
        def there():
            import helper, os, tqdm
            return helper.__version__, tqdm.__version__, subprocess.getoutput("own-tool"), os.environ["PTH_own"]
        print(ray.get(there.remote()))
    """
    done = lab.submit(driver, "--requirements", file, "--with", newer)
    assert "('2.0', '99.0', 'tool 1.0', 'ran')" in done.stdout
    assert "also gets helper 2.0, own, tqdm (over the hosts' 4." in done.stderr
    ranks = "import importlib.util, json; print(json.dumps({'has': bool(importlib.util.find_spec('own'))}))"
    on_two = ["--launcher=node", "--hosts=gpu02,gpu04"]
    assert printed(lab.submit(ranks, *on_two, "--requirements", file, "--with", newer).stdout) == [{"has": True}] * 2
    assert len(list(lab.hosts[1].home.glob(".raybootstrap/packages/*"))) == 1
    assert printed(lab.submit(ranks, *on_two, "--with", "numpy>1").stdout) == [{"has": False}] * 2
    assert printed(lab.cli("resubmit", "--in-place", "--requirements", file).stdout) == [{"has": True}] * 2
    for clash in (wheel(lab, "picky", "1.0", "torch<2"), wheel(lab, "ray", "3.0")):
        assert "packages need another" in lab.submit(ranks, "--with", clash, expect=1).stderr


def test_clean_asks_first_and_leaves_what_jobs_need(lab, request):
    first, second = (json.loads(lab.submit("", "--json", "--launcher=node").stdout)["details"] for _ in range(2))
    ended, reused = first["id"], second["id"]
    options = ["--launcher=node", f"--cwd={second['folders']['gpu02']}", "--hosts=gpu02"]
    live = lab.json("submit", "-d", *options, "--with", wheel(lab, "kept", "1.0"), "--", "sleep", "600")["job"]
    request.addfinalizer(lambda: lab.cli("stop", live, expect=None))

    def folders():
        return [sorted(path.name for path in host.home.glob(".raybootstrap/clusters/*/jobs/*")) for host in lab.hosts]

    before = folders()
    assert "Nothing is old enough" in lab.cli("clean", "--yes").stdout
    assert f"jobs/{ended}" in lab.cli("clean", "--older-than=0").stdout and folders() == before
    assert "Freed" in lab.cli("clean", "--older-than=0", "--yes").stdout
    assert {ended, reused, live} & set(folders()[0]) == {reused, live} and ended not in folders()[3]
    assert len(list(lab.hosts[1].home.glob(".raybootstrap/packages/*/kept"))) == 1
    assert lab.json("stop", live)["details"]["state"] == "stopped" and lab.json("status")["ok"]
