"""Opens one SSH connection to a host, or says exactly why not."""

import logging
import os
import shlex
import socket

import fabric
import paramiko

from raybootstrap.model.findings import Failure, error
from raybootstrap.model.inventory import Host
from raybootstrap.transport import ssh_config
from raybootstrap.transport.bootstrap import SHELL_COMMAND
from raybootstrap.transport.host_keys import RevokedKey, UnknownKey, Verifier
from raybootstrap.transport.ssh_config import SshTarget
from raybootstrap.transport.stream import Program, Stream, hang_up

CONNECT_SECONDS = 8
KEEPALIVE_SECONDS = 15
# Paramiko would print its own tracebacks beside our findings.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


def open_ssh(host: Host, accept_new_keys: bool, seconds: float) -> Stream:
    if host.key and not os.path.isfile(os.path.expanduser(host.key)):
        raise Failure(error("ssh-login-failed", [host.name], f"There is no key file {host.key}.", "Mend `key`."))
    try:
        target = ssh_config.look_up(host)
        verifier = Verifier(target, accept_new_keys)
        proxy = Program(target.proxy) if target.proxy else None
        link = proxy.socket if proxy else _dial(target)
    except OSError as problem:
        raise _unreachable(host, _cause(problem)) from None

    def close() -> None:
        return proxy.close() if proxy else hang_up(link)

    try:
        channel = _log_in(target, link, verifier, seconds)
    except Exception as problem:
        close()
        raise _explain(host, target, problem, verifier.verified, proxy.complaints() if proxy else "") from None

    def complaints() -> str:
        return channel.recv_stderr(1 << 16).decode(errors="replace") if channel.recv_stderr_ready() else ""

    return Stream(channel, close, complaints)


def _dial(target: SshTarget) -> socket.socket:
    link = socket.create_connection((target.hostname, target.port), CONNECT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _log_in(target: SshTarget, link: socket.socket, verifier: Verifier, seconds: float) -> paramiko.Channel:
    connection = fabric.Connection(
        target.hostname,
        user=target.user,
        port=target.port,
        config=fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig()),
        connect_kwargs={
            "sock": link,
            "key_filename": target.keys,
            "look_for_keys": False,
            "banner_timeout": seconds,
            "auth_timeout": seconds,
            "disabled_algorithms": {"keys": verifier.unwanted_algorithms()},
        },
    )
    connection.client.set_missing_host_key_policy(verifier)
    connection.open()
    connection.transport.set_keepalive(KEEPALIVE_SECONDS)
    channel: paramiko.Channel = connection.transport.open_session(timeout=seconds)
    channel.exec_command(shlex.join(SHELL_COMMAND))
    return channel


def _cause(problem: Exception) -> str:
    if isinstance(problem, socket.gaierror):
        return "its name does not resolve"
    if isinstance(problem, TimeoutError):
        return f"no answer in {CONNECT_SECONDS} s, so it is off or a firewall drops the port"
    if isinstance(problem, ConnectionRefusedError):
        return "the connection was refused, so sshd is not on that port"
    return getattr(problem, "strerror", None) or str(problem) or "the connection was closed"


def _unreachable(host: Host, cause: str) -> Failure:
    remedy = f"Check the host and its address; `{shlex.join(ssh_config.ssh_words(host))}` must work from here."
    return Failure(error("host-unreachable", [host.name], f"SSH can't reach it: {cause.rstrip('.')}.", remedy))


def _explain(host: Host, target: SshTarget, problem: Exception, reached: bool, proxy_said: str) -> Failure:
    if isinstance(problem, UnknownKey):
        message = "Its host key is not in known_hosts, so it can't be told from an impostor."
        remedy = "Log in once with ssh, or pass --accept-new-host-keys to trust it from now on."
        return Failure(error("host-key-unknown", [host.name], message, remedy))
    if isinstance(problem, paramiko.BadHostKeyException | RevokedKey):
        how = "is revoked" if isinstance(problem, RevokedKey) else f"has changed, to {problem.key.fingerprint}"
        forget = shlex.join(["ssh-keygen", "-R", target.key_name, "-f", target.known_hosts[0]])
        remedy = f"If you know that it was reinstalled, run: {forget}"
        return Failure(error("host-key-changed", [host.name], f"Its host key {how}.", remedy))
    if not reached:
        return _unreachable(host, f"the jump or proxy says: {proxy_said}" if proxy_said else _cause(problem))
    locked = [key for key in target.keys if _is_encrypted(key)]
    tried = ", ".join(key for key in target.keys if key not in locked) or "no key file"
    message = f"It did not let {target.user} log in. Tried: {tried}, and any keys in the SSH agent."
    remedy = "Check `user` and `key`, or authorise your key with ssh-copy-id."
    if locked:
        remedy = f"Your key has a passphrase. Run: {shlex.join(['ssh-add', *locked])}"
    return Failure(error("ssh-login-failed", [host.name], message, remedy))


def _is_encrypted(key: str) -> bool:
    try:
        paramiko.PKey.from_path(key)
    except Exception as problem:
        return "password" in str(problem).lower()
    return False
