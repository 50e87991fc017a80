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


def test_a_proxy_that_is_throttled_then_greets_long_before_sshd_does(site):
    site.add_host()
    proxy = """#!/bin/sh
        if [ ! -e ~/tried ]; then
            touch ~/tried; sleep 5
            echo 'An error occurred (ThrottlingException) when calling the StartSession operation: Rate exceeded' >&2
            exit 254
        fi
        printf '\\nStarting session with SessionId: me-0123\\n'; sleep 6
        exec bash -c 'exec 3<>/dev/tcp/gpu01/22; cat <&3 & cat >&3; kill $!'
    """
    site.control.write("team.cfg", f"Host gpu01\n ProxyCommand {site.control.write('ssm', proxy, 0o755)}\n")
    inventory = site.control.write("hosts.ini", "[all]\ngpu01 ansible_ssh_args='-F {{ inventory_dir }}/team.cfg'\n")
    assert site.json("exec", "-i", inventory, "--", "hostname")["hosts"][0]["output"] == "gpu01\n"
    assert (site.control.home / "tried").exists()


def with_pam(host, rules, *options):
    host.sh(f"mount -t tmpfs pam /etc/pam.d; printf '{rules}session required pam_permit.so\\n' > /etc/pam.d/sshd")
    host.start_sshd("UsePAM=yes", *options)


def test_a_second_factor_is_never_asked_for_and_an_open_connection_is_used(site):
    rules = "auth required pam_exec.so expose_authtok /bin/cat\\naccount required pam_permit.so\\n"
    options = ["KbdInteractiveAuthentication=yes", "AuthenticationMethods=publickey,keyboard-interactive"]
    with_pam(site.add_host(sshd=False), rules + "auth required pam_permit.so\\n", *options)
    [finding] = reached(site, expect=1)["findings"]
    assert "second factor" in finding["message"] and "ControlMaster" in finding["remedy"]

    site.control.write(".ssh/config", "Host gpu01\n ControlMaster auto\n ControlPath ~/.ssh/%C\n ControlPersist 5\n")
    asking = {
        "SSH_ASKPASS": site.control.write("code", "#!/bin/sh\necho 123456", 0o755),
        "SSH_ASKPASS_REQUIRE": "force",
    }
    site.control.start(["ssh", "gpu01", "echo in; sleep 15"], env=asking).stdout.readline()
    at_a_terminal(site)


def test_a_reason_for_a_refusal_is_quoted(site):
    reason = "Access denied by pam_slurm_adopt: you have no active jobs on this node"
    host = site.add_host(sshd=False)
    with_pam(host, f"account requisite pam_nologin.so file={host.write('reason', reason)}\\n")
    site.add_host(shell="/usr/sbin/nologin")
    adopted, barred = reached(site, expect=1)["findings"]
    assert reason in adopted["message"] and "raybootstrap slurm" in adopted["remedy"]
    assert "account is currently not available" in barred["message"] and "`user`" in barred["remedy"]
