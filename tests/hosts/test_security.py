"""What a listener on the cluster's network sees, and what a stranger gets from our ports."""

import contextlib
import json
import sys

from tests.bed import steps
from tests.bed.machine import CHECKOUT, HOME, PYTHON_BIN
from tests.bed.site import blame, eventually

# Writes every frame that crosses the switch to a file.
SNIFFER = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)
print(flush=True)
with open(sys.argv[1], "wb", 0) as capture:
    while b"END-OF-CAPTURE" not in (frame := tap.recv(1 << 17)):
        capture.write(frame)
"""
JOB = """
    import os, pathlib, time
    from raybootstrap import job
    assert job.all_gather("marked-" + "barrier") and os.environ["SECRET"] == "marked-" + "secret"
    # The next line is in the shipped file: marked-source
    for step in range(600):
        if step == 0 and os.environ["RANK"] == "0":
            pathlib.Path("checkpoint.pt").write_text(("marked-" + "weights ") * 1000)
        job.barrier()
        if job.broadcast(os.path.exists("/opt/shared/end")):
            break
        print("step", step)
        time.sleep(0.3)
"""
DRIVER = """
    import os, ray
    from raybootstrap.job import WorkerGroup
    class Worker:
        def where(self, text):
            print(text)
            return os.environ["RAYBOOTSTRAP_HOST"], os.environ["RAY_USE_TLS"]
    print(sorted(WorkerGroup(Worker, hosts=["gpu01", "gpu02", "gpu03"]).call("where", "marked-" + "argument")))
"""
# For each port: garbage, a huge length, and TLS with no key. It leaves many connections open that say nothing.
STRANGER = """
import json, socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
answers, stalled = [], []
for text in sys.argv[1:]:
    address = text.partition(":")[0], int(text.partition(":")[2])
    for data in (b"GET / HTTP/1.0\\r\\n\\r\\n" * 99, b"j\\xff\\xff\\xff\\xff" + bytes(99), None):
        try:
            stream = socket.create_connection(address, 30)
            stream = stream if data else context.wrap_socket(stream)
            stream.sendall(data or b"j\\0\\0\\0\\2{}")
            answers.append(stream.recv(99).hex())
        except (ConnectionError, ssl.SSLError):
            answers.append("")
    stalled += [socket.create_connection(address, 30) for _ in range(300)]
print(json.dumps(answers), flush=True)
__import__("time").sleep(600)
"""
HOOK = """
import http.server
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.path, self.rfile.read(int(self.headers["Content-Length"])).decode().strip(), flush=True)
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 8099), Hook)
print(flush=True)
server.handle_request()
"""


@contextlib.contextmanager
def capturing(site):
    """Yields a buffer, which then holds all traffic between the machines."""
    sniffer, seen = site.switch.start([sys.executable, "-c", SNIFFER, "/tmp/capture"], root=True), bytearray()
    sniffer.stdout.readline()
    yield seen
    for text in ("in-clear", "END-OF-CAPTURE"):
        site.hosts[0].run(["bash", "-c", f"echo {text} > /dev/udp/{site.hosts[1].fast_address}/9"])
    sniffer.communicate(timeout=60)
    seen += (site.switch.root / "tmp/capture").read_bytes()
    assert b"in-clear" in seen


def token_of(site):
    [file] = site.hosts[0].root.glob("tmp/rb-*/token")
    return file.read_bytes()


def our_ports(site):
    """Those of the services and of a controller's barrier. An offer of files is served by the same code."""
    lines = [line.split() for host in site.hosts for line in host.sh("ss -Hltnp").splitlines()]
    services = [line[3] for line in lines if line[3].endswith(":20009")]
    controller = site.hosts[0].sh("pgrep -f 'cod[e]/.* controller'").strip()
    return services + [
        line[3] for line in lines if f"pid={controller}," in line[5] and int(line[3].rpartition(":")[2]) > 30000
    ]


def test_files_and_secrets_never_cross_the_network_in_clear_and_strangers_get_nothing(site):
    first, second = site.add_host(), site.add_host()
    site.control.write("private/inner/data.txt", "marked-data " * 1000, 0o400)
    site.control.sh("chmod 700 private; chmod 770 private/inner")
    hook = first.start([sys.executable, "-c", HOOK])
    hook.stdout.readline()
    files = {"job.py": "if True:" + JOB, "post.py": (CHECKOUT / "examples/notify/post.py").read_text()}
    folder = site.project({**files, "vars": "SECRET=marked-secret\nHOOK=http://127.0.0.1:8099/marked-hook\n"})

    with capturing(site) as seen:
        site.cli("up", "--no-check", site.inventory(gpus=0))
        site.cli("push", f"{HOME}/private", "private")
        options = ["--detach", "--recover", "--launcher=torch", "--env-file=vars", "--notify=python post.py"]
        job = site.json("submit", *options, "--", "python", "job.py", cwd=folder)["job"]
        eventually(lambda: site.json("jobs", job)["jobs"][0]["checkpoint"], 180)
        assert not site.processes("marked")

        ports = our_ports(site)
        stranger = second.start([sys.executable, "-c", STRANGER, *ports])
        assert len(ports) == 3 and json.loads(stranger.stdout.readline()) == [""] * 9
        (site.shared / "end").touch()
        assert len(site.json("logs", "-f", job)["details"]["attempts"]) == 1

    assert b"marked-" not in seen
    assert hook.communicate(timeout=60)[0].startswith('/marked-hook {"text": "lab: ' + job)
    for host in (first, second):
        assert host.sh("stat -c %a private private/inner private/inner/data.txt").split() == ["700", "770", "400"]
        assert not list(host.home.rglob("vars"))


def test_with_encrypt_rays_own_traffic_is_hidden_too_and_a_later_host_is_covered(site):
    head, _, _ = (site.add_host() for _ in range(3))
    with capturing(site) as seen:
        report = site.json("up", "--no-check", site.inventory(hosts=["gpu01", "gpu02"], gpus=0, encrypt=True))
        assert report["encrypted"] and not blame(report)
        added = site.json("up", "--no-check", site.inventory(gpus=0, encrypt=True))
        assert [host["action"] for host in added["hosts"]] == ["keep", "keep", "start"]
        assert "[('gpu01', '1'), ('gpu02', '1'), ('gpu03', '1')]" in site.submit(DRIVER).stdout
        job = site.detach(steps.SCRIPT, "--launcher=torch", "--env=SECRET=marked-secret")
        site.await_log(job, "has marked-secret", 3)
        site.cli("stop", job)
        status = head.run(["sh", "-c", f"{site.cli('env').stdout}\n{PYTHON_BIN}/ray status"])
        assert status.returncode == 0 and "3.0 CPU" in status.stdout, status.stderr
    assert b"marked-" not in seen and token_of(site) not in seen


def test_another_user_of_the_control_machine_does_not_get_through_forward(site):
    site.add_host().start([sys.executable, "-m", "http.server", "--bind=127.0.0.1", "8098"])
    tunnel = site.start_cli("forward", "--json", "-i", site.inventory(), "gpu01:8098")
    tunnel.stdout.readline()
    get = [sys.executable, "-c", "import urllib.request as web; print(web.urlopen('http://127.0.0.1:8098').status)"]
    eventually(lambda: site.control.run(get).stdout == "200\n")
    refused = site.control.run(["setpriv", "--reuid=4343", *get], root=True, cwd="/")
    assert refused.returncode and ("reset" in refused.stderr or "closed connection" in refused.stderr), refused.stderr
