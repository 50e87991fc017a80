"""The system's ssh, for what Paramiko lacks: host certificates, security keys, Kerberos, a shared connection."""

import shlex
import shutil

from raybootstrap.core.debug import ignoring
from raybootstrap.model.inventory import Host
from raybootstrap.transport.bootstrap import SHELL_SCRIPT
from raybootstrap.transport.proxy import start_gently
from raybootstrap.transport.ssh_config import fastest_ciphers, ssh_words
from raybootstrap.transport.stream import Stream

LOGGED_IN = b"raybootstrap-logged-in"
OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "ServerAliveInterval=15",
)


def try_system_ssh(host: Host, accept_new_keys: bool, seconds: float, for_bulk: bool = False) -> Stream | str:
    """The stream, or what ssh said."""
    if not shutil.which("ssh"):
        return "there is no ssh program here"
    options = [*OPTIONS, f"StrictHostKeyChecking={'accept-new' if accept_new_keys else 'yes'}"]
    if for_bulk and (ciphers := fastest_ciphers(host)):
        options.append(f"Ciphers={ciphers}")
    program, *words = ssh_words(host)
    command = shlex.join(["/bin/sh", "-c", f"echo {LOGGED_IN.decode()}; {SHELL_SCRIPT}"])
    ssh = start_gently([program, "-T", *(f"-o{option}" for option in options), *words, command])
    ssh.socket.settimeout(seconds)
    heard = b""
    with ignoring(OSError, because="what ssh said is returned"):
        while LOGGED_IN not in heard and (data := ssh.socket.recv(4096)):
            heard += data
    if LOGGED_IN not in heard:
        ssh.close()
        return ssh.complaints() or "it did not log in in time"
    ssh.socket.settimeout(None)
    return Stream(ssh.socket, ssh.close, ssh.complaints)
