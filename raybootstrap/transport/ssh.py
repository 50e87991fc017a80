"""Opens one SSH connection to a host: with Fabric, and where that can't, with the system's ssh."""

import logging
import os
import random
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import fabric
import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from raybootstrap.core.findings import Failure, error
from raybootstrap.model.inventory import Host
from raybootstrap.transport import ssh_config, ssh_failures
from raybootstrap.transport.banner import AfterTheGreeting
from raybootstrap.transport.credentials import Credentials
from raybootstrap.transport.far_end import FarEnd, Recording
from raybootstrap.transport.host_keys import UnknownKey, Verifier
from raybootstrap.transport.login_remedies import THROTTLED
from raybootstrap.transport.logins import PROXY_SECONDS
from raybootstrap.transport.proxy import open_proxy
from raybootstrap.transport.shell_start import REMOTE_COMMAND, send_guards
from raybootstrap.transport.ssh_config import SshTarget
from raybootstrap.transport.stream import Stream, hang_up
from raybootstrap.transport.system_ssh import try_system_ssh

KEEPALIVE_SECONDS = 15
THROTTLED_PAUSES = (1, 2, 4, 8, 16, 30)
# Paramiko would print its own tracebacks beside our findings.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


def open_ssh(
    host: Host, credentials: Credentials, seconds: float, allow: Callable[[float], None], far_end: FarEnd
) -> Stream:
    """Logs in. `allow` is told when the login needs longer, and `far_end` hears all that is said."""
    for key, file in (("key", host.key), ("config", host.config)):
        if file and not os.path.exists(os.path.expanduser(file)):
            raise Failure(error("ssh-login-failed", [host.name], f"There is no {key} file {file}.", f"Fix `{key}`."))
    try:
        target = ssh_config.look_up(host)
        if target.proxy_command:
            return _open_by_proxy(
                _Login(host, target, credentials, max(seconds, PROXY_SECONDS), far_end), allow, far_end
            )
        return _Login(host, target, credentials, seconds, far_end).open()
    except OSError as problem:
        raise ssh_failures.unreachable(host, ssh_failures.cause(problem), far_end.text()) from None


def _open_by_proxy(login: "_Login", allow: Callable[[float], None], far_end: FarEnd) -> Stream:
    """Logs in through the proxy, and tries again if it is throttled. AWS starts only a few sessions a second."""
    for pause in THROTTLED_PAUSES:
        allow(PROXY_SECONDS)
        try:
            return login.open()
        except Failure:
            if not THROTTLED.search(far_end.text()):
                raise
        far_end.forget()
        allow(pause + PROXY_SECONDS)
        time.sleep(random.uniform(0.5, 1) * pause)
    return login.open()


