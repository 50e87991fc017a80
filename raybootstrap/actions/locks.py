"""Holds the hosts' locks while a command changes them."""

import getpass
import os
import random
import socket
import threading
import time
from collections.abc import Iterable
from functools import partial

from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, error
from raybootstrap.model.events import Emit, Note
from raybootstrap.onhost.node import lock
from raybootstrap.onhost.node.lock import LEASE_SECONDS
from raybootstrap.onhost.rpc.hosts import Outcomes, in_background
from raybootstrap.transport.fleet import Fleet

WAIT_SECONDS = 300


class Locks:
    def __init__(self, fleet: Fleet, command: str, emit: Emit) -> None:
        self._fleet, self._emit = fleet, emit
        self._holder = f"`{command}` by {_user()}@{socket.gethostname()} (pid {os.getpid()})"
        self._held: set[str] = set()
        self._done = threading.Event()
        self.had_to_wait = False

    def __enter__(self) -> "Locks":
        in_background(self._renew)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._release()

    def acquire(self, hosts: Iterable[str]) -> Outcomes[lock.Acquired]:
        """Locks every host that answers.

        If another command holds any of the locks, it releases all of its own and retries, so that two commands can't
        deadlock.
        """
        names, deadline = list(hosts), time.monotonic() + WAIT_SECONDS
        may_share = not all(map(self._fleet.was_listed, names))
        while True:
            answers = self._fleet.call_each(names, lock.acquire, holder=self._holder, may_share=may_share)
            others = {name: answer["held_by"] for name, answer in answers.values.items() if answer["held_by"]}
            self._held |= answers.values.keys() - others.keys()
            if not others:
                return answers
            self._release()
            holder = next(iter(others.values()))
            if time.monotonic() > deadline:
                message = f"{holder} is still changing it, after {WAIT_SECONDS} s."
                raise Failure(error("cluster-locked", others, message, "Let that end, or interrupt it; then retry."))
            if not self.had_to_wait:
                self._emit(Note(f"Waiting for {holder}."))
            self.had_to_wait = True
            time.sleep(random.uniform(0.3, 1.5))

    def _release(self) -> None:
        held, self._held = self._held, set()
        # A lock that can't be released here is released when its connection closes.
        self._fleet.call_each(filter(self._fleet.logins.is_open, held), lock.release)

    def _renew(self) -> None:
        while not self._done.wait(LEASE_SECONDS / 4):
            for name in filter(self._fleet.logins.is_open, list(self._held)):
                # If this fails, so does the next step that needs the lock.
                in_background(partial(self._fleet.call, name, lock.renew))


def _user() -> str:
    with ignoring(KeyError, OSError, because="the number will do"):
        return getpass.getuser()
    return str(os.getuid())
