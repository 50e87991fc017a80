"""`dashboard`, `exec`, the Python API, and those who have no token."""

import json
import sys

from tests.bed.machine import CHECKOUT, PYTHON_BIN
from tests.bed.site import CONTROL_ENV, blame, eventually

BROWSER = """
import concurrent.futures, json, sys, urllib.request
def get(path, token=""):
    request = urllib.request.Request(sys.argv[1] + path, headers={"Authorization": f"Bearer {token}"})
    try:
        return urllib.request.urlopen(request, timeout=60).read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code
token = open(sys.argv[2]).read()
answers = list(concurrent.futures.ThreadPoolExecutor(16).map(lambda _: get("/api/v0/nodes", token), range(16)))
print(json.dumps([get("/api/v0/nodes"), "<title>Ray" in get("/"), sum("gpu04" in answer for answer in answers)]))
"""
NOTEBOOK = """
import json, raybootstrap
cluster = raybootstrap.Cluster("inventories/example.yaml")
seen = [[host.action for host in cluster.plan().plan.hosts], cluster.up(check=False).plan.head.name]
with cluster:
    try:
        cluster.submit("sh -c 'echo $N; exit 3'", cwd="/", env={"N": 5})
    except raybootstrap.JobFailed as failure:
        seen += [failure.exit_status, cluster.logs(failure.result.job).lines[0].text]
    for wrong in (cluster.check, lambda: cluster.submit("true", launcher="slurm"), lambda: cluster.check(pears=True)):
        try:
            wrong()
        except raybootstrap.Failure as failure:
            seen.append([type(failure).__name__, failure.findings[0].code])
print(json.dumps(seen))
"""


def test_the_dashboard_through_a_tunnel_where_sshd_forwards_nothing(lab):
    tunnel = lab.start_cli("dashboard", "--json")
    opened = json.loads(tunnel.stdout.readline())
    [token_file] = lab.control.home.glob(".raybootstrap/*.token")
    token = token_file.read_text()
    assert token_file.stat().st_mode & 0o777 == 0o600

    seen = lab.control.run([sys.executable, "-c", BROWSER, opened["url"], opened["token_file"]])

    assert json.loads(seen.stdout) in ([401, True, 16], [403, True, 16]), seen.stderr
    lab.control.sh("pkill -INT -f 'raybootstra[p] dashboard'")
    assert token not in "".join(tunnel.communicate(timeout=30)) and not token_file.exists()


def test_exec_folds_equal_output_and_leaves_nothing_running(lab):
    done = lab.cli("exec", "--", "sh", "-c", "echo $GLOO_SOCKET_IFNAME [red] >&2; [ $(hostname) != gpu02 ]", expect=1)
    assert done.stdout == "== gpu[01-02,04]\nens5 [red]\n== gpu03\nenp65s0f0 [red]\n"
    assert done.stderr.startswith("✗ gpu02: It exited with status 1.")
    late = lab.json("exec", "--hosts", "gpu03", "--timeout", "0.5", "--", "sleep", "4323", expect=1)
    assert blame(late) == {"command-failed": ["gpu03"]}

    waiting = lab.start_cli("exec", "--", "sleep", "4323")
    eventually(lambda: len(lab.processes("sleep 4323")) == 4)
    lab.control.sh("pkill -9 -f 'raybootstra[p] exec'")
    waiting.wait()
    eventually(lambda: not lab.processes("sleep 4323"))


def test_a_host_without_the_token_can_not_join(lab):
    stranger = lab.add_host(name="stranger")
    lab.hosts.remove(stranger)
    try:
        join = [PYTHON_BIN / "ray", "start", "--address=10.78.0.1:6379", f"--node-ip-address={stranger.fast_address}"]
        for env in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-guess"}):
            done = stranger.run(join, env={**env, "RAY_gcs_server_port_wait_time_s": "1"})
            assert done.returncode and "uthenticat" in done.stdout + done.stderr
    finally:
        stranger.cut_power()
    assert lab.json("status")["findings"] == []


def test_the_python_api(lab):
    done = lab.control.run([sys.executable, "-c", NOTEBOOK], cwd=CHECKOUT, env=CONTROL_ENV)
    assert done.stderr == ""
    refusals = [["ResultFailure", "no-gpus"], ["UsageFailure", "bad-usage"], ["UsageFailure", "bad-usage"]]
    assert json.loads(done.stdout) == [["keep"] * 4, "gpu01", 3, "5", *refusals]
