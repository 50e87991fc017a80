"""Hides what a proxy prints before the server speaks.

Paramiko waits only 2 s for each line after the first, and SSM's plugin greets seconds before sshd does.
"""

import socket
from typing import Any


class AfterTheGreeting:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._is_greeting, self._unread = link, True, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def recv(self, size: int) -> bytes:
        while self._is_greeting:
            if not (data := self._link.recv(4096)):
                return b""
            self._unread += data
            while not self._unread.startswith(b"SSH-") and b"\n" in self._unread:
                self._unread = self._unread.partition(b"\n")[2].lstrip(b"\r")
            self._is_greeting = not self._unread.startswith(b"SSH-")
        data, self._unread = self._unread[:size], self._unread[size:]
        return data or self._link.recv(size)
