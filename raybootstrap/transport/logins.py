"""Logins to many hosts, side by side, with one question for all where a person is needed."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from raybootstrap.core.findings import Failure, error
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.transport.agent import Agent
from raybootstrap.transport.credentials import Credentials, Question
from raybootstrap.transport.far_end import FarEnd, quote
from raybootstrap.transport.login_remedies import remedy_for

# A ProxyCommand may first have to start a session in a cloud.
LOGIN_SECONDS, PROXY_SECONDS = 10, 40
# More hosts than this queue for this machine's processor, or at a jump. Time then counts from the latest login.
HOSTS_THAT_NEED_NO_QUEUE = 8


class Logins:
    def __init__(self, log_in: Callable[[str], Agent], credentials: Credentials) -> None:
        self._log_in, self._credentials = log_in, credentials
        self._attempts: dict[str, tuple[Future[Agent], float]] = {}
        self._lock, self._asking = threading.Lock(), threading.Lock()
        self._latest_login = 0.0
        # By host: the deadline that it was last given, and how long that was.
        self._extended: dict[str, tuple[float, float]] = {}
        self._far_ends: dict[str, FarEnd] = {}

    def begin(self, host: str) -> Future[Agent]:
        """Returns at once. A connection that dropped is made anew; a login that failed is not, until forgotten."""
        with self._lock:
            future = self._attempts[host][0] if host in self._attempts else None
            if not future or (future.done() and not future.exception() and future.result().closed):
                future = in_background(partial(self._attempt, host))
                self._attempts[host] = future, time.monotonic()
            return future

    def allow(self, host: str, seconds: float) -> None:
        """Gives a login this long from now."""
        self._extended[host] = time.monotonic() + seconds, seconds

    def new_far_end(self, host: str) -> FarEnd:
        """Returns where a login records what it hears, which is quoted if it runs out of time."""
        self._far_ends[host] = FarEnd()
        return self._far_ends[host]

    def agent(self, host: str) -> Agent:
        while True:
            future = self.begin(host)
            if not self._await(host, future):
                raise self._too_slow(host)
            if not isinstance(future.exception(), Question) or not self._is_helped(host, future):
                return future.result()

    def replace(self, host: str, agent: Agent) -> None:
        old, future = self.agent(host), Future[Agent]()
        future.set_result(agent)
        self._attempts[host] = future, time.monotonic()
        old.close()

    def forget(self, host: str) -> None:
        """Hangs up, so that the next call logs in again."""
        if self.is_open(host):
            self.agent(host).close()

    def is_open(self, host: str) -> bool:
        future = self._attempts[host][0] if host in self._attempts else None
        return bool(future and future.done() and not future.exception() and not future.result().closed)

    def forget_failures(self) -> None:
        with self._lock:
            for host, (future, began) in list(self._attempts.items()):
                if future.exception() if future.done() else time.monotonic() > self._deadline(host, began):
                    del self._attempts[host]

    def close(self) -> None:
        for future, _ in self._attempts.values():
            if future.done() and not future.exception():
                future.result().close()

    def _attempt(self, host: str) -> Agent:
        try:
            agent = self._log_in(host)
        except Question:
            self._latest_login = time.monotonic()
            raise
        self._latest_login = time.monotonic()
        return agent

    def _too_slow(self, host: str) -> Failure:
        _, waited = self._extended.get(host, (0, LOGIN_SECONDS))
        said = self._far_ends.get(host, FarEnd()).text()
        message = quote(f"No SSH login within {waited:.0f} s.", said, "The far end said:")
        remedy = remedy_for(said) or "Check the host, its address and any jump host; `ssh` to it must work from here."
        return Failure(error("host-unreachable", [host], message, remedy))

    def _await(self, host: str, future: Future[Agent]) -> bool:
        began = self._attempts.get(host, (future, time.monotonic()))[1]
        while not future.done():
            if (left := self._deadline(host, began) - time.monotonic()) <= 0:
                return False
            # The deadline may come nearer meanwhile.
            wait([future], min(left, 1))
        return True

    def _deadline(self, host: str, began: float) -> float:
        since = max(began, self._latest_login * (len(self._attempts) > HOSTS_THAT_NEED_NO_QUEUE))
        return max(since + LOGIN_SECONDS, self._extended.get(host, (0, 0))[0])

    def _is_helped(self, host: str, future: Future[Agent]) -> bool:
        """Asks the user about a failed login, and returns whether to try again.

        The other logins are waited for, so that one question covers them too.
        """
        if not self._credentials.prompt:
            return False
        with self._asking:
            while self.begin(host) is future:
                ended = {
                    name: attempt for name, (attempt, _) in list(self._attempts.items()) if self._await(name, attempt)
                }
                questions = {
                    name: why for name, attempt in ended.items() if isinstance(why := attempt.exception(), Question)
                }
                if not (helped := self._credentials.ask(questions)):
                    return False
                for name in helped:
                    del self._attempts[name]
                    self.begin(name)
        return True
