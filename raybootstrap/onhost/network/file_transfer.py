"""Passes a file from the head to other hosts, so that it crosses the control machine's link only once."""

from __future__ import annotations

import hashlib

from raybootstrap.onhost.network import dial
from raybootstrap.onhost.network.listener import open_listener
from raybootstrap.onhost.rpc.session import Json, Refusal, Session


def offer(session: Session, address: str, content: bytes) -> Json:
    return {**open_listener(session, address, content), "address": address, "sha256": digest(content)}


def fetch(source: Json) -> bytes:
    try:
        content = dial.download(source)
    except OSError as error:
        raise Refusal(f"could not fetch files from the head at {source['address']}: {error}") from None
    if digest(content) != source["sha256"]:
        raise Refusal("files arrived damaged from the head")
    return content


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
