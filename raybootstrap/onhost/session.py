"""What one connection to a host remembers between requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Dict

if TYPE_CHECKING:
    from raybootstrap.onhost.listener import Listener

Json = Dict[str, Any]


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
