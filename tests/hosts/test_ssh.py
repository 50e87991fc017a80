"""Whatever `ssh HOST` reaches."""

import subprocess

import pexpect

from tests.bed.host import make_key
from tests.bed.machine import HOME, USER
from tests.bed.site import CONTROL_ENV, blame, eventually

# The hash of "open sesame".
PASSWORD = "$5$bed$.UHFIXmzDO46RR/yTBfv/PuLMAexl.z5lVgH2ZcU5J2"


def at_a_terminal(site, *dialogue):
    """Runs a command on every host. Each question must come once, in this order."""
    words = site.control.command(
        ["raybootstrap", "exec", "-i", f"{HOME}/lab.yaml", "--", "echo", "got in"], env=CONTROL_ENV
    )
    terminal = pexpect.spawn(words[0], words[1:], timeout=90, encoding="utf-8")
    for question, answer in dialogue:
        terminal.expect(question)
        terminal.sendline(answer)
    rest = terminal.read()
    terminal.close()
    assert terminal.exitstatus == 0 and "got in" in rest and "sesame" not in rest, rest
    eventually(lambda: not site.control.processes())


def reached(site, expect=0, options=(), **keys):
    return site.json("exec", "-i", site.inventory(**keys), *options, "--", "hostname", expect=expect)


def allow_passwords(host, **options):
    passwd = host.root / "etc/passwd"
    passwd.write_text(passwd.read_text().replace(f"{USER}:*", f"{USER}:{PASSWORD}"))
    host.write(".ssh/authorized_keys", "")
    host.start_sshd("PasswordAuthentication=yes", **options)


def sign(authority, public_key, *options):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "test", *options, public_key], check=True)
    return public_key.with_name(f"{public_key.stem}-cert.pub").read_text()


def test_new_host_keys_and_a_password_are_each_asked_once_for_all_hosts(site):
    for _ in range(3):
        allow_passwords(site.add_host(sshd=False))
    assert "On a terminal, a password is asked for" in reached(site, expect=1)["findings"][0]["remedy"]
    site.control.write(".ssh/known_hosts", "")

    at_a_terminal(site, (r"(?s)(gpu0\d  SHA256:.*){3}y/N", "y"), ("trainer's password on gpu", "open sesame"))

    assert (site.control.home / ".ssh/known_hosts").read_text().count("ssh-ed25519") == 3


def test_an_encrypted_key_is_asked_for_once_or_taken_from_the_agent(site):
    site.add_host(), site.add_host()
    site.control.sh("cp .ssh/id_ed25519 plain; ssh-keygen -q -p -P '' -N sesame -f .ssh/id_ed25519", root=False)
    [finding] = reached(site, expect=1)["findings"]
    assert finding["code"] == "ssh-login-failed" and "ssh-add" in finding["remedy"]

    at_a_terminal(site, ("Passphrase for", "wrong"), ("That was not it", "sesame"))

    with_agent = ["ssh-agent", "sh", "-c", "ssh-add plain && raybootstrap exec -i lab.yaml -- true"]
    assert site.control.run(with_agent, env=CONTROL_ENV).returncode == 0


def test_certificates_for_hosts_and_for_the_user(site):
    authority = site.root / "authority"
    trusted = make_key(authority)
    certified, plain, impostor = (site.add_host(sshd=False) for _ in range(3))
    for host, name in ((certified, "gpu01"), (plain, None), (impostor, "another")):
        host.write(".ssh/authorized_keys", f"cert-authority {trusted}", 0o600)
        certificate = name and host.write("cert", sign(authority, host.root / "host_key.pub", "-h", "-n", name))
        host.start_sshd(*[f"HostCertificate={certificate}"] * bool(name))
    site.control.write(".ssh/known_hosts", f"@cert-authority gpu01,gpu03 {trusted}gpu02 {plain.public_key}")
    site.control.write("badge", sign(authority, site.root / "login_key.pub", "-n", USER))
    site.control.write(".ssh/config", "Match host gpu*\n CertificateFile ~/badge\n")

    report = reached(site, expect=1)

    assert [host["output"] for host in report["hosts"]] == ["gpu01\n", "gpu02\n"]
    assert blame(report) == {"host-key-unknown": ["gpu03"]}


def test_a_chain_of_jumps_a_proxy_command_and_a_bastion_that_wants_a_password(site):
    outer, inner, _ = site.add_host(sshd=False), site.add_host(sshd=False), site.add_host()
    for jump in (outer, inner):
        jump.start_sshd(forwarding="yes")
    site.control.write(".ssh/known_hosts", "")
    site.control.write(".ssh/config", "Host proxied\n HostName 10.78.0.3\n ProxyCommand ssh -W %h:%p gpu01\n")
    chained = {"host": "10.78.0.3", "jump": ["gpu01", "10.78.0.2"]}
    assert reached(site, options=["--accept-new-host-keys"], hosts=[chained])["ok"]
    assert reached(site, hosts=["proxied"])["hosts"][0]["output"] == "gpu03\n"

    outer.stop_sshd()
    eventually(lambda: ":22 " not in outer.sh("ss -ltn"))
    allow_passwords(outer, forwarding="yes")
    site.inventory(hosts=["10.78.0.[2-3]"], ssh={"jump": "gpu01"})
    at_a_terminal(site, ("trainer@gpu01's password", "open sesame"))


def test_sixty_four_hosts_behind_a_bastion_with_default_limits(site):
    bastion, rack = site.add_host(sshd=False), site.add_host(sshd=False)
    bastion.start_sshd(forwarding="yes")
    # Only the bastion is under test, so one machine answers at all the addresses.
    rack.start_sshd("MaxStartups=100")
    rack.sh("for n in $(seq 101 164); do ip addr add 10.78.0.$n/24 dev ens5; done")
    site.control.write(".ssh/known_hosts", f"gpu01 {bastion.public_key}10.78.0.* {rack.public_key}")
    report = reached(site, hosts=["10.78.0.[101-164]"], ssh={"jump": "gpu01"})
    assert [host["output"] for host in report["hosts"]] == ["gpu02\n"] * 64
