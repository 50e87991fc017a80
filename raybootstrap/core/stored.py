"""What raybootstrap stores in a host's home, and what of it may go."""

from __future__ import annotations

from typing import Literal, Mapping, TypedDict

Kind = Literal["job", "sent files", "packages", "runtime", "code", "other cluster"]


class Item(TypedDict):
    kind: Kind
    # Under ~/.raybootstrap.
    path: str
    bytes: int
    # By the host's own clock.
    idle_seconds: float
    # Who needs it, as far as this host knows.
    needed_by: str | None


def why_kept(item: Item, needed: Mapping[str, str], idle_seconds: float) -> str | None:
    """`needed` has paths that live jobs and nodes use, each with who does."""
    if item["kind"] == "other cluster":
        return "it has its own inventory"
    if user := item["needed_by"] or needed.get(item["path"]):
        return f"{user} needs it"
    return "it was used lately" if item["idle_seconds"] < idle_seconds else None