class _Transport(paramiko.Transport):
    """Passes on the server's banners and its reason for hanging up, which Paramiko only logs."""

    def __init__(self, *arguments: Any, far_end: FarEnd, **options: Any) -> None:
        self._far_end = far_end
        super().__init__(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        # Each attempt to log in has its own handler, which alone holds the banner that came during it.
        if name == "auth_handler" and value:
            self._far_end.listen_to(lambda: (value.banner or b"").decode(errors="replace"))
        super().__setattr__(name, value)

    def _parse_disconnect(self, message: paramiko.Message) -> None:
        _code, reason = message.get_int(), message.get_binary()
        self._far_end.add(reason.decode(errors="replace"))

    def auth_interactive_dumb(self, *_: object, **__: object) -> list[str]:
        """Refuses a second factor. Paramiko would ask for a second factor itself, on stdin, for all hosts at once."""
        raise ssh_failures.SecondFactor


class _Login:
    def __init__(
        self, host: Host, target: SshTarget, credentials: Credentials, seconds: float, far_end: FarEnd
    ) -> None:
        self._far_end = far_end
        self._host, self._target, self._credentials, self._seconds = host, target, credentials, seconds
        self._accepts_new_keys = credentials.accept_new_keys or target.accepts_new_keys
        self._verifier = Verifier(target, self._accepts_new_keys, credentials.trusted)

    def open(self) -> Stream:
        host, target = self._host, self._target
        if ssh_config.has_shared_connection(host, target):
            shared = self._try_system_ssh()
            if not isinstance(shared, str):
                return shared
        if self._verifier.has_authority:
            if not isinstance(outcome := self._try_system_ssh(), str):
                return outcome
            # What may be left to try is a password, for a host that is also on record by its key.
            if not self._verifier.is_on_record:
                raise ssh_failures.of_system_ssh(host, outcome)
        proxy = open_proxy(host, target, self._credentials)
        link = proxy.socket if proxy else _dial(target)
        close = proxy.close if proxy else partial(hang_up, link)
        if proxy:
            self._far_end.listen_to(proxy.complaints)
        connection = self._connection(link)
        try:
            return self._start_shell(connection, close)
        except Exception as problem:
            transport = connection.client.get_transport()
            is_logged_in = bool(transport and transport.is_authenticated())
            takes_password = self._verifier.verified and not is_logged_in and _takes_password(connection, target.user)
            close()
            ssh_said = ""
            is_beyond_paramiko = self._verifier.verified or isinstance(problem, UnknownKey | IncompatiblePeer)
            if is_beyond_paramiko and not self._verifier.has_authority:
                outcome = self._try_system_ssh()
                if not isinstance(outcome, str):
                    return outcome
                ssh_said = outcome
            said, has_password = self._far_end.text(), target.user in self._credentials.passwords
            if is_logged_in:
                raise ssh_failures.of_session(host, said) from None
            if isinstance(problem, ssh_failures.SecondFactor):
                raise ssh_failures.of_second_factor(host, said) from None
            if self._verifier.verified and (refusal := ssh_failures.of_refusal(host, said, ssh_said, has_password)):
                raise refusal from None
            if self._verifier.verified:
                raise ssh_failures.of_login(host, target, self._credentials, takes_password, said) from None
            raise ssh_failures.of_handshake(host, target, problem, said, bool(proxy)) from None

    def _try_system_ssh(self) -> Stream | str:
        return try_system_ssh(self._host, self._accepts_new_keys, self._seconds, far_end=self._far_end)

    def _connection(self, link: socket.socket) -> fabric.Connection:
        target, credentials = self._target, self._credentials
        unlocked = [credentials.unlocked[path] for path in target.keys if path in credentials.unlocked]
        password = credentials.passwords.get(target.user)
        ssh_only = AfterTheGreeting(link)
        self._far_end.listen_to(ssh_only.greeting.text)
        connection = fabric.Connection(
            target.hostname,
            user=target.user,
            port=target.port,
            config=fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig()),
            connect_kwargs={
                "sock": ssh_only,
                "transport_factory": partial(_Transport, far_end=self._far_end),
                "pkey": unlocked[-1] if unlocked else None,
                "key_filename": target.keys,
                "password": password,
                # Or the password would be tried on each encrypted key.
                "passphrase": "",
                "look_for_keys": False,
                "banner_timeout": self._seconds,
                "auth_timeout": self._seconds,
                "disabled_algorithms": {"keys": self._verifier.unwanted_algorithms()},
            },
        )
        connection.client.set_missing_host_key_policy(self._verifier)
        return connection

    def _start_shell(self, connection: fabric.Connection, close: Callable[[], None]) -> Stream:
        connection.open()
        connection.transport.set_keepalive(KEEPALIVE_SECONDS)
        channel: paramiko.Channel = connection.transport.open_session(timeout=self._seconds)
        channel.exec_command(REMOTE_COMMAND)
        send_guards(channel)
        errors = Recording()
        errors.add(f"{self._far_end.text()}\n".encode())
        self._far_end.forget()

        def complaints() -> str:
            if channel.recv_stderr_ready():
                errors.add(channel.recv_stderr(channel.in_window_size))
            # From here on, the far end only adds its reason for hanging up.
            return errors.text() + self._far_end.text()

        return Stream(channel, close, complaints, is_starting=True, is_slow=True)


def _takes_password(connection: fabric.Connection, user: str) -> bool:
    try:
        connection.client.get_transport().auth_none(user)
    except paramiko.BadAuthenticationType as refusal:
        return not {"password", "keyboard-interactive"}.isdisjoint(refusal.allowed_types)
    except Exception:
        # It hung up after too many tries.
        return False
    return False


def _dial(target: SshTarget) -> socket.socket:
    link = socket.create_connection((target.hostname, target.port), ssh_failures.CONNECT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
