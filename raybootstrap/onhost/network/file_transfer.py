"""Passes a file from the head to other hosts, so that it crosses the control machine's link only once."""

from __future__ import annotations

import hashlib
from typing import TypedDict

from raybootstrap.onhost.network import dial, listener
from raybootstrap.onhost.rpc.session import Refusal, Session

REMEDY = "Try again. `raybootstrap plan` tests the path between the hosts."


class Offer(TypedDict):
    target: dial.Target
    sha256: str


def offer(session: Session, address: str, content: bytes) -> Offer:
    return Offer(target=dial.at(address, listener.listen(session, address, content)), sha256=digest(content))


def fetch(source: Offer) -> bytes:
    try:
        content = dial.download(source["target"])
    except OSError as error:
        raise Refusal(
            f"it could not fetch files from the head at {source['target']['address']}: {error}", REMEDY
        ) from None
    if digest(content) != source["sha256"]:
        raise Refusal("files arrived damaged from the head", REMEDY)
    return content


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
