"""What one connection to a host remembers between requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable

if TYPE_CHECKING:
    from raybootstrap.onhost.network.listener import Listener

Json = Dict[str, Any]
# Runs one of our functions on several hosts, each with its own arguments. A host that does not answer is left out.
Ask = Callable[[str, Dict[str, Json]], Dict[str, Any]]


def finding(severity: str, code: str, hosts: Iterable[str], message: str, remedy: str = "") -> Json:
    blamed = list(dict.fromkeys(hosts))
    return {"severity": severity, "code": code, "hosts": blamed, "message": message, "remedy": remedy}


class Refusal(Exception):
    """A request that can't be done, for a reason that the user can act on."""


class Session:
    def __init__(self, sources: dict[str, str], cluster: str, host: str) -> None:
        self.sources = sources
        self.cluster = cluster
        self.host = host
        # Kept here so that secrets in a user's shell never leave the host.
        self.login_env: dict[str, str] = {}
        self.listener: Listener | None = None
        # Sockets that claim something for as long as the session lasts.
        self.claims: dict[str, Any] = {}
        # None while a request is being answered.
        self.idle_since: float | None = None
        # Set by a request after which the stream carries something else than requests.
        self.takeover: Callable[[Any, Any], None] | None = None
        self.errand: Any = None
